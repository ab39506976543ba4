"""The error model: an upper estimate of ||result - exact|| / max(||exact||, s), as docs/accuracy.md defines."""

import math
from collections.abc import Iterator

from ..dtypes import F32, unit_roundoff
from ..precisions import F32_DRIFT, TRAITS, Precision
from .problem import Operand, Problem

# Short sums are ruled by their few largest roundings, not by the drift.
_SHORTEST_SUM = 16
_PIECE_LENGTHS = sorted({64 * factor << shift for factor in range(1, 8) for shift in range(14)}, reverse=True)


def expected_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    traits = TRAITS[precision]
    inputs = _input_error(problem.a, precision) + _input_error(problem.b, precision) + traits.omitted_error
    pieces = math.ceil(problem.k / piece) if piece and problem.k else 1
    run = min(problem.k, piece or problem.k) * (2 if problem.is_complex else 1) // _accumulators(problem, precision)
    between_pieces = F32_DRIFT if traits.has_narrow_sums else traits.drift
    summing = traits.drift * (run + _SHORTEST_SUM) + between_pieces * (pieces - 1)
    return inputs + summing + unit_roundoff(problem.out_dtype)


def piece_lengths(problem: Problem, precision: Precision, first: int | None = None) -> Iterator[int | None]:
    """The ways to cut K, fastest first, from `first` if it is given. None leaves K whole."""
    default = TRAITS[precision].longest_piece
    yield first or default
    if first and default and default < first:
        yield default
    if _accumulators(problem, precision) == 1:
        longest = min(problem.k, default or math.inf, first or math.inf)
        yield from (length for length in _PIECE_LENGTHS if length < longest)


def _accumulators(problem: Problem, precision: Precision) -> int:
    return TRAITS[precision].fused_accumulators if problem.is_fused_in(precision) else 1


def _input_error(operand: Operand, precision: Precision) -> float:
    rounding = 2.0 ** -TRAITS[precision].input_bits
    stored = F32 if operand.dtype is None else operand.dtype  # dequantized values are FP32
    return rounding if unit_roundoff(stored) < rounding else 0.0
