"""Floating-point GEMMs on rounded inputs. The precisions' traits hold all that differs among them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ...device.plans import Plan
from ...dtypes import F32, unit_roundoff
from ...hardware.rates import Rates
from ...precisions import F32_DRIFT, TRAITS, Guard, Precision, Traits
from ...rounding import Array
from ..method import TYPICAL_SHARE, Curve, Method
from ..problem import Problem
from ..product import Product, Target
from ..quantized import fused
from . import times, tiny
from .planner import MAX_EXTENT, GemmPlanner

# Short sums are ruled by their few largest roundings, not by the drift.
_SHORTEST_SUM = 16
_PIECE_LENGTHS = sorted({64 * factor << shift for factor in range(1, 8) for shift in range(14)}, reverse=True)
# Tensor cores add this many products at once. In FP32 they truncate, which on normal data costs this much a term.
_TENSOR_STEP, _TRUNCATION = 16, 1.2e-9


@dataclass(frozen=True)
class Gemms(Method):
    """With no piece, in the operands' own precision, this is what the libraries run themselves."""

    piece: int | None = None  # the most terms of K in one accumulator, or None for all of them

    precisions: ClassVar[tuple[Precision, ...]] = (
        Precision.BF16_F32,
        Precision.F16_F32,
        Precision.TF32_F32,
        Precision.F32_F32,
        Precision.F64_F64,
    )
    planner: ClassVar[type[GemmPlanner]] = GemmPlanner

    @classmethod
    def usual(cls, problem: Problem, precision: Precision) -> Self:
        return cls(precision, TRAITS[precision].longest_piece)

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> Iterable[Self]:
        first, default = start.piece if start else None, TRAITS[precision].longest_piece
        yield cls(precision, first or default)
        if first and default and default < first:
            yield cls(precision, default)
        if _accumulators(problem, precision) == 1:
            longest = min(problem.k, default or math.inf, first or math.inf)
            yield from (cls(precision, length) for length in _PIECE_LENGTHS if length < longest)

    def remark(self, problem: Problem) -> str | None:
        if problem.is_fused_in(self.precision) and self.piece is None:
            return "a fused kernel reads the quantized blocks and accumulates in FP32"
        return None if self.piece == self.traits.longest_piece else f"K is summed in pieces of {self.piece}"

    @property
    def stored_number(self) -> int | None:
        return self.piece

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Self:
        return cls(precision, number or TRAITS[precision].longest_piece)

    def working_error(self, problem: Problem) -> float:
        traits, (run, pieces) = self.traits, self._runs(problem)
        inputs = sum(input_errors(problem, self.traits)) + traits.omitted_error
        between_pieces = F32_DRIFT if traits.has_narrow_sums else traits.drift
        return inputs + (traits.drift * (run + _SHORTEST_SUM) + between_pieces * (pieces - 1))

    def typical_error(self, problem: Problem) -> float:
        traits, (run, pieces) = self.traits, self._runs(problem)
        step = _TENSOR_STEP if traits.tensor_cores else 1
        sums = unit_roundoff(traits.accumulate_dtype) * math.sqrt(1 + run / step / 2)
        between = unit_roundoff(F32 if traits.has_narrow_sums else traits.accumulate_dtype) * math.sqrt(pieces / 2)
        inputs = *input_errors(problem, self.traits), traits.omitted_error
        roundings = TYPICAL_SHARE * math.hypot(*inputs, sums, between, unit_roundoff(problem.out_dtype))
        return math.hypot(roundings, _TRUNCATION * run if traits.tensor_cores else 0)

    def _bound(self, problem: Problem) -> float:
        """Each element is off by at most a factor times |a| @ |b|, whose norm is at most sqrt(K) * s."""
        traits, (run, pieces) = self.traits, self._runs(problem)
        if traits.guard is not Guard.NONE:  # a value that is small beside the others in its line can be lost
            return math.inf
        # Tensor cores may truncate, both inputs and sums. The extra terms cover alpha, c, the bias and partial sums.
        slack = 4 if traits.tensor_cores else 1
        summing = unit_roundoff(traits.accumulate_dtype) * (run + pieces + traits.fused_accumulators + 4)
        factor = slack * (sum(input_errors(problem, self.traits)) + summing)
        if factor > 0.01:  # the terms of second order would matter
            return math.inf
        terms = problem.k * (2 if problem.is_complex else 1)
        return 1.05 * factor * math.sqrt(terms) + unit_roundoff(problem.out_dtype)

    def _runs(self, problem: Problem) -> tuple[int, int]:
        """The terms in one accumulator, and the number of pieces."""
        k, piece = problem.k, self.piece
        run = min(k, piece or k) * (2 if problem.is_complex else 1) // _accumulators(problem, self.precision)
        return run, math.ceil(k / piece) if piece and k else 1

    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        is_tiny = problem.is_float32 and tiny.is_tiny_batch(problem.batch, problem.m, problem.n, problem.k)
        if (is_tiny and self.precision is Precision.F32_F32) or problem.is_fused_in(self.precision):
            return times.on_our_kernels(problem, self.precision, per_term, rates)
        return times.on_cublas(problem, self.precision, self.piece, per_term, rates)

    def kernel_plan(self, product: Product, target: Target) -> Plan | None:
        plan = fused.fused_plan(product, self.precision, self.piece, target.gpu.compute_capability)
        return plan or (tiny.tiny_plan(product) if self.precision is Precision.F32_F32 else None)

    def cublas_plan(self, product: Product, target: Target) -> Plan:
        planner = self.planner(product, self.precision, self.piece, target)
        if planner.is_embedded and product.a.columns > MAX_EXTENT // 2:  # no pitch could part its lines
            return Gemms(Precision.F32_F32, self.piece).cublas_plan(product, target)
        return planner.plan_for(product)

    def imitate(self, a: Array, b: Array) -> Array:
        k = a.shape[-1]
        piece = self.piece or max(k, 1)
        sums = self._accumulate(a[..., :piece], b.mT[..., :piece, :])
        for start in range(piece, k, piece):
            sums += self._accumulate(a[..., start : start + piece], b.mT[..., start : start + piece, :])
        return sums

    def _accumulate(self, a: Array, b: Array) -> Array:
        return a @ b

    def for_reals(self) -> Self:
        return replace(self, piece=self.piece and 2 * self.piece)


def input_errors(problem: Problem, traits: Traits) -> list[float]:
    """What rounding each operand may cost."""
    rounding = 2.0**-traits.input_bits
    stored = (F32 if x.dtype is None else x.dtype for x in (problem.a, problem.b))  # dequantized values are FP32
    return [rounding if unit_roundoff(dtype) < rounding else 0.0 for dtype in stored]


def _accumulators(problem: Problem, precision: Precision) -> int:
    return TRAITS[precision].fused_accumulators if problem.is_fused_in(precision) else 1
