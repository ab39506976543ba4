"""Which inputs share memory with `out`."""

import functools
from typing import Any, NamedTuple

from ..arrays.base import parse_signature
from ..cuda.views import Slot
from ..dtypes import find_dtype
from .validation import encoding_of


class Overlaps(NamedTuple):
    inputs: frozenset[Slot] = frozenset()
    c_is_out: bool = False  # the very same elements, which is no hazard


NO_OVERLAPS = Overlaps()


def find_overlaps(described: tuple[Any, ...], slots: list[int]) -> Overlaps:
    """`described` is in the order of the slots."""
    of_out, out_at = described[Slot.OUT], slots[Slot.OUT]
    of_c = described[Slot.C]
    c_is_out = of_c is not None and slots[Slot.C] == out_at != 0 and of_c[:-1] == of_out[:-1]
    out_start, out_end = _span(of_out)
    overlapped = []
    for slot in (Slot.A, Slot.B, Slot.BIAS) if c_is_out else (Slot.A, Slot.B, Slot.BIAS, Slot.C):
        if described[slot] is not None:
            start, end = _span(described[slot])
            if max(slots[slot] + start, out_at + out_start) < min(slots[slot] + end, out_at + out_end):
                overlapped.append(slot)
    return Overlaps(frozenset(overlapped), c_is_out) if overlapped or c_is_out else NO_OVERLAPS


@functools.lru_cache(maxsize=4096)
def _span(fields: tuple[Any, ...]) -> tuple[int, int]:
    """The bytes that a device array reaches, from its address. Empty for anything else."""
    signature = parse_signature(fields)
    dtype = find_dtype(signature.dtype)
    if signature.device is None or encoding_of(signature) or dtype is None or 0 in signature.shape:
        return 0, 0
    axes = signature.detail or (signature.shape, signature.strides)
    reaches = [(size - 1) * stride for size, stride in zip(*axes, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + dtype.itemsize
