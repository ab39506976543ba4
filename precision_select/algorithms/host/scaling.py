"""The guard and balancing on the host, as the kernels do them."""

from typing import NamedTuple

import numpy as np

from ...dtypes import F32, F64, complex_of, is_complex, working_dtype
from ...precisions import TRAITS, Guard, Precision, Traits
from ...rounding import Array, short_of_overflow
from .lines import Lines

_FULL_LEVEL, _NOT_FINITE = 4096, 1
_NO_EXPONENT, _LEAST_EXPONENT = -(2**20), -1021


class Rounded(NamedTuple):
    values: Array  # the lines as cuBLAS would read them
    exponents: Array | None  # the power of two that each line was divided by


def round_operand(values: Array, precision: Precision, shifts: Array | None = None) -> Rounded:
    """`shifts` are the powers of two along K that balance it first."""
    traits, dtype = TRAITS[precision], working_dtype(precision.input_dtype)
    dtype = complex_of(dtype) if is_complex(values.dtype) else dtype
    guard, exponents = traits.guard_for(values.dtype), None
    with np.errstate(all="ignore"):
        if guard is not Guard.NONE:
            values = values.astype(working_dtype(values.dtype), copy=False)
            if traits.parts == 1 and values.dtype == F32:
                values = short_of_overflow(values, traits.input_bits)
            shift = 0 if shifts is None else shifts
            exponents = _scale_exponents(values, traits, guard, shift)
            values = np.ldexp(values, shift - exponents)
        return Rounded(traits.round_on_host(values.astype(dtype, copy=False)), exponents)


def balancing_shifts(a: Lines, b: Lines, precision: Precision) -> Array | None:
    """The shifts of `a`, which `b` gets negated. None if there is no need. See passes/kernels/balance.cuh."""
    guards = [TRAITS[precision].guard_for(x.dtype) for x in (a, b)]
    if Guard.NONE in guards or a.is_encoded or b.is_encoded:
        return None
    levels = [_levels(x, TRAITS[precision], guard) for x, guard in zip((a, b), guards, strict=True)]
    # A matrix that several of the other operand's share can be shifted only one way.
    rank = max(x.ndim for x in levels)
    levels = [x.reshape((1,) * (rank - x.ndim) + x.shape) for x in levels]
    shared = tuple(axis for axis in range(rank - 1) if levels[0].shape[axis] != levels[1].shape[axis])
    of_a, of_b = (x.max(shared, keepdims=True, initial=0) for x in levels)
    a_misses, b_misses = (int(np.sum(_FULL_LEVEL - x, where=x > _NOT_FINITE, dtype=np.int64)) for x in (of_a, of_b))
    if a_misses == b_misses == 0:
        return None
    sign, chosen = (-1, of_b) if b_misses > a_misses else (1, of_a)
    shifts = sign * (_FULL_LEVEL - chosen + TRAITS[precision].further_shift)
    return np.where(np.isin(chosen, (_NOT_FINITE, _FULL_LEVEL)), 0, shifts)


def _levels(lines: Lines, traits: Traits, guard: Guard) -> Array:
    best = np.zeros((*lines.shape[:-2], 1, lines.shape[-1]), np.int32)
    with np.errstate(all="ignore"):
        for _, slab in lines.slabs(always=True):
            values = slab.astype(working_dtype(slab.dtype), copy=False)
            exponents = _scale_exponents(values, traits, guard, 0)
            if traits.further_shift:  # by eights, as in passes/kernels/survey_levels.cu
                rows = np.arange(exponents.shape[-2])
                exponents = np.maximum.reduceat(exponents, rows[::8], -2)[..., rows // 8, :]
            missing = np.maximum(traits.full_exponent + exponents - np.frexp(values)[1], 0)
            levels = np.where(values == 0, 0, np.where(np.isfinite(values), _FULL_LEVEL - missing, _NOT_FINITE))
            best = np.maximum(best, levels.max(-2, keepdims=True, initial=0))
            if (best == _FULL_LEVEL).all():
                break
    return best


def _scale_exponents(values: Array, traits: Traits, guard: Guard, shifts: Array | int) -> Array:
    """As in passes/kernels/guard.cuh: the largest value ends just below the top, or the norm just below 2^7."""
    sizes = np.where(np.isfinite(values), np.abs(values), 0)
    if isinstance(shifts, int):
        _, exponents = np.frexp(sizes.max(-1, keepdims=True, initial=0))
    else:
        exponents = np.where(sizes, np.frexp(sizes)[1] + shifts, _NO_EXPONENT).max(-1, keepdims=True)
    if guard is Guard.LARGEST:  # a line of zeros has the least scale
        return np.where(sizes.any(-1, keepdims=True), exponents, _LEAST_EXPONENT) - traits.top_exponent
    squares = np.square(np.ldexp(sizes, shifts - exponents)).sum(-1, keepdims=True, dtype=F64)
    return exponents + (np.frexp(squares)[1] + 1) // 2 - 7
