"""What a plan is made of: kernel launches and cuBLAS calls over slots, as plain data."""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

from ..dtypes import DType
from ..precisions import ComputeType
from ..specs import Shape, dense_strides
from .launches import Kernel, Launch
from .triton_launches import TritonKernel, TritonLaunch
from .views import Address, Slot, View, round_up

SCRATCH_ALIGNMENT = 256
# For one product. With cuBLASLt's workspace they come to 512 MiB and 2 GiB.
MOST_SCRATCH_BYTES, MOST_SCRATCH_BYTES_IN_FP64 = 480 * 2**20, 2016 * 2**20


class Matrix(NamedTuple):
    """A batch of column-major matrices, in cuBLAS's terms. `ld` and `stride` count elements."""

    rows: int
    columns: int
    ld: int
    stride: int
    alignment: int
    transposed: bool = False


class GemmShape(NamedTuple):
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
    has_scales: bool = False  # for each row of op(a) and column of op(b)


class Factor(IntEnum):
    ZERO = 0
    ONE = 1
    GIVEN = 2  # the call's alpha or beta


class Gemm(NamedTuple):
    shape: GemmShape
    a: Address
    b: Address
    c: Address
    d: Address
    bias: Address | None
    alpha: Factor
    beta: Factor
    scales: tuple[Address, Address] | None = None


class Gate(NamedTuple):
    """The host waits here for the share that a certificate doubts, and gives the plan up if it is too large."""

    most_share: float


Step: TypeAlias = Launch | TritonLaunch | Gemm | Gate


class Plan(NamedTuple):
    """Steps in order, and the temporary memory that they share."""

    steps: tuple[Step, ...]
    scratch_bytes: int = 0

    @property
    def kernels(self) -> list[Kernel | TritonKernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch | TritonLaunch)]


class PlanBuilder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch_in_use = 0  # lowering it frees what was reserved since
        self._scratch_bytes = 0

    def build(self) -> Plan:
        return Plan(tuple(self.steps), self._scratch_bytes)

    def reserve(self, dtype: DType, shape: Shape, pitch: int | None = None) -> View:
        """A row-major temporary, its rows `pitch` elements apart."""
        padded = (*shape[:-1], pitch or shape[-1])
        strides = dense_strides(padded, dtype.itemsize)
        view = View(Slot.SCRATCH, dtype, shape, strides, self.scratch_in_use)
        self.scratch_in_use += round_up(strides[0] * padded[0], SCRATCH_ALIGNMENT)
        self._scratch_bytes = max(self._scratch_bytes, self.scratch_in_use)
        return view

    def reserve_like(self, like: View, dtype: DType, rows: int, columns: int, pad: bool) -> View:
        """A temporary with the batch shape and the orientation of another view."""
        if not like.runs_along_rows:
            return self.reserve(dtype, (*like.shape[:-2], columns, rows), padded_pitch(rows) if pad else None).T
        return self.reserve(dtype, (*like.shape[:-2], rows, columns), padded_pitch(columns) if pad else None)


def padded_pitch(columns: int) -> int:
    """Tensor cores need 16-byte rows, and long rows are read faster still from whole cache lines."""
    return round_up(columns, 64 if columns > 1024 else 8)
