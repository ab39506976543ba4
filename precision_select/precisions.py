"""The table of precisions. Validation, messages, the command line and the docs derive from it."""

from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum

from .dtypes import BF16, F16, F32, F64, DType
from .errors import BadTypeError, BadValueError, must_be, one_of


class ComputeType(IntEnum):
    """cuBLAS's cublasComputeType_t."""

    CUBLAS_COMPUTE_16F = 64
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_64F = 70
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77


class Guard(Enum):
    """What a row's power-of-two scale is chosen from."""

    NONE = 0
    LARGEST = 1
    NORM = 2


class Precision(StrEnum):
    """An input type and an accumulator, listed from least to most accurate."""

    F16_F16 = "f16_f16"
    BF16_F32 = "bf16_f32"
    F16_F32 = "f16_f32"
    TF32_F32 = "tf32_f32"
    SPLIT_F32 = "split_f32"
    F32_F32 = "f32_f32"
    F64_F64 = "f64_f64"

    @property
    def input_dtype(self) -> DType:
        """The type in which cuBLAS reads real operands; for the split, that of its parts."""
        return TRAITS[self].input_dtype

    @property
    def accumulate_dtype(self) -> DType:
        return TRAITS[self].accumulate_dtype

    @property
    def cublas_compute_type(self) -> ComputeType:
        """An integer that cuBLAS accepts, whose `name` is the constant's."""
        return TRAITS[self].compute_type

    @classmethod
    def _missing_(cls, value: object) -> "Precision":
        return parse_precision(value, "precision")


@dataclass(frozen=True)
class Traits:
    aliases: tuple[str, ...]
    input_dtype: DType
    accumulate_dtype: DType
    compute_type: ComputeType
    input_bits: int  # significant bits that an input keeps
    guard: Guard = Guard.NONE
    longest_piece: int | None = None  # of K, in one accumulator
    min_capability: tuple[int, int] = (0, 0)
    tensor_cores: bool = True
    takes_complex: bool = False


_16F, _32F, _64F, _TF32 = ComputeType

TRAITS = {
    Precision.F16_F16: Traits(
        ("f16", "fp16"), F16, F16, _16F, 11, Guard.NORM, longest_piece=4096, min_capability=(5, 3)
    ),
    Precision.BF16_F32: Traits(("bf16", "bfloat16"), BF16, F32, _32F, 8, min_capability=(8, 0)),
    Precision.F16_F32: Traits((), F16, F32, _32F, 11, Guard.LARGEST),
    Precision.TF32_F32: Traits(("tf32",), F32, F32, _TF32, 11, min_capability=(8, 0), takes_complex=True),
    Precision.SPLIT_F32: Traits(("split",), F16, F32, _32F, 22, Guard.LARGEST, longest_piece=4096),
    Precision.F32_F32: Traits(("f32", "fp32", "float32"), F32, F32, _32F, 24, tensor_cores=False, takes_complex=True),
    Precision.F64_F64: Traits(("f64", "fp64", "float64"), F64, F64, _64F, 53, tensor_cores=False, takes_complex=True),
}

RANK = {precision: rank for rank, precision in enumerate(Precision)}
BY_NAME = {name: precision for precision in Precision for name in (precision, *TRAITS[precision].aliases)}
ACCEPTED = [
    f"{precision} ({', '.join(traits.aliases)})" if traits.aliases else str(precision)
    for precision, traits in TRAITS.items()
]

SPLIT_PARTS = 3  # products that the split is made of, side by side along K
# Up to this many rows of activations, a kernel of ours reads a quantized weight's blocks directly.
FUSED_ROWS = {Precision.F32_F32: 8, Precision.BF16_F32: 64}


def parts_of(precision: Precision) -> int:
    return SPLIT_PARTS if precision is Precision.SPLIT_F32 else 1


def is_tiny_batch(batch: int, m: int, n: int, k: int) -> bool:
    """Whether FP32 runs on a kernel of ours, since cuBLAS would spend a whole block on each small matrix."""
    return batch >= 1024 and max(m, n, k) <= 16


def parse_precision(value: object, argument: str, also: tuple[str, ...] = ()) -> Precision:
    """`also` lists what else the caller accepts, for the message."""
    accepted = one_of([*ACCEPTED, *also])
    if not isinstance(value, str):
        raise BadTypeError(must_be(argument, accepted, value))
    name = value.strip().lower()
    if name in ("float16", "half"):
        accepted = f"{Precision.F16_F16} or {Precision.F16_F32}, to say which accumulator FP16 inputs get"
    if name not in BY_NAME:
        raise BadValueError(must_be(argument, accepted, value))
    return BY_NAME[name]


def guard_for(precision: Precision, stored: DType | None) -> Guard:
    """The guard of an operand of this type; None stands for a quantized one."""
    if precision is Precision.F16_F32 and stored is not None and stored == F16:
        return Guard.NONE
    return TRAITS[precision].guard
