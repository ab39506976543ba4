"""CuPy's arrays, streams and memory."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..dtypes import DType
from ..specs import Shape
from ..versions import require_version
from .base import Described, Layout, Library, Result, Scratch

# CuPy's pool asks the driver for each size that is larger than any before, which takes longer than planning does.
# So results of nearly as many rows get blocks of one size.
_EXACT_ROWS, _POOLED_ROWS = 64, 8


class CupyLibrary(Library):
    name = "CuPy"
    wraps_indices = True

    def __init__(self) -> None:
        import cupy

        require_version("cupy")
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._alloc, self._current_stream = cupy.cuda.alloc, cupy.cuda.get_current_stream

    def describe(self, array: Any) -> Described:
        data = array.data
        address = data.ptr
        # An empty array has no memory, and so no device of its own.
        device = data.device_id if address else array.device.id
        return (self, array.shape, array.strides, array.dtype, address & 15, device, False), address

    def address(self, array: Any) -> int:
        return array.data.ptr

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(array, blocking=True)

    def download(self, array: Any) -> Any:
        return array.get()

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        ndarray, alloc = self._cupy.ndarray, self._alloc
        if len(shape) < 2 or shape[-2] <= _EXACT_ROWS or shape[-2] % _POOLED_ROWS == 0:
            return functools.partial(ndarray, shape, dtype)
        rows = shape[-2] + -shape[-2] % _POOLED_ROWS
        size = math.prod(shape) // shape[-2] * rows * dtype.itemsize
        return lambda: ndarray(shape, dtype, alloc(size))

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return super().empty(shape, dtype, device)

    def contiguous(self, array: Any) -> Any:
        with array.device:
            return array if array.flags.c_contiguous and array.data.ptr % 16 == 0 else array.copy()

    def layout(self, array: Any) -> tuple[Layout, int]:
        size, address = array.dtype.itemsize, array.data.ptr
        strides = tuple([stride // size for stride in array.strides])
        return Layout(array.shape, strides, array.dtype, address % 16 // size), address

    def laid_out(self, flat: Any, layout: Layout) -> Any:
        size = layout.dtype.itemsize
        strides = tuple([abs(stride) * size for stride in layout.strides])
        view = self._cupy.ndarray(layout.shape, layout.dtype, flat.data + layout.offset * size, strides)
        return view[tuple([slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides])]

    def apart(self, work: Callable[[], Result], device: int) -> Result:
        with self._cupy.cuda.Device(device):
            return work()

    def pooled_bytes(self, device: int) -> int:
        return self._cupy.get_default_memory_pool().total_bytes()

    def empty_pool(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()

    def stream(self, device: int) -> int:
        return self._current_stream(device).ptr

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        if stream and self._runtime.streamIsCapturing(stream):
            # The pool would hand this memory out again while the graph still uses it.
            address = self._runtime.mallocAsync(size, stream)
            return address, None, lambda: self._runtime.freeAsync(address, stream)
        memory = self._alloc(size)
        return memory.ptr, memory, None


class _ForeignStream(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def cupy_stream(address: int) -> contextlib.AbstractContextManager[Any]:
    """A block in which a stream, perhaps another library's, is CuPy's current one."""
    import cupy

    if address == cupy.cuda.get_current_stream().ptr:
        return contextlib.nullcontext()
    if not hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 has it, and deprecates this class
        return cupy.cuda.ExternalStream(address)
    return cupy.cuda.Stream.from_external(_ForeignStream(address))


cupy_library = functools.cache(CupyLibrary)
