"""An operand on the host, read a few lines at a time so that it is never expanded whole."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...dtypes import C64, F32, DType, working_dtype
from ...rounding import Array
from ...specs import Shape

# As FP32. Rounding and gguf's dequantizers hold several temporaries of this size at once.
SLAB_BYTES = 32 * 2**20


class Lines(NamedTuple):
    """Rows of `a`, or columns of `b`: K is the last axis."""

    shape: Shape
    dtype: DType
    read: Callable[[int, int], Array]  # from a line to a line
    is_expanded: bool = False  # its values take less room than an array of its shape would
    is_encoded: bool = False  # prepared or quantized
    unit: int = 1  # a slab starts at a multiple of this

    @classmethod
    def of(cls, array: Array) -> "Lines":
        """A batch dimension that only repeats is left at size 1."""
        array = array[tuple(slice(None if stride else 1) for stride in array.strides[:-2])]
        repeats = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
        native = array.dtype.newbyteorder("=")

        def read(start: int, stop: int) -> Array:
            slab = array[..., start:stop, :]
            return np.ascontiguousarray(slab, native) if repeats else slab.astype(native, copy=False)

        return cls(array.shape, native, read, is_expanded=repeats)

    def as_reals(self, is_right: bool) -> "Lines":
        """Each value as its two parts. A right line becomes two, which give the result's two parts."""
        *batch, count, k = self.shape
        copies, dtype = 1 + is_right, working_dtype(self.dtype, C64)

        def read(start: int, stop: int) -> Array:
            slab = self.read(start // copies, -(-stop // copies)).astype(dtype, copy=False)
            parts = [(slab.real, -slab.imag), (slab.imag, slab.real)] if is_right else [(slab.real, slab.imag)]
            lines = np.stack([np.stack(pair, -1) for pair in parts], -3)
            return lines.reshape(*batch, copies * slab.shape[-2], 2 * k)

        real = np.finfo(dtype).dtype
        return self._replace(shape=(*batch, copies * count, 2 * k), dtype=real, read=read, unit=copies * self.unit)

    def whole(self) -> Array:
        return self.read(0, self.shape[-2])

    def slabs(self, always: bool = False) -> Iterator[tuple[slice, Array]]:
        """A few lines at a time. An array that is not expanded comes in one piece, unless `always` is set."""
        *batch, count, k = self.shape
        step = max(count, 1)
        if always or self.is_expanded:
            step = max(SLAB_BYTES // max(math.prod(batch) * k * F32.itemsize, 1) // self.unit, 1) * self.unit
        for start in range(0, max(count, 1), step):
            yield slice(start, start + step), self.read(start, start + step)
