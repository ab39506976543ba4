"""Float32 from two FP16 parts of each value: on cuBLAS, or in a kernel of ours with short sums and a certificate."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ...device.plans import Plan
from ...device.views import ceil_div, round_up
from ...dtypes import unit_roundoff
from ...hardware.rates import Rates
from ...precisions import Precision
from ...rounding import Array
from ..method import CALL_LAUNCHES, KERNEL_LATENCY_US, TYPICAL_SHARE, Curve, Method, overlapped
from ..plain.method import Gemms
from ..problem import Problem
from ..product import Product, Target
from .imitation import multiply_by_short_sums
from .planner import Redo, Variant, short_sums_plan
from .tilings import LONGEST_SLICE

_MOST_ERROR, _TYPICAL_ERROR = 1.9e-6, 2e-7
# Promoted sums of constant data all round the same way. Beyond this many, that passes the usual error.
_DRIFT, _PLAIN_RUNS = 2e-8, 64
_KERNELS, _EFFICIENCY, _PASS_EFFICIENCY = 5, 0.87, 0.8
_TILE_ROWS, _TILE_COLUMNS, _TILE_OVERHEAD = 64, 128, 64  # the last is in terms


@dataclass(frozen=True)
class Fp16Parts(Gemms):
    """The three products of the parts lie side by side along K, for cuBLAS."""

    precisions = (Precision.SPLIT_F32,)

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Any:
        """A decision for short sums is stored under the precision that it shows."""
        if certified:
            return ShortSums.restored(Precision.SPLIT_TF32, number, certified)
        return super().restored(precision, number, certified)


@dataclass(frozen=True)
class ShortSums(Method):
    """The means of `accurate` in float32. Users name it `split_tf32`, which tells it from the parts on cuBLAS."""

    sums_cross_in_fp16: bool = False  # a GeForce then takes four units of time for six
    redo: Redo = Redo.THIRDS
    doubts_all: bool = False  # for timing the way of doubted data
    certified: bool = field(default=True, kw_only=True)

    precisions, chosen_as = (Precision.SPLIT_TF32,), Precision.SPLIT_F32
    paused_calls = 16  # a certificate that fails can take half of the library's time

    @property
    def name(self) -> str:
        cross, redo = ", FP16 cross sums" * self.sums_cross_in_fp16, self.redo.name.lower()
        return f"{self.chosen_as}/short{cross}, {'all' if self.doubts_all else 'else'} {redo}"

    @property
    def waits(self) -> bool:
        return self.redo is Redo.LIBRARY

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> list[Self]:
        return [start or cls(precision)]

    @classmethod
    def accurate_candidates(cls, problem: Problem) -> list[Self]:
        return [cls(Precision.SPLIT_TF32)] * (problem.native_precision is Precision.F32_F32)

    def is_offered(self, problem: Problem, fastest: bool) -> bool:
        return not problem.is_quantized

    def for_card(self, rates: Rates) -> Self:
        thirds_gain = _EFFICIENCY * rates.bf16_f32 / 6 > rates.f32_f32
        return replace(self, sums_cross_in_fp16=rates.f32_accumulate_penalty).for_doubts(thirds_gain, may_wait=False)

    def on_doubted_data(self) -> Self:
        return replace(self, redo=Redo.THIRDS, doubts_all=True)

    def for_doubts(self, gains: bool | None, may_wait: bool) -> Self:
        gains = self.redo is Redo.THIRDS if gains is None else gains
        return replace(self, redo=Redo.THIRDS if gains else Redo.LIBRARY if may_wait else Redo.FP32)

    def remark(self, problem: Problem) -> str:
        return f"it has short sums and a certificate{', and sums its cross terms in FP16' * self.sums_cross_in_fp16}"

    @property
    def stored_number(self) -> int:
        return 1 + 2 * self.redo + self.sums_cross_in_fp16

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Self:
        """Stored files may have a piece of K here, which is 16 or more."""
        redo, in_fp16 = divmod(number - 1, 2) if number and number <= 2 * len(Redo) else (0, 0)
        return cls(precision, bool(in_fp16), Redo(redo))

    def working_error(self, problem: Problem) -> float:
        return _MOST_ERROR + _DRIFT * max(self._runs(problem) - _PLAIN_RUNS, 0)

    def typical_error(self, problem: Problem) -> float:
        promoting = unit_roundoff(self.traits.accumulate_dtype) * math.sqrt(self._runs(problem) / 2)
        return math.hypot(_TYPICAL_ERROR, TYPICAL_SHARE * math.hypot(promoting, unit_roundoff(problem.out_dtype)))

    def _runs(self, problem: Problem) -> int:
        """The short sums that are added one after another: those of a slice, and then the slices."""
        terms = problem.k * (1 + problem.is_complex)
        return ceil_div(min(terms, LONGEST_SLICE), 32 if self.sums_cross_in_fp16 else 64) + terms // LONGEST_SLICE

    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        a, b, reals, stacked = problem.a, problem.b, 1 + problem.is_complex, max(problem.stacked, 1)
        per_byte, n, k = 1e-3 / rates.bandwidth_gb_s / _PASS_EFFICIENCY, problem.n, problem.k
        per_term *= 6 if self.doubts_all else 2 if self.sums_cross_in_fp16 and rates.f32_accumulate_penalty else 3
        per_term /= _EFFICIENCY
        splits = 2 if self.doubts_all else 1
        of_a = a.matrices * k * (a.bytes_per_value + 4 * reals) * splits
        of_b = b.matrices * k * n * (b.bytes_per_value + 4 * reals**2) * splits
        of_result = problem.batch * n * (4 * reals if problem.out_dtype.itemsize == 4 * reals else 12 * reals)
        columns, terms = round_up(n * reals, _TILE_COLUMNS) / reals, (round_up(k * reals, 64) + _TILE_OVERHEAD) / reals
        host = rates.launch_us * (CALL_LAUNCHES + _KERNELS)

        def curve(m: int) -> float:
            arithmetic = problem.batch / stacked * round_up(stacked * m, _TILE_ROWS) * columns * terms * per_term
            read = of_a * m + of_b
            device = max(arithmetic, (read / 2 + of_result * m) * per_byte) + read * per_byte
            return overlapped(device + KERNEL_LATENCY_US * _KERNELS, host) + host * self.waits

        return curve

    def kernel_plan(self, product: Product, target: Target) -> Plan:
        return short_sums_plan(product, Variant(self.sums_cross_in_fp16, self.redo, self.doubts_all), target)

    def if_refused(self, problem: Problem) -> Precision:
        return Precision.F32_F32

    def imitate(self, a: Array, b: Array) -> Array:
        return multiply_by_short_sums(a, b, self.sums_cross_in_fp16)
