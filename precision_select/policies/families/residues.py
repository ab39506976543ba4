"""The model of `split_f64`, whose piece is its number of moduli."""

import math

from ...dtypes import F64, is_double, unit_roundoff
from ...hardware.rates import Rates
from ...moduli import COUNTS, MODULI, allowed_spread, count_for_fp64, norm_limit, piece_length, typical_error
from ...precisions import Method
from .base import CALL_LAUNCHES, GEMM_LAUNCHES, KERNEL_LATENCY_US, TYPICAL_SHARE, Curve, PrecisionModel

# What rebuilding a sum from its residues can lose, over the product of its lines' norms.
_REBUILDING = 2.0**-58
# With fewer moduli the integers have fewer bits than FP32 values, and would not meet a floor of `f32`.
_MODULI_FOR_FP32 = 8
_SMALLEST_INT8_TILE = 64
_KERNELS, _CERTIFYING_KERNELS, _EFFICIENCY = 11, 7, 0.85


class ResidueModel(PrecisionModel):
    has_fp64_error = can_prove_any_range = piece_counts_moduli = True

    def working_error(self, piece: int | None) -> float:
        return self._rounding_bound(piece) + unit_roundoff(F64) * (self._runs[1] + 1)

    def typical_error(self, piece: int | None) -> float:
        terms, pieces = self._runs
        adding = math.hypot(unit_roundoff(F64) * math.sqrt(pieces), unit_roundoff(self.problem.out_dtype))
        return math.hypot(typical_error(piece or self.default_piece, terms), TYPICAL_SHARE * adding)

    def _bound(self, piece: int | None) -> float:
        adding = unit_roundoff(F64) * (self._runs[1] + 4) * math.sqrt(self.problem.k)
        return self._rounding_bound(piece) + adding + unit_roundoff(self.problem.out_dtype)

    @property
    def default_piece(self) -> int:
        return count_for_fp64(self._runs[0])

    def pieces(self, first: int | None, needs_fp32_inputs: bool) -> list[int | None]:
        return [count for count in COUNTS if count >= max(first or 0, _MODULI_FOR_FP32 if needs_fp32_inputs else 0)]

    def is_offered(self, fastest: bool) -> bool:
        return fastest and not self.problem.is_quantized

    def remark(self, method: Method) -> str:
        return f"it uses {method.piece} moduli{', with a certificate' * method.certified}"

    def _curve(self, method: Method, per_term: float, rates: Rates) -> Curve:
        # The certificate costs what one more modulus would, and a wait.
        problem, count = self.problem, (method.piece or len(MODULI)) + method.certified
        kernels = _KERNELS + _CERTIFYING_KERNELS * method.certified
        batch, n, k, parts = problem.batch, problem.n, problem.k, 2 if problem.is_complex else 1
        per_byte, pieces = 1e-3 / rates.bandwidth_gb_s, max(math.ceil(k * parts / piece_length(n)), 1)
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
            return ((gemms + passes + KERNEL_LATENCY_US * kernels * pieces) ** 6 + host**6) ** (
                1 / 6
            ) + host * method.certified

        return curve

    @property
    def _runs(self) -> tuple[int, int]:
        """The real terms in one piece of K, and the number of such pieces."""
        terms, longest = self.problem.k * (2 if self.problem.is_complex else 1), piece_length(self.problem.n)
        return min(terms, longest), max(math.ceil(terms / longest), 1)

    def _rounding_bound(self, count: int | None) -> float:
        """It takes every value as rounded the worst way. A line's sum is at most sqrt(K) times its norm."""
        terms, pieces = self._runs
        rounding = math.sqrt(terms) / norm_limit(count or self.default_piece, terms)
        of_norms = (4.02 * rounding * (1 + rounding) + _REBUILDING) * (math.sqrt(2) if self.problem.is_complex else 1)
        return of_norms * allowed_spread(terms) * math.sqrt(pieces)
