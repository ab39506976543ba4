"""CuPy's arrays, streams and memory."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..dtypes import DType
from ..specs import Shape
from .base import Described, Library, Scratch


class CupyLibrary(Library):
    name = "CuPy"

    def __init__(self) -> None:
        import cupy

        self._cupy, self._runtime = cupy, cupy.cuda.runtime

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
        return functools.partial(self._cupy.ndarray, shape, dtype)

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return super().empty(shape, dtype, device)

    def contiguous(self, array: Any) -> Any:
        with array.device:
            return array if array.flags.c_contiguous and array.data.ptr % 16 == 0 else array.copy()

    def take(self, array: Any, rows: Any) -> Any:
        with array.device:
            return array[self._cupy.asarray(rows)]

    def stream(self, device: int) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        if stream and self._runtime.streamIsCapturing(stream):
            # The pool would hand this memory out again while the graph still uses it.
            address = self._runtime.mallocAsync(size, stream)
            return address, None, lambda: self._runtime.freeAsync(address, stream)
        memory = self._cupy.cuda.alloc(size)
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
    return cupy.cuda.Stream.from_external(_ForeignStream(address))


cupy_library = functools.cache(CupyLibrary)
