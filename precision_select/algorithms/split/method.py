"""Float32 from two parts of each value: in FP16 for `split_f32`, and in TF32 and BF16 for `split_tf32`."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...device.plans import Plan
from ...dtypes import F32, F64
from ...hardware.rates import Rates
from ...precisions import Precision
from ...rounding import Array, short_of_overflow, to_bf16, to_tf32
from ..method import CALL_LAUNCHES, CENTRING_KERNELS, GEMM_LAUNCHES, KERNEL_LATENCY_US, Curve, overlapped
from ..plain.method import Gemms
from ..problem import Problem
from ..product import Product, Target
from . import planner

# Our own kernel adds so few terms at a time; cuBLAS gets the most that keep the bound.
KERNEL_PIECE, CUBLAS_PIECE = 16, 1024
# Our kernel's time for a term, in those of a TF32 GEMM and of an FP32 one: its splitting is ordinary arithmetic.
_KERNEL_IN_TF32, _KERNEL_IN_FP32 = 2.2, 0.25
_TILE, _RAMP_US, _UNALIGNED_SLOWDOWN = 64, 7, 1.35
# cuBLAS reads and writes the result for each piece, hardly overlapped. A smaller result leaves a large card part idle.
_PIECE_TRAFFIC, _FILLING_RESULT = 1.8, 128**3
_LARGEST_TF32 = 2.0**128 * (1 - 2.0**-11)


@dataclass(frozen=True)
class Fp16Parts(Gemms):
    """The three products of the parts lie side by side along K."""

    precisions = (Precision.SPLIT_F32,)


@dataclass(frozen=True)
class Tf32Parts(Gemms):
    """A TF32 product, and a BF16 one for what that leaves out."""

    in_kernel: bool = True  # our own kernel splits and multiplies; otherwise cuBLAS multiplies split copies

    precisions, is_chosen_by_shape = (Precision.SPLIT_TF32,), True

    @classmethod
    def usual(cls, problem: Problem, precision: Precision) -> Self:
        return cls(precision, KERNEL_PIECE)

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> list[Self]:
        # cuBLAS's sums lean towards zero. Programs square again and again, which doubles that each time.
        if problem.is_quantized or (start.in_kernel if start else problem.is_squaring):
            return [cls(precision, KERNEL_PIECE)]
        return [cls(precision, CUBLAS_PIECE, in_kernel=False), cls(precision, KERNEL_PIECE)]

    @classmethod
    def accurate_candidates(cls, problem: Problem) -> list[Self]:
        is_single = problem.native_precision is Precision.F32_F32
        return cls.candidates(problem, Precision.SPLIT_TF32, None, False) if is_single else []

    def is_offered(self, problem: Problem, fastest: bool) -> bool:
        return False

    def remark(self, problem: Problem) -> str | None:
        return "one kernel splits and multiplies" if self.in_kernel else None

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Self:
        return cls(precision, number, in_kernel=(number or 0) <= KERNEL_PIECE)

    def _bound(self, problem: Problem) -> float:
        """There is none in norm, as it does not hold for the least values."""
        return math.inf

    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        return (self._in_kernel if self.in_kernel else self._on_cublas)(problem, per_term, rates)

    def _in_kernel(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        per_byte = 1e-3 / rates.bandwidth_gb_s
        a, b, n, k, stacked = problem.a, problem.b, problem.n, problem.k, max(problem.stacked, 1)
        per_term *= _KERNEL_IN_TF32 + _KERNEL_IN_FP32 * rates.tf32_f32 / rates.f32_f32
        per_term *= _UNALIGNED_SLOWDOWN if k % 4 or n % 4 else 1
        copies = 0 if problem.is_float32 else 2
        of_a, of_b = a.matrices * k * a.bytes_per_value, b.matrices * k * n * b.bytes_per_value * (1 + 2 * copies)
        of_result = problem.batch * n * problem.out_dtype.itemsize
        host = rates.launch_us * (CALL_LAUNCHES + 1 + copies)

        def curve(m: int) -> float:
            tiles = problem.batch / stacked * math.ceil(stacked * m / _TILE) * math.ceil(n / _TILE)
            arithmetic = tiles * _TILE**2 * math.ceil(k / KERNEL_PIECE) * KERNEL_PIECE * per_term
            device = max(arithmetic, (of_a * m + of_b) * per_byte) + of_result * m * per_byte + _RAMP_US
            return overlapped(device, host)

        return curve

    def _on_cublas(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        per_byte = 1e-3 / rates.bandwidth_gb_s
        a, b, n, k, parts = problem.a, problem.b, problem.n, problem.k, 1 + problem.is_complex
        per_term *= 1 + 2 * rates.tf32_f32 / rates.bf16_f32
        pieces = math.ceil(k * parts / CUBLAS_PIECE)
        kernels = 2 + CENTRING_KERNELS * problem.is_centred_in(self.precision)
        of_a = a.matrices * k * (a.bytes_per_value + 8 * parts)
        of_b = b.matrices * k * n * (b.bytes_per_value + 8 * parts**2)
        result_passes = 1 + _PIECE_TRAFFIC * pieces + (2 if n % 4 else 0)
        host = rates.launch_us * (CALL_LAUNCHES + kernels + GEMM_LAUNCHES * (pieces + 1))

        def curve(m: int) -> float:
            results = problem.batch * m * n
            gemms = max(max(results, _FILLING_RESULT / parts) * k * per_term, (of_a * m + of_b) * per_byte * 2 / 3)
            passes = (of_a * m + of_b + results * 4 * parts * result_passes) * per_byte
            return overlapped(gemms + passes + KERNEL_LATENCY_US * (kernels + pieces + 1), host)

        return curve

    def kernel_plan(self, product: Product, target: Target) -> Plan | None:
        return planner.kernel_plan(product, target) if self.in_kernel or not planner.suits_cublas(product) else None

    def cublas_plan(self, product: Product, target: Target) -> Plan:
        return planner.cublas_plan(product, self.piece or CUBLAS_PIECE, target.fuses)

    def imitate(self, a: Array, b: Array) -> Array:
        """As in kernels/split_values.cu. The short pieces of our own kernel lose so little that FP64 stands in."""
        (high_a, finite_a, rest_a), (high_b, finite_b, rest_b) = map(to_tf32_parts, (a, b))
        cross_terms = rest_a @ finite_b.mT + finite_a @ rest_b.mT
        if not self.in_kernel:
            return super().imitate(high_a, high_b) + cross_terms
        return (high_a.astype(F64) @ high_b.astype(F64).mT + cross_terms).astype(F32)

    @property
    def is_centred(self) -> bool:
        return not self.in_kernel


def to_tf32_parts(values: Array) -> tuple[Array, Array, Array]:
    """The TF32 part; that in BF16; and the remainder in BF16. The last two are zero where a value is not finite."""
    is_finite, high = np.isfinite(values), to_tf32(short_of_overflow(values, 11))
    high = np.where((high == 0) & (values != 0), values, high)
    remainder = np.where(is_finite, values - high, 0)
    # FP32's largest values must not be rounded up to infinity.
    cut = (remainder.view(np.uint32) & np.uint32(0xFFFF0000)).view(F32)
    return high, to_bf16(np.where(is_finite, high, 0)), np.where(abs(values) > _LARGEST_TF32, cut, to_bf16(remainder))
