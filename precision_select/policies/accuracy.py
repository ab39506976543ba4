"""The error models, all of ||result - exact|| / max(||exact||, s) as docs/accuracy.md defines it."""

import math
from collections.abc import Iterator

from .. import moduli
from ..dtypes import F16, F32, F64, is_double, unit_roundoff
from ..precisions import F32_DRIFT, TRAITS, Guard, Precision
from .problem import Operand, Problem

# Short sums are ruled by their few largest roundings, not by the drift.
_SHORTEST_SUM = 16
_PIECE_LENGTHS = sorted({64 * factor << shift for factor in range(1, 8) for shift in range(14)}, reverse=True)
# The root mean square of a rounding's relative error, over its largest.
_TYPICAL_SHARE = 0.425
# Tensor cores add this many products at once. In FP32 they truncate, which on normal data costs this much a term.
_TENSOR_STEP, _TRUNCATION = 16, 1.2e-9
# What rebuilding a sum from its residues can lose, over the product of its lines' norms.
_REBUILDING = 2.0**-58


def expected_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    """An upper estimate, tested on data of many kinds."""
    return working_error(problem, precision, piece) + unit_roundoff(problem.out_dtype)


def working_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    """The part of `expected_error` that comes before the result's rounding."""
    if TRAITS[precision].is_modular:
        return _modular_bound(problem, piece) + unit_roundoff(F64) * (_modular_runs(problem)[1] + 1)
    traits, (run, pieces) = TRAITS[precision], _runs(problem, precision, piece)
    inputs = _input_error(problem.a, precision) + _input_error(problem.b, precision) + traits.omitted_error
    between_pieces = F32_DRIFT if traits.has_narrow_sums else traits.drift
    return inputs + (traits.drift * (run + _SHORTEST_SUM) + between_pieces * (pieces - 1))


def typical_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    """What normally distributed data gets, where roundings are independent."""
    if TRAITS[precision].is_modular:
        terms, pieces = _modular_runs(problem)
        roundings = _TYPICAL_SHARE * math.hypot(
            unit_roundoff(F64) * math.sqrt(pieces), unit_roundoff(problem.out_dtype)
        )
        return math.hypot(moduli.typical_error(piece or moduli.count_for_fp64(terms), terms), roundings)
    traits, (run, pieces) = TRAITS[precision], _runs(problem, precision, piece)
    step = _TENSOR_STEP if traits.tensor_cores else 1
    sums = unit_roundoff(traits.accumulate_dtype) * math.sqrt(1 + run / step / 2)
    between_pieces = unit_roundoff(F32 if traits.has_narrow_sums else traits.accumulate_dtype) * math.sqrt(pieces / 2)
    inputs = _input_error(problem.a, precision), _input_error(problem.b, precision), traits.omitted_error
    roundings = _TYPICAL_SHARE * math.hypot(*inputs, sums, between_pieces, unit_roundoff(problem.out_dtype))
    return math.hypot(roundings, _TRUNCATION * run if traits.tensor_cores else 0)


def proved_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    """A bound for any data whose results do not underflow; infinite where range could be lost on the way.

    Each element is off by at most a factor times |a| @ |b|, whose norm is at most sqrt(K) * s.
    """
    traits, (run, pieces) = TRAITS[precision], _runs(problem, precision, piece)
    if traits.guard is not Guard.NONE or problem.out_dtype == F16 or narrows_range(problem, precision):
        return math.inf
    if traits.is_modular:
        adding = unit_roundoff(F64) * (_modular_runs(problem)[1] + 4) * math.sqrt(problem.k)
        return _modular_bound(problem, piece) + adding + unit_roundoff(problem.out_dtype)
    # Tensor cores may truncate, both inputs and sums. The extra terms cover alpha, c, the bias and partial sums.
    slack = 4 if traits.tensor_cores else 1
    summing = unit_roundoff(traits.accumulate_dtype) * (run + pieces + traits.fused_accumulators + 4)
    factor = slack * (_input_error(problem.a, precision) + _input_error(problem.b, precision) + summing)
    if factor > 0.01:  # the terms of second order would matter
        return math.inf
    return 1.05 * factor * math.sqrt(problem.k * (2 if problem.is_complex else 1)) + unit_roundoff(problem.out_dtype)


def narrows_range(problem: Problem, precision: Precision) -> bool:
    """Whether an operand or the result can hold what the accumulator's FP32 cannot."""
    return any(map(is_double, (*problem.dtypes, problem.out_dtype))) and not is_double(precision.accumulate_dtype)


def default_piece(problem: Problem, precision: Precision) -> int | None:
    if TRAITS[precision].is_modular:
        return moduli.count_for_fp64(_modular_runs(problem)[0])
    return TRAITS[precision].longest_piece


def _modular_runs(problem: Problem) -> tuple[int, int]:
    """The real terms in one piece, and the number of pieces."""
    terms, longest = problem.k * (2 if problem.is_complex else 1), moduli.piece_length(problem.n)
    return min(terms, longest), max(math.ceil(terms / longest), 1)


def _modular_bound(problem: Problem, count: int | None) -> float:
    """With every value rounded the worst way. A sum of a line's values is at most sqrt(K) times its norm."""
    terms, pieces = _modular_runs(problem)
    rounding = math.sqrt(terms) / moduli.norm_limit(count or moduli.count_for_fp64(terms), terms)
    of_norms = (4.02 * rounding * (1 + rounding) + _REBUILDING) * (math.sqrt(2) if problem.is_complex else 1)
    return of_norms * moduli.allowed_spread(terms) * math.sqrt(pieces)


def piece_lengths(problem: Problem, precision: Precision, first: int | None = None) -> Iterator[int | None]:
    """The ways to cut K, fastest first, from `first` if it is given. None leaves K whole."""
    default = TRAITS[precision].longest_piece
    yield first or default
    if first and default and default < first:
        yield default
    if _accumulators(problem, precision) == 1:
        longest = min(problem.k, default or math.inf, first or math.inf)
        yield from (length for length in _PIECE_LENGTHS if length < longest)


def _runs(problem: Problem, precision: Precision, piece: int | None) -> tuple[int, int]:
    """The terms in one accumulator, and the number of pieces."""
    run = min(problem.k, piece or problem.k) * (2 if problem.is_complex else 1) // _accumulators(problem, precision)
    return run, math.ceil(problem.k / piece) if piece and problem.k else 1


def _accumulators(problem: Problem, precision: Precision) -> int:
    return TRAITS[precision].fused_accumulators if problem.is_fused_in(precision) else 1


def _input_error(operand: Operand, precision: Precision) -> float:
    rounding = 2.0 ** -TRAITS[precision].input_bits
    stored = F32 if operand.dtype is None else operand.dtype  # dequantized values are FP32
    return rounding if unit_roundoff(stored) < rounding else 0.0
