"""Products of NumPy arrays: at NumPy's speed in FP32 and FP64, and with a GPU's rounding otherwise."""

import math
from collections.abc import Callable

import numpy as np

from ..dtypes import F16, F32, F64, DType, complex_of, is_complex, is_double, working_dtype
from ..precisions import TRAITS, Guard, Method, Precision
from ..rounding import Array, short_of_overflow

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


def round_operand(values: Array, precision: Precision, axis: int) -> tuple[Array, Array | None]:
    """An operand as cuBLAS would read it, and the exponents of its scales. K runs along `axis`."""
    traits, dtype = TRAITS[precision], working_dtype(precision.input_dtype)
    dtype = complex_of(dtype) if is_complex(values.dtype) else dtype
    guard, exponents = traits.guard_for(values.dtype), None
    with np.errstate(all="ignore"):
        if guard is not Guard.NONE:
            values = values.astype(working_dtype(values.dtype), copy=False)
            if traits.parts == 1 and values.dtype == F32:
                values = short_of_overflow(values, traits.input_bits)
            exponents = _scale_exponents(values, guard, axis)
            values = np.ldexp(values, -exponents)
        return traits.round_on_host(values.astype(dtype, copy=False)), exponents


def multiply(a: Array, b: Array, method: Method, result_dtype: DType) -> Array:
    """a @ b for arrays of two or more dimensions, in FP32 or wider."""
    a, row_exponents = round_operand(a, method.precision, -1)
    b, column_exponents = round_operand(b, method.precision, -2)
    product = _accumulating_in(method.precision.accumulate_dtype)
    k = a.shape[-1]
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


def _scale_exponents(values: Array, guard: Guard, axis: int) -> Array:
    """As in kernels/guard.cuh: the largest value ends just below 2^15, or the norm just below 2^7."""
    sizes = np.where(np.isfinite(values), np.abs(values), 0)
    _, exponents = np.frexp(sizes.max(axis, keepdims=True, initial=0))
    if guard is Guard.LARGEST:
        return exponents - 15
    squares = np.square(np.ldexp(sizes, -exponents)).sum(axis, keepdims=True, dtype=F64)
    return exponents + (np.frexp(squares)[1] + 1) // 2 - 7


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
