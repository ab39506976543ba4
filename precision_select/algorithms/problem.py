"""A product's types and sizes, which is all that its error and time are estimated from."""

from enum import Enum
from typing import NamedTuple

from ..dtypes import F32, DType, is_complex, is_double, promote
from ..formats import Format
from ..precisions import TRAITS, Precision, native_precision


class Fp16Sums(Enum):
    """Which sums `f16_f16` has for a product."""

    SHORT = "our kernel's"
    EITHER = "ours or cuBLAS's, as the result will be measured against a tolerance"
    LONG = "cuBLAS's, as the user has named the precision or a back end"
    UNSAFE = "cuBLAS's, as our kernel cannot run; so only a quantized weight gets them unasked"

    @property
    def may_be_short(self) -> bool:
        return self in (Fp16Sums.SHORT, Fp16Sums.EITHER)


class Operand(NamedTuple):
    type: DType | Format
    matrices: int = 1  # before broadcasting

    @property
    def dtype(self) -> DType | None:
        """None for a quantized operand."""
        return None if isinstance(self.type, Format) else self.type

    def is_a(self, dtype: DType) -> bool:
        return not isinstance(self.type, Format) and self.type == dtype

    @property
    def bytes_per_value(self) -> float:
        if isinstance(self.type, Format):
            return self.type.block_bytes / self.type.block_values
        return self.type.itemsize


class Problem(NamedTuple):
    """`batch` products of (m, k) by (k, n). A quantized operand is always `b`."""

    a: Operand
    b: Operand
    batch: int
    m: int
    n: int
    k: int
    out_dtype: DType
    along_blocks: bool = True  # whether a quantized b's blocks run along K, and a is an array
    fuses_on_tensor_cores: bool = True  # whether the card has that kernel
    cublas_scales_lines: bool = False  # whether the card can undo the guard of FP8 within the GEMM
    may_centre: bool = False  # both are plain arrays, outside a layer, attention and gradients
    has_free_cast: bool = (
        False  # a caught layer's plain cast of `a` is fused by the compiler, or needed by the gradients
    )
    fp16_sums: Fp16Sums = Fp16Sums.SHORT

    @property
    def dtypes(self) -> list[DType]:
        return [operand.dtype for operand in (self.a, self.b) if operand.dtype is not None]

    @property
    def is_complex(self) -> bool:
        return any(map(is_complex, self.dtypes))

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.m, self.n, self.k)

    @property
    def is_quantized(self) -> bool:
        return self.b.dtype is None

    @property
    def is_float32(self) -> bool:
        return self.a.is_a(F32) and self.b.is_a(F32)

    @property
    def stacked(self) -> int:
        """How many of a's matrices meet one and the same b, and so run as one tall product."""
        return self.batch if self.b.matrices == 1 else 1

    def is_fused_in(self, precision: Precision) -> bool:
        """Whether there are few enough rows against a quantized weight for this precision's fused kernel."""
        few = self.batch * self.m <= (TRAITS[precision].fused_rows or -1)
        has_kernel = self.fuses_on_tensor_cores or not TRAITS[precision].tensor_cores
        return few and has_kernel and self.is_quantized and self.along_blocks and not self.is_complex

    def is_centred_in(self, precision: Precision) -> bool:
        """It counts a whole batch's lines, so it may be true where the planner finds too few."""
        lines = self.batch * self.m, self.batch * self.n
        return self.may_centre and TRAITS[precision].centres(self.a.dtype, self.b.dtype, *lines)

    @property
    def native_precision(self) -> Precision:
        """Exact inputs, and FP32 accumulation at least."""
        return native_precision(promote(*(F32 if x.dtype is None else x.dtype for x in (self.a, self.b))))

    @property
    def own_precision(self) -> Precision | None:
        """The precision that float64 and complex operands keep."""
        if any(map(is_double, self.dtypes)):
            return Precision.F64_F64
        return Precision.F32_F32 if self.is_complex else None
