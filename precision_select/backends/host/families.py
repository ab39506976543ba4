"""How the host sums the rounded operands' terms, for each family of precisions."""

import math
from collections.abc import Callable

import numpy as np

from ...dtypes import F16, F32, F64, DType
from ...precisions import KERNEL_PIECE, TRAITS, Family, Method
from ...rounding import Array, to_tf32_parts
from .residues import multiply_by_residues

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


def _multiply_in_pieces(a: Array, b: Array, method: Method) -> Array:
    product, k = _accumulating_in(method.precision.accumulate_dtype), a.shape[-1]
    piece = method.piece or max(k, 1)
    sums = product(a[..., :piece], b.mT[..., :piece, :])
    for start in range(piece, k, piece):
        sums += product(a[..., start : start + piece], b.mT[..., start : start + piece, :])
    return sums


def _multiply_in_tf32_parts(a: Array, b: Array, method: Method) -> Array:
    """As in kernels/split_values.cu. The many short pieces of our own kernel lose so little that FP64 stands in."""
    (high_a, finite_a, rest_a), (high_b, finite_b, rest_b) = map(to_tf32_parts, (a, b))
    cross_terms = rest_a @ finite_b.mT + finite_a @ rest_b.mT
    if (method.piece or 0) > 2 * KERNEL_PIECE:
        return _multiply_in_pieces(high_a, high_b, method) + cross_terms
    return (high_a.astype(F64) @ high_b.astype(F64).mT + cross_terms).astype(F32)


# Each gives a @ b.T.
MULTIPLIERS: dict[Family, Callable[[Array, Array, Method], Array]] = {
    Family.PLAIN: _multiply_in_pieces,
    Family.GUARDED: _multiply_in_pieces,
    Family.EIGHT_BITS: _multiply_in_pieces,
    Family.SPLIT: _multiply_in_pieces,
    Family.TF32_PARTS: _multiply_in_tf32_parts,
    Family.RESIDUES: multiply_by_residues,
}


def multiply_rounded(a: Array, b: Array, method: Method) -> Array:
    return MULTIPLIERS[TRAITS[method.precision].family](a, b, method)


def _accumulating_in(dtype: DType) -> Callable[[Array, Array], Array]:
    if dtype not in (F16, F32, F64):
        raise NotImplementedError(f"the host cannot accumulate in {dtype}")
    return _accumulate_in_f16 if dtype == F16 else np.matmul


def _accumulate_in_f16(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sums = np.zeros((*batch, a.shape[-2], b.shape[-1]), F32)
    rows = max(_STEP, _TILE_ELEMENTS // max(1, math.prod(batch) * b.shape[-1]))
    b = np.ascontiguousarray(b)
    for first in range(0, a.shape[-2], rows):
        band = np.ascontiguousarray(a[..., first : first + rows, :])
        total = np.zeros_like(sums[..., first : first + rows, :])
        spare = np.empty_like(total)
        for start in range(0, a.shape[-1], _STEP):
            total += np.matmul(band[..., start : start + _STEP], b[..., start : start + _STEP, :], out=spare)
            _round_to_f16_in_place(total, spare)
        sums[..., first : first + rows, :] = total
    return sums


def _round_to_f16_in_place(values: Array, spare: Array) -> None:
    """Several times faster than `astype`: add and subtract a number whose last bit is the FP16 step."""
    bits = spare.view(np.uint32)
    np.bitwise_and(values.view(np.uint32), np.uint32(0x7F800000), out=bits)
    np.maximum(spare, np.float32(2.0**-14), out=spare)
    bits += np.uint32(13 << 23 | 1 << 22)
    values += spare
    values -= spare
