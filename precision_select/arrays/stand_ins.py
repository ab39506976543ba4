"""Arrays of our own to time work on. They are laid out as the program's are, and hold normally distributed values."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dtypes import DType, is_complex
from ..specs import Shape
from .base import Layout, Library

_PERIOD = 65521  # a prime, so that no two lines of a matrix are alike
_STEP = 2**-0.25  # by which sizes shrink
_WIDEST_STEP = 16  # elements that lie further apart share no cache line either


def normal_values(library: Library, count: int, dtype: DType, device: int) -> Any:
    """A flat array. It repeats values that were drawn on the host, so no generator of the program's is used."""
    flat, done = library.empty((count,), dtype, device), min(count, _PERIOD)
    flat[:done] = library.from_numpy(_drawn(dtype)[:done], device)
    while done < count:
        more = min(done, count - done)
        flat[done : done + more] = flat[:more]
        done += more
    return flat


@functools.cache
def _drawn(dtype: DType) -> Any:
    real, imaginary = np.random.default_rng(0).standard_normal((2, _PERIOD))
    return (real + 1j * imaginary if is_complex(dtype) else real).astype(dtype)


def stand_ins(library: Library, layouts: Sequence[Layout], starts: Sequence[int], device: int) -> list[Any]:
    """Those with equal starts share their memory, as an array and its transpose do."""
    counts: dict[tuple[int, DType], int] = {}
    for layout, start in zip(layouts, starts, strict=True):
        counts[start, layout.dtype] = max(counts.get((start, layout.dtype), 0), span(layout))
    flats = {key: normal_values(library, count, key[1], device) for key, count in counts.items()}
    return [library.laid_out(flats[start, x.dtype], x) for x, start in zip(layouts, starts, strict=True)]


def span(layout: Layout) -> int:
    """The elements of memory that it reaches over."""
    reaches = ((size - 1) * abs(stride) for size, stride in zip(layout.shape, layout.strides, strict=True))
    return layout.offset + sum(reaches) + 1


def resized(layout: Layout, shape: Shape) -> Layout:
    """Its axes keep their order in memory. A gap between lines becomes a short one that aligns them as before."""
    strides, old_span, new_span = list(layout.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if (old := abs(strides[axis])) and shape[axis] > 1:
            if old_span == 1:
                new = min(old, _WIDEST_STEP)
            else:
                new = new_span if old == old_span else new_span + 8 + (old - new_span) % 8
            strides[axis] = new if strides[axis] > 0 else -new
            old_span, new_span = old * layout.shape[axis], new * shape[axis]
    return layout._replace(shape=shape, strides=tuple(strides))


def part_of(layouts: Sequence[Layout], most_share: float, most_bytes: float) -> list[Layout]:
    """Layouts for a part of the work: at most this share of its arithmetic, and arrays of at most so many bytes.

    The longest sizes shrink first. Equal sizes stay equal, so the arrays still fit each other, and odd ones stay odd.
    """
    sizes = {size: size for layout in layouts for size in layout.shape}
    while True:
        part = [resized(x, tuple([sizes[size] for size in x.shape])) for x in layouts]
        # Arithmetic grows faster than the arrays do: as n^3 against n^2.
        share = min(math.prod(x.shape) / math.prod(y.shape) for x, y in zip(part, layouts, strict=True)) ** 1.5
        shorter = {old: _shrunk(size) for old, size in sizes.items() if 4 * size > max(sizes.values())}
        is_small = share <= most_share and sum(span(x) * x.dtype.itemsize for x in part) <= most_bytes
        if is_small or shorter.items() <= sizes.items():
            return part
        sizes |= shorter


def _shrunk(size: int) -> int:
    unit = 64 if size >= 512 else 8
    return size if size < 32 else int((size - size % 8) * _STEP) // unit * unit + size % 8
