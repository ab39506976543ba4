"""The table of precisions. The folder algorithms says how each is computed."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum

from . import rounding
from .dtypes import BF16, F8, F16, F32, F64, DType, is_complex, is_double, unit_roundoff
from .errors import BadTypeError, BadValueError, must_be, one_of


class ComputeType(IntEnum):
    """cuBLAS's cublasComputeType_t."""

    CUBLAS_COMPUTE_16F = 64
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_64F = 70
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLAS_COMPUTE_32I = 72


class Guard(Enum):
    """What the power of two that scales a line is chosen from: its largest value, or its norm."""

    NONE = 0
    LARGEST = 1
    NORM = 2


class Precision(StrEnum):
    """An input type and an accumulator, listed from least to most accurate."""

    F8_F32 = "f8_f32"
    F16_F16 = "f16_f16"
    BF16_F32 = "bf16_f32"
    F16_F32 = "f16_f32"
    TF32_F32 = "tf32_f32"
    SPLIT_F32 = "split_f32"
    SPLIT_TF32 = "split_tf32"
    F32_F32 = "f32_f32"
    SPLIT_F64 = "split_f64"
    F64_F64 = "f64_f64"

    @property
    def input_dtype(self) -> DType:
        """The type in which cuBLAS reads real operands; for `split_f32`, that of the parts.

        For `split_tf32` and `split_f64`, this and the next two describe the FP32 or FP64 GEMM that it stands in for.
        """
        return TRAITS[self].input_dtype

    @property
    def accumulate_dtype(self) -> DType:
        """The type of the sums."""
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
    """All that sets a precision apart."""

    aliases: tuple[str, ...]
    provides: tuple[str, ...]  # the requirements that it meets
    rate: str  # the field of `Rates` that its GEMMs run at

    input_dtype: DType
    accumulate_dtype: DType
    compute_type: ComputeType
    round_on_host: Callable[[rounding.Array], rounding.Array]

    input_bits: int  # significant bits that an input keeps
    drift: float  # the error that each term adds to an accumulator
    omitted_error: float = 0  # the error of leaving out the product of two low parts
    bounds_elements: bool = False  # each element's error is near FP32's or FP64's beside its own terms

    guard: Guard = Guard.NONE
    reads_unscaled: tuple[DType, ...] = ()  # operands that need no guard
    parts: int = 1  # the products that it is made of, which lie side by side along K
    longest_piece: int | None = None  # the most terms of K that one accumulator gets by default

    min_capability: tuple[int, int] = (0, 0)
    tensor_cores: bool = True  # whether it uses them where the card has them
    needs_tensor_cores: bool = False
    needs_triton: bool = False
    fused_rows: int = 0  # up to this many rows, a kernel of ours reads a quantized weight's blocks directly
    fused_accumulators: int = 1  # that kernel shares K among at least this many sums

    @property
    def accuracy(self) -> tuple[bool, float, bool, int, bool]:
        """Greater is more accurate: by accumulator, then by small elements, then by input bits, then by range."""
        sums = -unit_roundoff(self.accumulate_dtype)
        return not self.is_coarse, sums, self.bounds_elements, self.input_bits, self.guard is Guard.NONE

    @property
    def is_coarse(self) -> bool:
        """Whether its error is so large that it is never the automatic choice, and that an override yields."""
        return self.input_dtype == F8

    @property
    def granule(self) -> int:
        """A converted operand's extents are padded to multiples of this."""
        return 16 if self.is_coarse else 8

    @property
    def top_exponent(self) -> int:
        """A guard by the largest value brings that just below this power of two."""
        return 8 if self.is_coarse else 15

    @property
    def embeds_complex(self) -> bool:
        """Whether cuBLAS has no complex type for it, so that such a product runs as a real one, twice as wide."""
        return self.input_dtype.itemsize < F32.itemsize or self.needs_tensor_cores

    @property
    def rounds_in_gemm(self) -> bool:
        """Whether cuBLAS itself drops bits of the inputs as it reads them."""
        return 2.0**-self.input_bits > unit_roundoff(self.input_dtype)

    @property
    def has_narrow_sums(self) -> bool:
        """Whether pieces of K have to be added outside cuBLAS, in FP32."""
        return self.accumulate_dtype.itemsize < F32.itemsize

    @property
    def full_exponent(self) -> int:
        """From about this power of two up, a scaled value has room for all its bits above the subnormals."""
        return -2 if self.is_coarse else self.input_bits - 17

    @property
    def further_shift(self) -> int:
        """Balancing goes by a column's best value. FP8's range is so short that its other values need more room."""
        return 8 if self.is_coarse else 0

    def centres(self, a: DType | None, b: DType | None, m: int, n: int) -> bool:
        """Whether two arrays with so many lines are centred: both must be real, and lose bits in a conversion."""
        is_converted = self.embeds_complex and not self.bounds_elements
        is_lossy = all(x is not None and not is_complex(x) and unit_roundoff(x) < 2.0**-self.input_bits for x in (a, b))
        return is_converted and is_lossy and m >= LEAST_CENTRED_LINES and n >= LEAST_CENTRED_LINES

    def guard_for(self, stored: DType | None) -> Guard:
        """The guard of an operand of this type; None stands for a quantized one."""
        return Guard.NONE if stored is not None and stored in self.reads_unscaled else self.guard


_16F, _32F, _64F, _TF32, _ = ComputeType
# Constant data is the worst case, as every step then rounds the same way. `python -m bench.accuracy --fit`
# finds 1.1e-8 on tensor cores and 1.6e-8 without.
F32_DRIFT = 2e-8
LEAST_CENTRED_LINES = 16

