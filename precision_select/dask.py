"""Products of Dask arrays, block by block, each worker deciding for its own card."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .arrays import require_library
from .dtypes import F64, parse_dtype, unit_roundoff, working_dtype
from .errors import BadTypeError, BadValueError, must_be, optional_import
from .hardware.gpu import Gpu
from .policies.decisions import Decision
from .runtime.front_ends import multiply
from .runtime.operands import Operands
from .runtime.references import product_in_fp64, random_vectors
from .runtime.requests import situation_of
from .runtime.settings.options import Keywords, checked_options, with_site
from .runtime.settings.snapshots import Snapshot, on_worker, portable, restored, snapshot
from .runtime.validation import Signatures, validate
from .specs import Spec

__all__ = ["matmul"]

_PROBES = 32
# Chunks of K cancel each other if their sum is under this share of what unrelated ones would give.
_CANCELLING = 0.85
_MARGIN, _FINEST_ROUNDINGS = 0.7, 4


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

    CuPy blocks are multiplied on their worker's GPU and NumPy blocks on its CPU.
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
    factors, of_result, wholes = (left, axes[0], right, axes[1]), (*batch, m, n), ()
    rule = options.rule
    if left.numblocks[-1] > 1 and check and (tolerance is not None or (rule and rule.tolerance is not None)):
        # The blocks of these two are records and not arrays.
        sketches = da.blockwise(_sketch, (*batch, m, k, n), *factors, meta=np.empty((0,) * (len(batch) + 3), object))
        whole = functools.partial(_whole, keywords._replace(tolerance=tolerance), saved)
        meta = np.empty((0,) * len(of_result), object)
        wholes = da.blockwise(whole, of_result, sketches, (*batch, m, k, n), meta=meta), of_result  # type: ignore
    partial_products = da.blockwise(
        functools.partial(_block_product, keywords._replace(out_dtype=wide), saved),
        (*batch, m, k, n),
        *factors,
        *wholes,
        adjust_chunks={k: 1},
        meta=da.utils.meta_from_array(left, ndim=len(batch) + 3, dtype=wide),
    )
    result = partial_products.sum(axis=-2, dtype=wide).astype(dtype)
    if wholes:
        result = da.blockwise(_checked, of_result, result, of_result, *wholes, meta=da.utils.meta_from_array(result))
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def _spec(array: Any, name: str, da: Any) -> Spec:
    if not isinstance(array, da.Array):
        raise BadTypeError(f"{name} must be a Dask array (see dask.array.from_array); got {type(array).__name__}")
    if any(map(math.isnan, array.shape)):
        raise BadValueError(must_be(f"the shape of {name}", "known (see compute_chunk_sizes)", array.shape))
    return Spec(array.shape, parse_dtype(array.dtype, f"the dtype of {name}"))


class _Sketch(NamedTuple):
    """What is known of an exact block of the result, or of one chunk of K's part in it. Its arrays are NumPy's."""

    probed: Any  # its product with the probes
    term_squares: Any  # for each row
    device: int | None

    def size(self, rows: Any) -> float:
        """What a tolerance is a share of, in these rows."""
        return math.sqrt(max(_squares(self.probed[rows]), self.term_squares[rows].sum()))

    @property
    def finite_rows(self) -> Any:
        return np.isfinite(self.probed).all(-1) & np.isfinite(self.term_squares)


class _Whole(NamedTuple):
    sketch: _Sketch
    tolerance: float | None  # None if none holds on this worker
    of_chunks: float | None  # a tighter one for each chunk's product, if they cancel each other


def _squares(probed: Any) -> float:
    """An estimate of a matrix's squared norm."""
    return float(np.square(abs(probed)).sum()) / _PROBES


def _probed(x: Any) -> Any:
    library = require_library(x, "a block")
    return product_in_fp64(x, random_vectors(library, library.signature(x).device, x.shape[-1], _PROBES))


def _sketch(a: Any, b: Any) -> _Sketch:
    library = require_library(a, "a block")
    with np.errstate(all="ignore"):
        of_a, of_b = (library.cast(abs(x), F64) ** 2 for x in (a, b))
    found = product_in_fp64(a, _probed(b)), product_in_fp64(of_a, of_b.sum(-1, keepdims=True))[..., 0]
    return _Sketch(library.download(found[0]), library.download(found[1]), library.signature(a).device)


def _whole(keywords: Keywords, saved: Snapshot, chunks: list[_Sketch]) -> _Whole:
    with np.errstate(all="ignore"):
        sketch = _Sketch(sum(x.probed for x in chunks), sum(x.term_squares for x in chunks), chunks[0].device)
    options, rows = checked_options(on_worker(saved), keywords), sketch.finite_rows
    tolerance = situation_of(options, sketch.device).tolerance
    size, sizes = sketch.size(rows), [x.size(rows) for x in chunks]
    if tolerance is None or options.precision or size >= _CANCELLING * math.hypot(*sizes):
        return _Whole(sketch, tolerance, None)
    return _Whole(sketch, tolerance, _MARGIN * tolerance * size / sum(sizes))


def _block_product(keywords: Keywords, saved: Snapshot, a: Any, b: Any, whole: _Whole | None = None) -> Any:
    if whole and whole.of_chunks is not None:
        finest = _FINEST_ROUNDINGS * unit_roundoff(keywords.out_dtype)
        keywords = keywords._replace(tolerance=max(whole.of_chunks, finest))
    with restored(on_worker(saved)):
        return multiply(Operands(a, b), keywords)[..., None, :]


def _checked(block: Any, whole: _Whole) -> Any:
    if whole.tolerance is None:
        return block
    found = require_library(block, "a block").download(_probed(block))
    rows = whole.sketch.finite_rows & np.isfinite(found).all(-1)
    error, size = math.sqrt(_squares(found[rows] - whole.sketch.probed[rows])), whole.sketch.size(rows)
    if error > whole.tolerance * size > 0:
        raise BadValueError(
            f"the error of a block of the result was measured at {error / size:.3g}, over tolerance="
            f"{whole.tolerance:g}, as its chunks of K cancel each other; keep K in one chunk"
        )
    return block
