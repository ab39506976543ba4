"""The interface of an array library, with NumPy as the one that has no device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..dtypes import DType
from ..specs import Shape, dense_strides

Result = TypeVar("Result")

# The start of a temporary, what keeps it alive, and what to call when its last use is enqueued.
Scratch: TypeAlias = tuple[int, Any, Callable[[], None] | None]
# A `Signature` in the form that is cheapest to make and hash. Every call makes one for each array, and a named record
# would cost CPU time (`python -m bench.host_time`). Only its own library reads it; other code calls `parse_signature`.
SignatureKey: TypeAlias = tuple[Any, ...]
# An array's key, and its address.
Described: TypeAlias = tuple[SignatureKey, int]


class Signature(NamedTuple):
    """All that a plan may depend on. Strides are in bytes."""

    library: "Library"
    shape: Shape
    strides: Shape
    dtype: Any  # as the library gives it, not yet checked
    misalignment: int
    device: int | None  # None for the host
    detail: Any  # a weight's Encoding, or a Folding


class Layout(NamedTuple):
    """All of an array that its time may depend on. Strides and offset count elements."""

    shape: Shape
    strides: Shape
    dtype: DType
    offset: int = 0  # from the last multiple of 16 bytes
    requires_grad: bool = False
    is_conjugate: bool = False  # a view that PyTorch has yet to conjugate


def parse_signature(key: SignatureKey) -> Signature:
    return key if isinstance(key, Signature) else key[0].parse(key)


class Library:
    """NumPy, and the interface of the others."""

    name = "NumPy"
    wraps_indices = False  # whether an index that is out of range wraps around

    def describe(self, array: Any) -> Described:
        return (self, array.shape, (), array.dtype, 0, None, False), 0

    def describer_for(self, array: Any) -> Callable[[Any], Described]:
        """The function that describes all arrays of this one's class."""
        return self.describe

    def shape(self, array: Any) -> Shape:
        """In plain integers, also where a tracer has put symbols for them."""
        return array.shape

    def outline(self, array: Any) -> SignatureKey:
        """A key that is enough to decide by. Unlike `describe`, it works for an array that has no values."""
        return self.describe(array)[0]

    def outline_like(self, array: Any, shape: Shape) -> SignatureKey:
        """The outline of a new array of this shape, with this one's type and device."""
        strides = dense_strides(shape, array.dtype.itemsize)
        return self.signature(array)._replace(shape=shape, strides=strides, misalignment=0)

    def address(self, array: Any) -> int:
        return self.describe(array)[1]

    def parse(self, key: SignatureKey) -> Signature:
        return Signature(*key)

    def signature(self, array: Any) -> Signature:
        return self.parse(self.describe(array)[0])

    def to_numpy(self, array: Any) -> Any:
        """A host array as NumPy's, sharing its memory."""
        return np.asarray(array)

    def as_result(self, array: Any) -> Any:
        """A NumPy array, as an array that one of the library's own functions could have returned."""
        return self.from_numpy(array)

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        return array[()] if array.ndim == 0 else array

    def download(self, array: Any) -> Any:
        """Any array of this library as NumPy's."""
        return np.asarray(array)

    def plain(self, array: Any) -> Any:
        """The same values, at the array's address and with no gradient attached."""
        return array

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable

    def written(self, array: Any) -> None:
        """It is called for each array that was passed as `out`."""

    def contiguous(self, array: Any) -> Any:
        """C-ordered, and on a device aligned as a fresh array is; a copy only if it has to be."""
        return np.ascontiguousarray(array)

    def strides(self, array: Any) -> Shape:
        """In bytes or in elements, as the library gives them."""
        return array.strides

    def has_values(self, arrays: Sequence[Any]) -> bool:
        """Whether their values can be read here and now, with no tracer or transform looking on."""
        return True

    def may_fold(self, arrays: Sequence[Any]) -> bool:
        """Whether a product of these arrays on a GPU can go straight to its route."""
        return True

    def permuted(self, array: Any, order: Shape) -> Any:
        return array.transpose(order)

    def diagonal(self, array: Any, first: int, second: int) -> Any:
        """A view, with the diagonal as its last axis."""
        view = array.diagonal(0, first, second)
        if isinstance(view, np.ndarray):
            view.flags.writeable = array.flags.writeable
        return view

    def summed(self, array: Any, axes: Shape, dtype: DType) -> Any:
        return array.sum(axes, dtype)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype, copy=False)

    def assign(self, out: Any, values: Any) -> None:
        out[...] = values

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        """Makes C-ordered arrays, if `device` is current when it is called."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        return self.allocator(shape, dtype, device)()

    def layout(self, array: Any) -> tuple[Layout, int]:
        """Also for an array that has no values. The number is equal for arrays that start at the same element."""
        raise NotImplementedError

    def laid_out(self, flat: Any, layout: Layout) -> Any:
        """A view of a one-dimensional array."""
        raise NotImplementedError

    def apart(self, work: Callable[[], Result], device: int) -> Result:
        """Run it on this device, out of sight of any tracer, mode or hook that the program has set up."""
        raise NotImplementedError

    def pooled_bytes(self, device: int) -> int:
        """What its pool has taken from the current device, in use or not."""
        raise NotImplementedError

    def empty_pool(self) -> None:
        """Give the unused part of that back."""
        raise NotImplementedError

    def with_backward(self, forward: Callable[[], Any], arrays: Sequence[Any]) -> Callable[[], Any]:
        """The same work, followed by the gradients of those arrays that want one."""
        return forward

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        raise NotImplementedError


NUMPY = Library()
