"""The error model: an upper estimate of ||result - exact|| / max(||exact||, s), as docs/accuracy.md defines."""

import math

from ..dtypes import F16, F32, F64, unit_roundoff, working_dtype
from ..precisions import TRAITS, Precision
from .problem import Operand, Problem

# Error added by each term of one FP32 accumulator's sum. Constant data is the worst case, as every step then
# rounds the same way. `python -m bench.accuracy --fit` finds 1.1e-8 on tensor cores and 1.6e-8 without.
_F32_DRIFT = 2e-8
_DRIFT = {
    F16: 2.0**-11 / 16,  # one rounding for 16 terms, each of which a huge term can swallow
    F32: _F32_DRIFT,
    F64: 2.0**-53,
}
# Short sums are ruled by their few largest roundings, not by the drift.
_SHORTEST_SUM = 16
_FUSED_ACCUMULATORS = 32  # one for each lane of a warp
_PIECE_LENGTHS = sorted({64 * factor << shift for factor in range(1, 8) for shift in range(14)}, reverse=True)


def expected_error(problem: Problem, precision: Precision, piece: int | None) -> float:
    inputs = sum(_input_error(operand, precision) for operand in (problem.a, problem.b))
    if precision is Precision.SPLIT_F32:
        inputs += 2.0**-22  # the product of the low parts is left out
    pieces = math.ceil(problem.k / piece) if piece and problem.k else 1
    run = min(problem.k, piece or problem.k) * (2 if problem.is_complex else 1)
    if precision is Precision.F32_F32 and problem.is_fused_in(Precision.F32_F32):
        run //= _FUSED_ACCUMULATORS
    within_pieces = _DRIFT[precision.accumulate_dtype] * (run + _SHORTEST_SUM)
    summing = within_pieces + _DRIFT[working_dtype(precision.accumulate_dtype)] * (pieces - 1)
    return inputs + summing + unit_roundoff(problem.out_dtype)


def piece_lengths(problem: Problem, precision: Precision) -> list[int | None]:
    """The ways to cut K, fastest first. None leaves it whole."""
    default = TRAITS[precision].longest_piece
    if precision is Precision.F32_F32 and problem.is_fused_in(Precision.F32_F32):
        return [default]
    return [default, *(length for length in _PIECE_LENGTHS if length < min(problem.k, default or math.inf))]


def _input_error(operand: Operand, precision: Precision) -> float:
    rounding = 2.0 ** -TRAITS[precision].input_bits
    stored = F32 if operand.dtype is None else operand.dtype  # dequantized values are FP32
    return rounding if unit_roundoff(stored) < rounding else 0.0
