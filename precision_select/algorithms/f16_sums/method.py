"""`f16_f16`: FP16 sums, which a GeForce runs twice as fast as FP32 ones. Ours are short, and cuBLAS's are long."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from ...device.plans import Plan
from ...device.views import ceil_div
from ...dtypes import BF16, F16, F32, DType, unit_roundoff
from ...hardware.rates import Rates
from ...precisions import F32_DRIFT, Precision
from ...rounding import Array
from ..method import CALL_LAUNCHES, CENTRING_KERNELS, KERNEL_LATENCY_US, TYPICAL_SHARE, Curve, Method, overlapped
from ..plain.method import Gemms, input_errors
from ..plain.times import BALANCING_KERNELS
from ..problem import Fp16Sums, Problem
from ..product import Product, Target
from .imitation import accumulate_in_f16, multiply_by_short_sums
from .launches import RESULT_TYPES, SHORT_SUM, TILINGS
from .planners import LongSumsPlanner, ShortSumsPlanner

_TYPICAL_ERROR = 3.3e-4
# Of cuBLAS's rate with FP16 sums. Others have measured the first for such a kernel on an RTX 4090, and the second is an
# estimate from `python -m bench.geforce`.
_EFFICIENCY, _EFFICIENCY_FROM_BF16 = 0.85, 0.77
_MULTIPROCESSOR_TERMS_PER_US = 8e5  # it is about the same on every GeForce, and bounds a product with few tiles


@dataclass(frozen=True)
class LongF16Sums(Gemms):
    """cuBLAS's FP16 compute. As the precision's first algorithm, it says which of the two a product gets."""

    precisions, planner = (Precision.F16_F16,), LongSumsPlanner

    @classmethod
    def usual(cls, problem: Problem, precision: Precision) -> Any:
        return ShortF16Sums(precision) if problem.fp16_sums.may_be_short else super().usual(problem, precision)

    @classmethod
    def candidates(cls, problem: Problem, precision: Precision, start: Any, needs_fp32_inputs: bool) -> Iterable[Any]:
        if isinstance(start, ShortF16Sums):
            return [start]
        if start or not problem.fp16_sums.may_be_short:
            return super().candidates(problem, precision, start, needs_fp32_inputs)
        # Long sums need converted operands, so they can be the faster ones only where short sums do too.
        may_be_long = problem.fp16_sums is Fp16Sums.EITHER and not any(_read_in_place(problem))
        return [super().usual(problem, precision)] * may_be_long + [ShortF16Sums(precision)]

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Any:
        if number and number <= len(TILINGS):
            return ShortF16Sums(precision, number - 1)
        return super().restored(precision, number, certified)

    def _accumulate(self, a: Array, b: Array) -> Array:
        return accumulate_in_f16(a, b)


@dataclass(frozen=True)
class ShortF16Sums(Method):
    tiling: int = 0  # its place in `TILINGS`

    precisions = (Precision.F16_F16,)

    @property
    def name(self) -> str:
        return f"{self.precision}/short, {TILINGS[self.tiling].rows}x{TILINGS[self.tiling].columns}"

    def variants(self) -> list[Self]:
        return [replace(self, tiling=place) for place in range(len(TILINGS))]

    def remark(self, problem: Problem) -> str:
        return f"{SHORT_SUM} terms at a time are summed in FP16, and those sums in FP32"

    @property
    def stored_number(self) -> int:
        """A piece of long sums is never so short."""
        return 1 + self.tiling

    def reads_in_place(self, own: DType | None, other: DType | None) -> bool:
        return _is_16_bits(own) and (other is None or _is_16_bits(other))

    def working_error(self, problem: Problem) -> float:
        """Runs of terms may cancel where their errors do not, and `abs(a) @ abs(b)` is at most sqrt(K) * s."""
        terms = problem.k * (1 + problem.is_complex)
        sums = unit_roundoff(F16) * (2 * math.sqrt(terms) + any(_read_in_place(problem)))
        return sum(input_errors(problem, self.traits)) + sums + F32_DRIFT * terms / SHORT_SUM

    def typical_error(self, problem: Problem) -> float:
        roundings = math.hypot(*input_errors(problem, self.traits), unit_roundoff(problem.out_dtype))
        return math.hypot(_TYPICAL_ERROR, TYPICAL_SHARE * roundings)

    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        a, b, n, k, stacked = problem.a, problem.b, problem.n, problem.k, max(problem.stacked, 1)
        in_place, reals, tiling = _read_in_place(problem), 1 + problem.is_complex, TILINGS[self.tiling]
        per_term /= _EFFICIENCY_FROM_BF16 if any(in_place) and BF16 in problem.dtypes else _EFFICIENCY
        per_tile = tiling.rows * tiling.columns * k
        across, per_byte = problem.batch / stacked * ceil_div(n, tiling.columns), 1e-3 / rates.bandwidth_gb_s
        of_a, of_b, of_result = a.matrices * k, b.matrices * k * n, problem.batch * n
        # The passes before and after: their bytes for each row, and once.
        each = 0 if in_place[0] else of_a * (a.bytes_per_value + 2 * reals)
        once = 0 if in_place[1] else of_b * (b.bytes_per_value + 2 * reals**2)
        has_last_pass = problem.out_dtype not in RESULT_TYPES
        each += has_last_pass * of_result * 2 * F32.itemsize * reals
        kernels = 1 + in_place.count(False) + has_last_pass + CENTRING_KERNELS * problem.is_centred_in(self.precision)
        kernels += BALANCING_KERNELS * (not any(in_place) and not problem.is_quantized)
        host = rates.launch_us * (CALL_LAUNCHES + kernels)

        def curve(m: int) -> float:
            arithmetic = per_tile * max(
                across * ceil_div(stacked * m, tiling.rows) * per_term, 1 / _MULTIPROCESSOR_TERMS_PER_US
            )
            memory = ((2 * of_a + of_result * problem.out_dtype.itemsize) * m + 2 * of_b) * per_byte
            return overlapped(
                max(arithmetic, memory) + (each * m + once) * per_byte + KERNEL_LATENCY_US * kernels, host
            )

        return curve

    def kernel_plan(self, product: Product, target: Target) -> Plan:
        return ShortSumsPlanner(product, TILINGS[self.tiling], target).plan_for(product)

    def if_refused(self, problem: Problem) -> Precision:
        return Precision.BF16_F32 if problem.native_precision is Precision.BF16_F32 else Precision.F16_F32

    def imitate(self, a: Array, b: Array) -> Array:
        return multiply_by_short_sums(a, b, TILINGS[self.tiling])


def _is_16_bits(dtype: DType | None) -> bool:
    return dtype is not None and dtype in (F16, BF16)


def _read_in_place(problem: Problem) -> list[bool]:
    a, b, method = problem.a.dtype, problem.b.dtype, ShortF16Sums(Precision.F16_F16)
    return [method.reads_in_place(a, b), method.reads_in_place(b, a)]
