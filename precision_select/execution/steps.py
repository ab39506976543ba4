"""What a plan is made of: kernel launches and cuBLAS calls over slots, as plain data."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

from ..dtypes import DType
from ..precisions import ComputeType
from ..specs import Shape
from .views import Slot, View, dense_strides, round_up

SCRATCH_ALIGNMENT = 256


class Address(NamedTuple):
    slot: Slot
    offset: int


@dataclass(frozen=True)
class Kernel:
    file: str
    entry: str
    macros: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Launch:
    """One of our kernels. kernels/arguments.cuh shows how it receives the rest."""

    kernel: Kernel
    blocks: int
    threads: int
    shape: Shape
    views: tuple[View | None, ...]
    settings: tuple[int, ...]


@dataclass(frozen=True)
class Matrix:
    """A batch of column-major matrices, in cuBLAS's terms. `ld` and `stride` count elements."""

    rows: int
    columns: int
    ld: int
    stride: int
    alignment: int
    transposed: bool = False


@dataclass(frozen=True)
class GemmShape:
    """d = alpha * op(a) @ op(b) + beta * c + bias. `c` has the layout of `d`; the bias is one column."""

    a: Matrix
    b: Matrix
    d: Matrix
    k: int
    batch: int
    input_dtype: DType
    output_dtype: DType
    compute_type: ComputeType
    has_bias: bool


class Factor(Enum):
    ZERO = 0
    ONE = 1
    GIVEN = 2  # the call's alpha or beta


@dataclass(frozen=True)
class Gemm:
    shape: GemmShape
    a: Address
    b: Address
    c: Address
    d: Address
    bias: Address | None
    alpha: Factor
    beta: Factor


Step: TypeAlias = Launch | Gemm


@dataclass
class Plan:
    """Steps in order, and the temporary memory that they share."""

    steps: list[Step] = field(default_factory=list)
    scratch_bytes: int = 0
    scratch_in_use: int = 0  # lowering it frees what was reserved since

    def reserve(self, dtype: DType, shape: Shape, pitch: int | None = None) -> View:
        """A row-major temporary, its rows `pitch` elements apart."""
        padded = (*shape[:-1], pitch or shape[-1])
        strides = dense_strides(padded, dtype.itemsize)
        view = View(Slot.SCRATCH, dtype, shape, strides, self.scratch_in_use)
        self.scratch_in_use += round_up(strides[0] * padded[0], SCRATCH_ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self.scratch_in_use)
        return view

    def reserve_like(self, like: View, dtype: DType, rows: int, columns: int, pad: bool) -> View:
        """A temporary with the batch shape and the orientation of another view."""
        if not like.runs_along_rows:
            return self.reserve_like(like.T.resized(1, 1), dtype, columns, rows, pad).T
        return self.reserve(dtype, (*like.shape[:-2], rows, columns), padded_pitch(columns) if pad else None)


def padded_pitch(columns: int) -> int:
    """Tensor cores need 16-byte rows, and long rows are read faster still from whole cache lines."""
    return round_up(columns, 64 if columns > 1024 else 8)
