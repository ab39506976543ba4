"""Products of Dask arrays, block by block, each worker deciding for its own card."""

import functools
import math
from typing import Any

from .dtypes import parse_dtype, unit_roundoff, working_dtype
from .errors import BadTypeError, BadValueError, must_be, optional_import
from .hardware.gpu import Gpu
from .policies.problem import Decision
from .runtime.front_ends import multiply
from .runtime.operands import Operands
from .runtime.settings.options import Keywords, checked_options, with_site
from .runtime.settings.snapshots import Snapshot, on_worker, portable, restored, snapshot
from .runtime.validation import Signatures, validate
from .specs import Spec

__all__ = ["matmul"]


def matmul(
    a: Any,
    b: Any,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """A lazy `a @ b`, under the keywords of `ps.matmul` and the overrides that are in force now.

    CuPy blocks are multiplied on their worker's GPU and NumPy blocks on its host.
    """
    da = optional_import("dask.array", "precision_select.dask", "dask")
    specs = [_spec(array, name, da) for name, array in (("a", a), ("b", b))]
    keywords, saved = (
        with_site(Keywords(op, require, tolerance, precision, gpu, out_dtype, check)),
        portable(snapshot()),
    )
    # Bad options should fail here, not later on every worker.
    options = checked_options(saved, keywords)
    validated = validate(Signatures(specs[0], specs[1]), options.out_dtype)

    left, right = a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = tuple(range(len(validated.geometry.batch)))
    m, k, n = len(batch), len(batch) + 1, len(batch) + 2
    axes = [(*batch[len(batch) + 2 - x.ndim :], *own) for x, own in ((left, (m, k)), (right, (k, n)))]
    _, (left, right) = da.core.unify_chunks(left, axes[0], right, axes[1])

    dtype = validated.problem.out_dtype
    wide = working_dtype(dtype, *validated.problem.dtypes)
    if options.tolerance is not None:
        # The sum over the blocks and the last rounding take their share first.
        spent = (left.numblocks[-1] - 1) * unit_roundoff(wide) + (unit_roundoff(dtype) if dtype != wide else 0)
        if options.tolerance <= spent:
            raise BadValueError(must_be("tolerance", f"above {spent:.3g} for this {dtype.name} result", tolerance))
        keywords = keywords._replace(tolerance=options.tolerance - spent)
    partial_products = da.blockwise(
        functools.partial(_block_product, keywords._replace(out_dtype=wide), saved),
        (*batch, m, k, n),
        *(left, axes[0], right, axes[1]),
        adjust_chunks={k: 1},
        meta=da.utils.meta_from_array(left, ndim=len(batch) + 3, dtype=wide),
    )
    result = partial_products.sum(axis=-2, dtype=wide).astype(dtype)
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def _spec(array: Any, name: str, da: Any) -> Spec:
    if not isinstance(array, da.Array):
        raise BadTypeError(f"{name} must be a Dask array (see dask.array.from_array); got {type(array).__name__}")
    if any(map(math.isnan, array.shape)):
        raise BadValueError(must_be(f"the shape of {name}", "known (see compute_chunk_sizes)", array.shape))
    return Spec(array.shape, parse_dtype(array.dtype, f"the dtype of {name}"))


def _block_product(keywords: Keywords, saved: Snapshot, a: Any, b: Any) -> Any:
    with restored(on_worker(saved)):
        return multiply(Operands(a, b), keywords)[..., None, :]
