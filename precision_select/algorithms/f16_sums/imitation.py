"""Sums in FP16 on the host, rounded as the tensor cores round them."""

import math

import numpy as np

from ...dtypes import F32
from ...rounding import Array

# Tensor cores add this many products at once, and round the accumulator after each such step.
_STEP = 16
_TILE_ELEMENTS = 2**16  # the accumulator of one tile stays in the processor's cache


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