TRAITS = {
    Precision.F8_F32: Traits(
        aliases=("fp8",),
        provides=("f32_accumulate",),
        rate="f8_f32",
        input_dtype=F8,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.to_f8,
        input_bits=4,
        drift=F32_DRIFT,
        omitted_error=2.0**-8,  # short runs of K are summed with fewer bits, and sums may pass through BF16
        guard=Guard.LARGEST,
        min_capability=(8, 9),
        needs_tensor_cores=True,
    ),
    Precision.F16_F16: Traits(
        aliases=("f16", "fp16"),
        provides=(),
        rate="f16_f16",
        input_dtype=F16,
        accumulate_dtype=F16,
        compute_type=_16F,
        round_on_host=rounding.to_f16,
        input_bits=11,
        drift=2.0**-11 / 16,  # one rounding for 16 terms, each of which a huge term can swallow
        guard=Guard.NORM,
        longest_piece=4096,
        min_capability=(5, 3),
    ),
    Precision.BF16_F32: Traits(
        aliases=("bf16", "bfloat16"),
        provides=("f32_accumulate",),
        rate="bf16_f32",
        input_dtype=BF16,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.to_bf16,
        input_bits=8,
        drift=F32_DRIFT,
        min_capability=(8, 0),
        fused_rows=128,
    ),
    Precision.F16_F32: Traits(
        aliases=(),
        provides=("f32_accumulate",),
        rate="f16_f32",
        input_dtype=F16,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.to_f16,
        input_bits=11,
        drift=F32_DRIFT,
        guard=Guard.LARGEST,
        reads_unscaled=(F16,),
        fused_rows=128,
    ),
    Precision.TF32_F32: Traits(
        aliases=("tf32",),
        provides=("f32_accumulate",),
        rate="tf32_f32",
        input_dtype=F32,
        accumulate_dtype=F32,
        compute_type=_TF32,
        round_on_host=rounding.to_tf32,
        input_bits=11,
        drift=F32_DRIFT,
        min_capability=(8, 0),
    ),
    Precision.SPLIT_F32: Traits(
        aliases=("split",),
        provides=("f32_accumulate",),
        rate="f16_f32",
        input_dtype=F16,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.to_two_f16,
        input_bits=22,
        drift=F32_DRIFT,
        omitted_error=2.0**-22,
        guard=Guard.LARGEST,
        parts=3,
        longest_piece=4096,
        needs_tensor_cores=True,
    ),
    Precision.SPLIT_TF32: Traits(
        aliases=(),
        provides=("f32_accumulate",),
        rate="f16_f32",
        input_dtype=F32,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.unchanged,  # its method splits them
        input_bits=22,
        drift=F32_DRIFT,
        bounds_elements=True,
        min_capability=(8, 0),
        needs_tensor_cores=True,
        needs_triton=True,
    ),
    Precision.F32_F32: Traits(
        aliases=("f32", "fp32", "float32"),
        provides=("f32_accumulate", "f32"),
        rate="f32_f32",
        input_dtype=F32,
        accumulate_dtype=F32,
        compute_type=_32F,
        round_on_host=rounding.unchanged,
        input_bits=24,
        drift=F32_DRIFT,
        bounds_elements=True,
        tensor_cores=False,
        fused_rows=8,
        fused_accumulators=16,
    ),
    Precision.SPLIT_F64: Traits(
        aliases=(),
        provides=("f32_accumulate", "f32"),
        rate="int8",
        input_dtype=F64,
        accumulate_dtype=F64,
        compute_type=_64F,
        round_on_host=rounding.unchanged,
        input_bits=53,
        drift=0,
        min_capability=(6, 1),
    ),
    Precision.F64_F64: Traits(
        aliases=("f64", "fp64", "float64"),
        provides=("f32_accumulate", "f32", "f64"),
        rate="f64_f64",
        input_dtype=F64,
        accumulate_dtype=F64,
        compute_type=_64F,
        round_on_host=rounding.unchanged,
        input_bits=53,
        drift=2.0**-53,
        bounds_elements=True,
        tensor_cores=False,
    ),
}

BY_ACCURACY = sorted(Precision, key=lambda precision: TRAITS[precision].accuracy)
BY_NAME = {name: precision for precision in Precision for name in (precision, *TRAITS[precision].aliases)}
ACCEPTED = [
    f"{precision} ({', '.join(traits.aliases)})" if traits.aliases else str(precision)
    for precision, traits in TRAITS.items()
]
# A round of a check uses this many random vectors. A prepared weight keeps its original's products with the vectors of
# the first rounds, which is its sketch.
PROBES, SKETCHED_ROUNDS = 8, 2
# Up to this many rows a product is bound by memory, and each count gets a plan and an algorithm of its own.
FEW_ROWS = 64
# Past this many, no kernel of ours takes a quantized weight's product from cuBLAS.
MOST_FUSED_ROWS = max(traits.fused_rows for traits in TRAITS.values())
LINE_SCALES_CAPABILITY = (9, 0)  # the only one on which cuBLASLt applies a scale for each line of FP8
FUSED_TENSOR_CAPABILITY = (7, 5)  # the oldest whose tensor cores those kernels can use


def native_precision(dtype: DType) -> Precision:
    """How CuPy and PyTorch multiply two matrices of this type when nothing is switched on."""
    if is_double(dtype):
        return Precision.F64_F64
    return {F16: Precision.F16_F32, BF16: Precision.BF16_F32}.get(dtype, Precision.F32_F32)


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
