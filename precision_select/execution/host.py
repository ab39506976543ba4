"""Products of NumPy arrays: at NumPy's speed in FP32 and FP64, and with a GPU's rounding otherwise."""

import math
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import BF16, F16, F32, F64, DType, complex_of, is_complex, is_double, working_dtype
from ..precisions import TRAITS, Guard, Precision, guard_for

Array: TypeAlias = np.ndarray[Any, Any]

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


def round_operand(values: Array, precision: Precision, axis: int) -> tuple[Array, Array | None]:
    """An operand as cuBLAS would read it, and the exponents of its scales. K runs along `axis`."""
    dtype = working_dtype(precision.input_dtype)
    dtype = complex_of(dtype) if is_complex(values.dtype) else dtype
    guard, exponents = guard_for(precision, values.dtype), None
    with np.errstate(all="ignore"):
        if guard is not Guard.NONE:
            values = values.astype(working_dtype(values.dtype), copy=False)
            if precision is not Precision.SPLIT_F32 and values.dtype == F32:
                values = _short_of_overflow(values, precision)
            exponents = _scale_exponents(values, guard, axis)
            values = np.ldexp(values, -exponents)
        values = values.astype(dtype, copy=False)
        if precision is Precision.SPLIT_F32:
            high = _through(values, F16)
            values = np.where(np.isfinite(high), high + _through(values - high, F16), high)
        elif precision is Precision.TF32_F32:
            values = _round_to_tf32(values)
        elif precision is Precision.BF16_F32:
            values = _through(_short_of_overflow(values, precision), BF16)
        elif precision.input_dtype == F16:
            values = _through(values, F16)
    return values, exponents


def multiply(a: Array, b: Array, precision: Precision, piece: int | None, result_dtype: DType) -> Array:
    """a @ b for arrays of two or more dimensions, in FP32 or wider."""
    a, row_exponents = round_operand(a, precision, -1)
    b, column_exponents = round_operand(b, precision, -2)
    product = _accumulate_in_f16 if precision is Precision.F16_F16 else np.matmul
    k = a.shape[-1]
    piece = piece or max(k, 1)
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


def _scale_exponents(values: Array, guard: Guard, axis: int) -> Array:
    """As in kernels/guard.cuh: the largest value ends just below 2^15, or the norm just below 2^7."""
    sizes = np.where(np.isfinite(values), np.abs(values), 0)
    _, exponents = np.frexp(sizes.max(axis, keepdims=True, initial=0))
    if guard is Guard.LARGEST:
        return exponents - 15
    squares = np.square(np.ldexp(sizes, -exponents)).sum(axis, keepdims=True, dtype=F64)
    return exponents + (np.frexp(squares)[1] + 1) // 2 - 7


def _short_of_overflow(values: Array, precision: Precision) -> Array:
    """The largest FP32 values would round up to infinity in fewer bits, so they are rounded down instead."""
    largest = np.float32(2.0**128 * (1 - 2.0 ** -TRAITS[precision].input_bits))
    return np.where(np.isfinite(values), np.clip(values, -largest, largest), values)


def _through(values: Array, dtype: DType) -> Array:
    return values.astype(dtype).astype(F32)


def _round_to_tf32(values: Array) -> Array:
    if is_complex(values.dtype):
        rounded = np.empty_like(values)
        rounded.real, rounded.imag = _round_to_tf32(values.real), _round_to_tf32(values.imag)
        return rounded
    rounded = ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(F32)
    return np.where(np.isfinite(values) & np.isfinite(rounded), rounded, values)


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
