"""The check of a tolerance on the host, in FP64, as planner.py lays it out for a GPU."""

import numpy as np

from ...dtypes import F32, F64, working_dtype
from ...precisions import PROBES
from ...rounding import Array
from ..host.lines import Lines
from .planner import sketch_shape, sketch_view
from .verdicts import ProbeTotals


def random_planes(round: int, length: int) -> Array:
    """The values of kernels/seed_probes.cu."""
    bits = np.arange(length * PROBES, dtype=np.uint32) + np.uint32((round + 1) * 0x9E3779B9 % 2**32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    sums = bits.view(np.uint8).reshape(length, PROBES, 4).sum(-1, dtype=F32) - 510
    return np.vstack([(sums * np.float32(433 / 64000)).T, np.ones(length)])


def totals(
    a: Lines,
    b: Lines,
    result: Array,
    alpha: complex,
    addends: list[tuple[complex, Array]],
    sketch: Array | None,
    round: int,
) -> ProbeTotals:
    """Compare the result with alpha * a @ b plus each factor times its addend. All have two dimensions at least."""
    with np.errstate(all="ignore"):
        vectors = random_planes(round, result.shape[-1])
        for _, addend in addends if sketch is None else ():
            if addend.shape[-2] == 1 or not addend.strides[-2]:
                vectors = vectors * np.isfinite(addend[..., :1, :])
        vectors, of_b = _through_columns(b, vectors)
        exact = _through_rows(a, of_b if sketch is None else sketch[round], masked=False)
        term_squares = abs(alpha) ** 2 * exact[..., PROBES, :].real
        exact = alpha * exact[..., :PROBES, :]
        for factor, addend in addends:
            exact = exact + factor * _through_rows(Lines.of(addend), vectors)[..., :PROBES, :]
        found = _through_rows(Lines.of(result), vectors)
        differences = np.abs(found[..., :PROBES, :] - exact)
        # A difference whose square underflows must not pass for none.
        residuals = np.where(differences, np.maximum(np.square(differences), 1e-300), 0)
        rows = found[..., 0, :].shape
        dropped = np.broadcast_to(~np.isfinite(exact).all(-2), rows)
        overflowed = ~np.isfinite(found[..., :PROBES, :]).all(-2) & ~dropped
        kept = ~(dropped | overflowed)
        return ProbeTotals(
            residuals=residuals.swapaxes(-1, -2)[kept].sum(0).tolist(),
            result_squares=float(found[..., PROBES, :].real[kept].sum()),
            term_squares=float(np.broadcast_to(term_squares, rows)[kept].sum()),
            dropped=int(dropped.sum()),
            overflowed=int(overflowed.sum()),
        )


def sketch_of(weight: Array) -> Array:
    """An (n, k) weight times the vectors of the first rounds, either way round."""
    sketch = np.zeros(sketch_shape(*weight.shape))
    with np.errstate(all="ignore"):
        for along_rows, b in ((True, weight), (False, weight.T)):
            for round, planes in enumerate(part_of_sketch(sketch, weight.shape, along_rows)):
                planes[...] = _through_columns(Lines.of(b), random_planes(round, len(b)))[1]
    return sketch


def part_of_sketch(sketch: Array, stored_shape: tuple[int, ...], along_rows: bool) -> Array:
    view = sketch_view(stored_shape[0], stored_shape[1], along_rows)
    return sketch[..., view.offset // F64.itemsize :][..., : view.columns]


def _through_rows(x: Lines, vectors: Array, masked: bool = True) -> Array:
    """The planes of x @ vectors. If `masked`, columns of weight 0 are left out."""
    weights, found = vectors[..., PROBES:, :].real, []
    for _, slab in x.slabs(always=True):
        slab = slab.astype(working_dtype(slab.dtype, F64))
        slab = np.where(weights, slab, 0) if masked and not weights.all() else slab
        found.append(_planes(vectors, slab.mT))
    return np.concatenate(found, -1)


def _through_columns(b: Lines, vectors: Array) -> tuple[Array, Array]:
    """The vectors without b's columns that are not finite, and the planes of b times them."""
    kept = np.ones((*b.shape[:-2], 1, b.shape[-2]), bool)
    sums: Array = np.zeros(())
    for columns, slab in b.slabs(always=True):
        slab = slab.astype(working_dtype(slab.dtype, F64))
        finite = np.isfinite(slab).all(-1)
        slab[~finite], kept[..., 0, columns] = 0, finite
        sums = sums + _planes(vectors[..., columns], slab)
    return vectors * kept, sums


def _planes(vectors: Array, matrix: Array) -> Array:
    squares = vectors[..., PROBES:, :].real @ np.square(np.abs(matrix))
    return np.concatenate([vectors[..., :PROBES, :] @ matrix, squares], -2)
