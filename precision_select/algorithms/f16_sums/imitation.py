"""Sums in FP16 on the host, rounded as the tensor cores round them."""

import math

import numpy as np

from ...device.views import ceil_div, round_up
from ...dtypes import BF16, F16, F32
from ...rounding import Array
from .launches import SHORT_SUM, Fp16Tiles

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_LEAST_NORMAL, _OVERFLOWS = 2.0**-14, 65520
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


def multiply_by_short_sums(a: Array, b: Array, tiling: Fp16Tiles) -> Array:
    """a @ b.T. An operand that still has a 16-bit type has not been scaled."""
    sums = short_sums(a, b)
    if F32 == a.dtype == b.dtype or not sums.size or not (fails := failing_tiles(sums, a, b, tiling)).any():
        return sums
    fails = fails.repeat(tiling.rows, -2).repeat(tiling.columns, -1)[..., : sums.shape[-2], : sums.shape[-1]]
    return np.where(fails, a.astype(F32) @ b.astype(F32).mT, sums)


def short_sums(a: Array, b: Array) -> Array:
    a, b = (x.astype(F32).astype(F16).astype(F32) for x in (a, b))
    sums = accumulate_in_f16(a[..., :0], b.mT[..., :0, :])
    for start in range(0, a.shape[-1], SHORT_SUM):
        short = accumulate_in_f16(a[..., start : start + SHORT_SUM], b.mT[..., start : start + SHORT_SUM, :])
        short[np.abs(short) >= _OVERFLOWS] *= np.inf
        sums += short
    return sums


def failing_tiles(sums: Array, a: Array, b: Array, tiling: Fp16Tiles) -> Array:
    """Which tiles are computed again: those where a sum is not finite, or underflow could add 2^-11 of a row or column.

    Below FP16's normal range a rounding is off by up to 2^-25. An element meets one for each 16 terms of its sum, and
    one for each bfloat16 value, times the value that this multiplies. The sum of a line's sizes is at most sqrt(K)
    times its norm. Rows and columns are measured by the sums of their sizes.
    """
    k = a.shape[-1]

    def most_sum(lines: Array) -> Array:
        return np.sqrt(k * np.square(lines.astype(F32)).sum(-1, keepdims=True))

    needed = ceil_div(k, _STEP) + (most_sum(a) if b.dtype == BF16 else 0) + (most_sum(b).mT if a.dtype == BF16 else 0)
    spare = np.where(np.isfinite(sums), np.abs(sums) - _LEAST_NORMAL * needed, -np.inf)
    (m, n), rows, columns = sums.shape[-2:], tiling.rows, tiling.columns
    # Past the last line, a tile goes on with the first.
    spare = spare[..., np.arange(round_up(m, rows)) % m, :][..., np.arange(round_up(n, columns)) % n]
    tiles = spare.reshape(*spare.shape[:-2], -1, rows, ceil_div(n, columns), columns)
    return ~((tiles.sum(-1) >= 0).all(-2) & (tiles.sum(-3) >= 0).all(-1))


def accumulate_in_f16(a: Array, b: Array) -> Array:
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
