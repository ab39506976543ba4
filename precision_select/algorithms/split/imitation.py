"""Short sums on the host. It splits and certifies as the kernels do, but element by element.

A scaled value under FP16's least normal number, a *tiny* one, can be off by 2^-35. The certificate allows that to be
2^-21 of `abs(a) @ abs(b)`, which therefore has to reach 2^-14 of the other line's sum of magnitudes. An FP16 sum of
cross terms loses up to 2^-36 for eight terms in the same way. A line is *wide* if its high parts are not all of it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...device.views import ceil_div, round_up, runs
from ...dtypes import F32, F64
from ...rounding import Array, to_f16
from .launches import top_exponent
from .tilings import SLICE_UNIT, Tiles, slices_for, tiling_for

_LEAST_NORMAL, _LOW_SCALE = 2.0**-14, 2.0**11
_CAPABILITY, _MULTIPROCESSORS = (9, 0), 132  # K is cut into slices as on an H100


class _Lines(NamedTuple):
    """All but the parts have one value for each line. All but `exponents` are scaled."""

    high: Array
    low: Array
    exponents: Array
    least: Array
    norm: Array
    is_whole: Array
    is_wide: Array
    selects: Array  # it has at most two values that are not zero, each 1 or -1
    is_finite: Array

    @property
    def T(self) -> "_Lines":
        return _Lines(*(array.mT for array in self))


def multiply_by_short_sums(a: Array, b: Array, sums_cross_in_fp16: bool) -> Array:
    """a @ b.T. FP64 stands in for the way that doubted elements take."""
    a, b, top = a.astype(F32, copy=False), b.astype(F32, copy=False), top_exponent(sums_cross_in_fp16)
    left, right = _split(a, top), _split(b, top).T
    terms, shape = a.shape[-1], np.broadcast_shapes(left.norm.shape, right.norm.shape)
    tiling, sums = tiling_for(_CAPABILITY, sums_cross_in_fp16), np.zeros(shape, F32)
    slices = slices_for(math.prod(shape[:-2]) * tiling.tiles(*shape[-2:]), max(terms, 1), _MULTIPROCESSORS)
    for start, stop in runs(terms, round_up(ceil_div(terms, slices), SLICE_UNIT)):
        k = slice(start, stop)
        sums += _sum_of_slice(left.high[..., k], left.low[..., k], right.high[..., k, :], right.low[..., k, :], tiling)
    sums = np.ldexp(sums, left.exponents + right.exponents)
    is_doubted = _doubted(left, right, sums_cross_in_fp16)
    return np.where(is_doubted, (a.astype(F64) @ b.astype(F64).mT).astype(F32), sums) if is_doubted.any() else sums


def _sum_of_slice(high_a: Array, low_a: Array, high_b: Array, low_b: Array, tiling: Tiles) -> Array:
    sums: Any = 0
    for k in (slice(*run) for run in runs(high_a.shape[-1], tiling.step)):
        short = high_a[..., k] @ high_b[..., k, :]
        if tiling.cross == "fp16":
            small = to_f16(low_a[..., k] @ high_b[..., k, :]) + high_a[..., k] @ low_b[..., k, :]
            short += to_f16(small) / _LOW_SCALE
        sums += short
    return sums if tiling.cross == "fp16" else sums + (low_a @ high_b + high_a @ low_b) / _LOW_SCALE


def _split(values: Array, top: int) -> _Lines:
    sizes = abs(values)
    largest, norm = sizes.max(-1, keepdims=True, initial=0), sizes.sum(-1, keepdims=True)
    exponents = np.frexp(largest)[1] - top
    scaled = np.ldexp(np.where(np.isfinite(norm), values, 0), -exponents)
    high = to_f16(scaled)
    least = np.ldexp(sizes.min(-1, keepdims=True, initial=np.inf, where=sizes > 0), -exponents)
    is_whole = (values == np.rint(values)).all(-1, keepdims=True) & (largest > 0)
    is_wide = (high != scaled).any(-1, keepdims=True) | (least < _LEAST_NORMAL)
    low, selects = to_f16((scaled - high) * _LOW_SCALE), is_whole & (norm <= 2)
    return _Lines(
        high, low, exponents, least, np.ldexp(norm, -exponents), is_whole, is_wide, selects, np.isfinite(norm)
    )


def _doubted(a: _Lines, b: _Lines, sums_cross_in_fp16: bool) -> Array:
    needed = 2.0**-14 * (np.where(a.least < _LEAST_NORMAL, b.norm, 0) + np.where(b.least < _LEAST_NORMAL, a.norm, 0))
    if sums_cross_in_fp16:
        needed += np.where(a.least * b.least < _LEAST_NORMAL, a.high.shape[-1] * 2.0**-18, 0)
    # Whole numbers must come out exact up to 2^24, and the product of two low parts is left out.
    if (are_wide_wholes := a.is_whole & b.is_whole & (a.is_wide | b.is_wide)).any():
        needed = np.maximum(needed, np.ldexp(1.01 * are_wide_wholes, 24 - a.exponents - b.exponents))
    is_doubted = (a.selects & b.is_wide) | (b.selects & a.is_wide) | ~(a.is_finite & b.is_finite)
    return is_doubted | (abs(a.high) @ abs(b.high) < needed) if needed.any() else is_doubted
