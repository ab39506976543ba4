"""Strided views of the memory that a call touches, and what cuBLAS can read in place."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeAlias

import numpy as np

from ..dtypes import DType
from ..formats import Format
from ..specs import Folding, Shape, dense_strides, swap_last

EXPONENT: DType = np.dtype(np.int32)
TERMS: DType = np.dtype([("factor", np.float32), ("dot", np.float32)])  # of a centred line
VECTOR_BYTES = 16
MAX_LEADING_DIMENSION = 2**31 - 1


class Slot(StrEnum):
    """The arrays of a call. A plan refers to memory only by slot and offset, so it serves any arrays of its layout."""

    A = "a"
    B = "b"
    OUT = "out"
    C = "c"
    BIAS = "bias"
    # A prepared weight in slot A or B has these beside its values.
    A_EXPONENTS = "a_exponents"
    B_EXPONENTS = "b_exponents"
    SKETCH = "sketch"
    TOTALS = "totals"  # what a check found, in pinned memory
    SCRATCH = "scratch"


# The address of each slot that a plan uses. Where every call passes, the keys are plain strings, which are faster.
Addresses: TypeAlias = dict[str, int]


class Address(NamedTuple):
    slot: str
    offset: int


class Packing(NamedTuple):
    """How a prepared weight's values are stored where that is not simply as they are: in scaled parts."""

    dtype: DType
    pitch: int  # bytes from one stored row to the next
    exponents: Slot | None  # one for each stored row
    parts: tuple[int, ...]  # their offsets
    first_row_at: int = 0  # the offset that the first exponent goes with


class View(NamedTuple):
    """Strides and offset are in bytes. In a quantized view, stride 1 marks the axis that the blocks run along."""

    slot: str
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    base_misalignment: int = 0  # the slot's address modulo VECTOR_BYTES
    # With either of these, `dtype` is that of the values once they are unpacked.
    format: Format | None = None
    packing: Packing | None = None
    folding: Folding | None = None  # with it, strides and offset are those in a copy that is never made

    @property
    def address(self) -> Address:
        return Address(self.slot, self.offset)

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def is_packed(self) -> bool:
        """Whether it is a weight whose values have to be unpacked before they can be read."""
        return bool(self.format or self.packing)

    @property
    def T(self) -> "View":
        return self._replace(shape=swap_last(self.shape), strides=swap_last(self.strides))

    def cut(self, axis: int, start: int, stop: int) -> "View":
        shape = list(self.shape)
        shape[axis] = min(stop, shape[axis]) - start
        along_blocks = self.format is not None and self.strides[axis] == 1
        skipped = self.format.row_bytes(start) if self.format and along_blocks else start * self.strides[axis]
        return self._replace(shape=tuple(shape), offset=self.offset + skipped)

    def resized(self, rows: int, columns: int) -> "View":
        return self._replace(shape=(*self.shape[:-2], rows, columns))

    def broadcast(self, shape: Shape) -> "View":
        extra = len(shape) - len(self.shape)
        axes = zip(self.shape, self.strides, shape[extra:], strict=True)
        kept = (0 if size == 1 != wanted else stride for size, stride, wanted in axes)
        return self._replace(shape=shape, strides=(0,) * extra + tuple(kept))

    def as_reals(self, dtype: DType) -> "View":
        """Dense rows of pairs, such as complex numbers, as rows of twice as many values."""
        return self.resized(self.rows, 2 * self.columns)._replace(
            dtype=dtype, strides=(*self.strides[:-1], dtype.itemsize)
        )

    def first_matrix(self) -> "View":
        return self._replace(shape=self.shape[-2:], strides=self.strides[-2:])

    def without_repeats(self) -> "View":
        """With each broadcast batch dimension back at size 1."""
        batch = (size if stride else 1 for size, stride in zip(self.shape[:-2], self.strides, strict=False))
        return self._replace(shape=(*batch, *self.shape[-2:]))

    @property
    def runs_along_rows(self) -> bool:
        """Whether neighbours in a row lie closer in memory than neighbours in a column."""
        if self.format:
            return self.strides[-1] == 1
        if self.rows == 1 or self.columns == 1:
            return self.rows == 1
        row_step, column_step = (abs(stride) or math.inf for stride in self.strides[-2:])
        return column_step <= row_step

    @property
    def row_pitch(self) -> int | None:
        """The leading dimension, if this is a row-major matrix that cuBLAS can address."""
        size = self.dtype.itemsize
        row_step, column_step = self.strides[-2:]
        if self.format or self.packing or self.folding or (self.columns > 1 and column_step != size):
            return None
        if self.rows == 1:
            return round_up(self.columns, 8)
        fits = row_step % size == 0 and self.columns <= row_step // size <= MAX_LEADING_DIMENSION
        return row_step // size if fits else None

    @property
    def is_addressable(self) -> bool:
        """Whether cuBLAS can use it in place."""
        size = self.dtype.itemsize
        batch = [stride for extent, stride in zip(self.shape[:-2], self.strides, strict=False) if extent > 1]
        return (
            (self.row_pitch or self.T.row_pitch) is not None
            and self.start_alignment >= size
            and all(stride >= 0 and stride % size == 0 for stride in batch)
        )

    @property
    def start_alignment(self) -> int:
        # Only the remainder is read, so that a symbolic offset is not tied to its value.
        return math.gcd((self.base_misalignment + self.offset) % VECTOR_BYTES, VECTOR_BYTES)

    def allows_vectors(self, width: int = VECTOR_BYTES) -> bool:
        """Whether rows are dense and each starts at a multiple of `width` bytes."""
        outer = [stride for extent, stride in zip(self.shape[:-1], self.strides, strict=False) if extent > 1]
        dense = self.columns == 1 or self.strides[-1] == self.dtype.itemsize
        if self.folding:
            *further, step = self.folding.strides
            dense = dense and step == self.dtype.itemsize and self.folding.sizes[-1] % 8 == 0
            outer += further
        return dense and math.gcd(self.start_alignment, *outer) >= min(width, VECTOR_BYTES)

    @property
    def is_aligned(self) -> bool:
        """Whether cuBLAS can use its fast kernels on it."""
        return (self if self.runs_along_rows else self.T).allows_vectors()


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def runs(length: int, longest: int) -> Iterator[tuple[int, int]]:
    """Starts and stops that cover a length. Unlike `range`, it lets the length be symbolic."""
    start = 0
    while start < length:
        yield start, start + longest
        start += longest


def dense_view(slot: str, dtype: DType, shape: Shape) -> View:
    return View(slot, dtype, shape, dense_strides(shape, dtype.itemsize))


def merge_batches(views: Sequence[View]) -> list[View]:
    """Views with one batch shape, re-described with as few batch dimensions as all of them allow."""
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for axis, size in enumerate(views[0].shape[:-2]):
        strides = tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if steps and steps[-1] == tuple(stride * size for stride in strides):
            sizes[-1], steps[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            steps.append(strides)
    return [
        view._replace(shape=(*sizes, *view.shape[-2:]), strides=(*(s[i] for s in steps), *view.strides[-2:]))
        for i, view in enumerate(views)
    ]


def stack_rows(view: View) -> View | None:
    """The last batch dimension folded into the rows, if the strides allow it."""
    *batch, count, rows, columns = view.shape
    *steps, matrix_step, row_step, column_step = view.strides
    if rows > 1 and matrix_step != rows * row_step:
        return None
    strides = (*steps, row_step if rows > 1 else matrix_step, column_step)
    return view._replace(shape=(*batch, count * rows, columns), strides=strides)
