"""The array libraries: how to read an array's description, and where its results and temporaries come from."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .dtypes import DType
from .errors import BadTypeError
from .specs import Shape

# The start of a temporary, what keeps it alive, and what to call when its last use is enqueued.
Scratch: TypeAlias = tuple[int, Any, Callable[[], None] | None]
# The fields of a Signature, as a plain tuple for speed, and the array's address.
Described: TypeAlias = tuple[tuple[Any, ...], int]


class Signature(NamedTuple):
    """All that a plan may depend on. Strides are in bytes."""

    library: "Library"
    shape: Shape
    strides: Shape
    dtype: Any  # as the library gives it, not yet checked
    misalignment: int
    device: int | None  # None for the host
    detail: Any  # a weight's Encoding; for an array, whether its library must step in


class Library:
    """NumPy, and the interface of the others."""

    name = "NumPy"

    def describe(self, array: Any) -> Described:
        return (self, array.shape, (), array.dtype, 0, None, False), 0

    def address(self, array: Any) -> int:
        return self.describe(array)[1]

    def signature(self, array: Any) -> Signature:
        return Signature(*self.describe(array)[0])

    def to_numpy(self, array: Any) -> Any:
        """A host array as NumPy's, sharing its memory."""
        return np.asarray(array)

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        return array[()] if array.ndim == 0 else array

    def download(self, array: Any) -> Any:
        """Any array of this library as NumPy's."""
        return np.asarray(array)

    def plain(self, array: Any) -> Any:
        """The same values with nothing attached that would make the library step in."""
        return array

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable

    def written(self, array: Any) -> None:
        """Told of each array that was passed as `out`."""

    def contiguous(self, array: Any) -> Any:
        """C-ordered, and on a device aligned as a fresh array is; a copy only if it has to be."""
        return np.ascontiguousarray(array)

    def take(self, array: Any, rows: Any) -> Any:
        return array[rows]

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        raise NotImplementedError

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        raise NotImplementedError

    def step_in(self, operands: tuple[Any, ...], alpha: complex, beta: complex, linear: bool, keywords: Any) -> Any:
        """Run a call in which some array's `detail` is true."""
        raise NotImplementedError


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

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        if device == self._runtime.getDevice():
            return self._cupy.ndarray(shape, dtype)
        with self._cupy.cuda.Device(device):
            return self._cupy.ndarray(shape, dtype)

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


NUMPY = Library()
cupy_library = functools.cache(CupyLibrary)


def library_of(array: object) -> Library | None:
    return _library_of_type(type(array))  # type: ignore[arg-type]


@functools.cache
def _library_of_type(kind: type) -> Library | None:
    """Told from the type's name, so that no library is imported to ask."""
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if "cupy.ndarray" in names:
        return cupy_library()
    if "torch.Tensor" in names:
        from .torch import TORCH

        return TORCH
    # A mask would be dropped without a word.
    return NUMPY if issubclass(kind, np.ndarray | np.generic) and "numpy.MaskedArray" not in names else None


def require_library(array: Any, argument: str, also: str = "") -> Library:
    library = library_of(array)
    if library is None:
        raise BadTypeError(f"{argument} must be a NumPy, CuPy or PyTorch array{also}; got {type(array).__name__}")
    return library
