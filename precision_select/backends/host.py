"""Products of NumPy arrays: at NumPy's speed in FP32 and FP64, and with a GPU's rounding otherwise."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ..dtypes import F16, F32, F64, DType, complex_of, is_complex, is_double, working_dtype
from ..precisions import TRAITS, Method
from ..rounding import Array
from ..specs import Shape
from .host_lines import Lines
from .host_moduli import multiply_modular
from .host_scaling import balancing_shifts, round_operand

_Rounded: TypeAlias = tuple[Array, Array | None]  # lines, and the exponents of their scales

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


def multiply(a: Lines, b: Lines, method: Method, shape: Shape, result_dtype: DType) -> Array:
    """a @ b.T, in FP32 or wider, as a new array of this shape."""
    if TRAITS[method.precision].embeds_complex and (is_complex(a.dtype) or is_complex(b.dtype)):
        reals = Method(method.precision, method.piece and 2 * method.piece)
        parts = multiply(a.as_reals(False), b.as_reals(True), reals, (*shape[:-1], 2 * shape[-1]), result_dtype)
        return np.ascontiguousarray(parts).view(complex_of(parts.dtype))
    shifts, sums = balancing_shifts(a, b, method.precision), None

    def rounded(lines: Lines, sign: int) -> Iterator[tuple[slice, _Rounded]]:
        own = None if shifts is None else sign * shifts[(0,) * (shifts.ndim - len(lines.shape))]
        return ((part, round_operand(slab, method.precision, own)) for part, slab in lines.slabs())

    whole_a = None if a.is_expanded else list(rounded(a, 1))
    for columns, right in rounded(b, -1):
        for rows, left in whole_a or rounded(a, 1):
            tile = _multiply_rounded(left, right, method, result_dtype)
            if tile.shape == shape:
                return tile
            sums = np.empty(shape, tile.dtype) if sums is None else sums
            sums[..., rows, columns] = tile
    assert sums is not None
    return sums


def _multiply_rounded(left: _Rounded, right: _Rounded, method: Method, result_dtype: DType) -> Array:
    (a, row_exponents), (b, column_exponents) = left, (x if x is None else x.mT for x in right)
    assert b is not None
    if TRAITS[method.precision].is_modular:
        assert method.piece is not None
        return multiply_modular(a, b.mT, method.piece)
    product, k = _accumulating_in(method.precision.accumulate_dtype), a.shape[-1]
    piece = method.piece or max(k, 1)
    with np.errstate(all="ignore"):
        sums = product(a[..., :piece], b[..., :piece, :])
        for start in range(piece, k, piece):
            sums += product(a[..., start : start + piece], b[..., start : start + piece, :])
        exponents = [found for found in (row_exponents, column_exponents) if found is not None]
        if exponents:
            wide = F64 if is_double(result_dtype) else F32
            sums = np.ldexp(sums.astype(wide, copy=False), sum(exponents))
    return sums


def finish(sums: Array, alpha: complex, beta: complex, c: Array | None, bias: Array | None, dtype: DType) -> Array:
    """alpha * sums + beta * c + bias, rounded once to `dtype`. It may overwrite `sums`."""
    addends = [addend.dtype for addend in (c, bias) if addend is not None]
    working = working_dtype(sums.dtype, dtype, *addends)
    with np.errstate(all="ignore"):
        sums = sums.astype(working, copy=False)
        if alpha != 1:
            sums *= alpha
        if c is not None:
            sums += c if beta == 1 else beta * c.astype(working, copy=False)
        if bias is not None:
            sums += bias
        return sums.astype(dtype, copy=False)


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
