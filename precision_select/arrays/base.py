"""The interface of an array library, with NumPy as the one that has no device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..dtypes import DType
from ..specs import Shape

# The start of a temporary, what keeps it alive, and what to call when its last use is enqueued.
Scratch: TypeAlias = tuple[int, Any, Callable[[], None] | None]
# What a Signature is made from, as cheap a cache key as the library can give, and the array's address.
Described: TypeAlias = tuple[tuple[Any, ...], int]


class Signature(NamedTuple):
    """All that a plan may depend on. Strides are in bytes."""

    library: "Library"
    shape: Shape
    strides: Shape
    dtype: Any  # as the library gives it, not yet checked
    misalignment: int
    device: int | None  # None for the host
    detail: Any  # a weight's Encoding, or a Folding


def parse_signature(fields: tuple[Any, ...]) -> Signature:
    return fields if isinstance(fields, Signature) else fields[0].parse(fields)


class Library:
    """NumPy, and the interface of the others."""

    name = "NumPy"
    wraps_indices = False  # whether an index that is out of range wraps around

    def describe(self, array: Any) -> Described:
        return (self, array.shape, (), array.dtype, 0, None, False), 0

    def describer_for(self, array: Any) -> Callable[[Any], Described]:
        """For all arrays of this one's class."""
        return self.describe

    def outline(self, array: Any) -> tuple[Any, ...]:
        """As much of a description as a decision needs."""
        return self.describe(array)[0]

    def address(self, array: Any) -> int:
        return self.describe(array)[1]

    def parse(self, fields: tuple[Any, ...]) -> Signature:
        return Signature(*fields)

    def signature(self, array: Any) -> Signature:
        return self.parse(self.describe(array)[0])

    def to_numpy(self, array: Any) -> Any:
        """A host array as NumPy's, sharing its memory."""
        return np.asarray(array)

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
        """Told of each array that was passed as `out`."""

    def contiguous(self, array: Any) -> Any:
        """C-ordered, and on a device aligned as a fresh array is; a copy only if it has to be."""
        return np.ascontiguousarray(array)

    def strides(self, array: Any) -> Shape:
        """In any unit."""
        return array.strides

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

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        raise NotImplementedError


NUMPY = Library()
