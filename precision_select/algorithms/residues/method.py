"""`split_f64`: exact INT8 GEMMs modulo several numbers. moduli.py has the arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ...device.blas.interface import BlasApi
from ...device.plans import Plan
from ...device.resources import DeviceResources
from ...dtypes import F64, is_double, unit_roundoff, working_dtype
from ...hardware.catalogue import typical_rates
from ...hardware.rates import Rates
from ...precisions import Precision, native_precision
from ...rounding import Array
from ..method import CALL_LAUNCHES, GEMM_LAUNCHES, KERNEL_LATENCY_US, TYPICAL_SHARE, Curve, Method, overlapped
from ..plain.method import Gemms
from ..problem import Problem
from ..product import Product, Target
from .imitation import multiply_by_residues
from .moduli import (
    COUNTS,
    MODULI,
    allowed_spread,
    count_for_fp64,
    norm_limit,
    piece_length,
    typical_error,
)
from .planner import residue_plan
from .trust import require_exact_int8

# What rebuilding a sum from its residues can lose, over the product of its lines' norms.
_REBUILDING = 2.0**-58
# With fewer moduli the integers have fewer bits than FP32 values, and would not meet a floor of `f32`.
_MODULI_FOR_FP32 = 8
_SMALLEST_INT8_TILE = 64
_KERNELS, _CERTIFYING_KERNELS, _EFFICIENCY = 11, 7, 0.85


@dataclass(frozen=True)
class Residues(Method):
    moduli: int = len(MODULI)  # how many of them

    precisions, has_fp64_error, can_prove_any_range = (Precision.SPLIT_F64,), True, True

    @classmethod
    def usual(cls, problem: Problem, precision: Precision) -> Self:
        return cls(precision, count_for_fp64(_runs(problem)[0]))

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> list[Self]:
        least = max(start.moduli if start else 0, _MODULI_FOR_FP32 if needs_fp32_inputs else 0)
        return [cls(precision, count, certified=bool(start and start.certified)) for count in COUNTS if count >= least]

    @classmethod
    def accurate_candidates(cls, problem: Problem) -> list[Self]:
        is_fp64 = problem.native_precision is Precision.F64_F64
        return [cls(Precision.SPLIT_F64, count_for_fp64(_runs(problem)[0]), certified=True)] * is_fp64

    def is_offered(self, problem: Problem, fastest: bool) -> bool:
        return fastest and not problem.is_quantized

    def remark(self, problem: Problem) -> str:
        return f"it uses {self.moduli} moduli{', with a certificate' * self.certified}"

    @property
    def stored_number(self) -> int:
        return self.moduli

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Self:
        return cls(precision, number or len(MODULI), certified=certified)

    def working_error(self, problem: Problem) -> float:
        return self._rounding_bound(problem) + unit_roundoff(F64) * (_runs(problem)[1] + 1)

    def typical_error(self, problem: Problem) -> float:
        terms, pieces = _runs(problem)
        adding = math.hypot(unit_roundoff(F64) * math.sqrt(pieces), unit_roundoff(problem.out_dtype))
        return math.hypot(typical_error(self.moduli, terms), TYPICAL_SHARE * adding)

    def _bound(self, problem: Problem) -> float:
        adding = unit_roundoff(F64) * (_runs(problem)[1] + 4) * math.sqrt(problem.k)
        return self._rounding_bound(problem) + adding + unit_roundoff(problem.out_dtype)

    def _rounding_bound(self, problem: Problem) -> float:
        """It takes every value as rounded the worst way. A line's sum is at most sqrt(K) times its norm."""
        terms, pieces = _runs(problem)
        rounding = math.sqrt(terms) / norm_limit(self.moduli, terms)
        of_norms = (4.02 * rounding * (1 + rounding) + _REBUILDING) * (math.sqrt(2) if problem.is_complex else 1)
        return of_norms * allowed_spread(terms) * math.sqrt(pieces)

    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        # The certificate costs what one more modulus would, and a wait.
        count, kernels = self.moduli + self.certified, _KERNELS + _CERTIFYING_KERNELS * self.certified
        batch, n, k, parts = problem.batch, problem.n, problem.k, 2 if problem.is_complex else 1
        per_byte, pieces = 1e-3 / rates.bandwidth_gb_s, _runs(problem)[1]
        # An operand is read for its norms and for its residues.
        of_a = batch * k * (2 * problem.a.bytes_per_value + count * parts)
        of_b = batch * k * n * (2 * problem.b.bytes_per_value + count * parts**2)
        sums = batch * n * parts * pieces * count * 4
        result = batch * n * parts * pieces * (8 if is_double(problem.out_dtype) else 20)
        host = rates.launch_us * (CALL_LAUNCHES + pieces * (kernels + GEMM_LAUNCHES))

        def curve(m: int) -> float:
            arithmetic = count * batch * k * max(m, _SMALLEST_INT8_TILE) * max(n, _SMALLEST_INT8_TILE) * per_term
            gemms = max(arithmetic, (sums * m + count * batch * k * parts * (m + n * parts)) * per_byte)
            passes = ((of_a + sums + result) * m + of_b) * per_byte / _EFFICIENCY
            return overlapped(gemms + passes + KERNEL_LATENCY_US * kernels * pieces, host) + host * self.certified

        return curve

    def cublas_plan(self, product: Product, target: Target) -> Plan:
        if self.certified and (product.a.is_packed or product.b.is_packed):  # its doubted tiles could not be redone
            return Gemms(native_precision(working_dtype(product.a.dtype, product.b.dtype))).cublas_plan(product, target)
        return residue_plan(product, self.moduli, self.certified, typical_rates(target.gpu).has_slow_fp64)

    def examine(self, device: DeviceResources, api: BlasApi, may_wait: Callable[[], bool]) -> None:
        if may_wait():
            require_exact_int8(device, api)

    def if_refused(self, problem: Problem) -> Precision:
        return problem.native_precision if self.certified else Precision.F64_F64

    def imitate(self, a: Array, b: Array) -> Array:
        return multiply_by_residues(a, b, self.moduli, self.certified)


def _runs(problem: Problem) -> tuple[int, int]:
    """The real terms in one piece of K, and the number of such pieces."""
    terms, longest = problem.k * (2 if problem.is_complex else 1), piece_length(problem.n)
    return min(terms, longest), max(math.ceil(terms / longest), 1)
