"""How the host rounds FP32 values as a GPU would on their way into a GEMM."""

from typing import Any, TypeAlias

import numpy as np

from .dtypes import BF16, F8, F16, F32, is_complex

Array: TypeAlias = np.ndarray[Any, Any]


def unchanged(values: Array) -> Array:
    return values


def to_f8(values: Array) -> Array:
    """E4M3 has no infinity, so one becomes NaN."""
    return values.astype(F8).astype(F32)


def to_f16(values: Array) -> Array:
    return values.astype(F16).astype(F32)


def to_bf16(values: Array) -> Array:
    return short_of_overflow(values, 8).astype(BF16).astype(F32)


def to_tf32(values: Array) -> Array:
    if is_complex(values.dtype):
        rounded = np.empty_like(values)
        rounded.real, rounded.imag = to_tf32(values.real), to_tf32(values.imag)
        return rounded
    rounded = ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(F32)
    return np.where(np.isfinite(values) & np.isfinite(rounded), rounded, values)


def to_two_f16(values: Array) -> Array:
    high = to_f16(values)
    return np.where(np.isfinite(high), high + to_f16(values - high), high)


def short_of_overflow(values: Array, bits: int) -> Array:
    """The largest FP32 values would round up to infinity in fewer bits, so they are rounded down instead."""
    largest = np.float32(2.0**128 * (1 - 2.0**-bits))
    return np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
