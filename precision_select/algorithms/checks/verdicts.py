"""From what random probes found to a verdict on a tolerance.

Each probe gives a sample whose mean is the squared error. Where the error is spread over many directions the samples
agree, and a thin margin will do. Where it lies in one, as in a single row or column, they scatter. So the margin
comes from their own spread.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...precisions import PROBES

MOST_ROUNDS = 4
# In standard deviations of a sample, after each round. An error in one direction that is just at the tolerance then
# passes a round about once in 200 times.
_MARGINS = (6, 2.2, 1.4, 1)
# After the last round, an estimate below this share of the tolerance passes whatever its spread.
_LAST_SHARE = 0.7
# Probes in FP32 have errors of their own, which can reach a tenth of this.
_FINEST_QUICK_TOLERANCE = 5e-6
# Below this, squares of FP64 values may have underflowed.
_LEAST_WIDE_SQUARES = 1e-280


class ProbeTotals(NamedTuple):
    """What one round of a check found, summed over the result's finite rows."""

    residuals: Sequence[float]  # for each probe v, of |result @ v - exact @ v|^2
    result_squares: float
    term_squares: float  # s^2
    dropped: float  # rows that the inputs make non-finite
    overflowed: float  # other rows that are not finite

    @classmethod
    def of(cls, values: Sequence[float]) -> "ProbeTotals":
        return cls(values[:PROBES], *values[PROBES:])


def missed_by(
    probe: Callable[[bool, int], ProbeTotals], tolerance: float, rounds: int, has_quick: bool, narrows_range: bool
) -> float | None:
    """None if the result is within the tolerance, and otherwise its measured error.

    `probe` takes whether to be careful, and the round. With `narrows_range`, FP64 values went through a narrower
    type, so an overflow, or magnitudes that cannot be measured, count as an infinite error.
    """
    if has_quick and tolerance >= _FINEST_QUICK_TOLERANCE:
        totals = probe(False, 0)
        if not (totals.dropped or totals.overflowed) and _estimate(totals, totals.residuals)[1] <= tolerance:
            return None
    samples: list[float] = []
    for round in range(rounds):
        totals = probe(True, round)
        samples += totals.residuals
        if totals.overflowed and narrows_range:
            return math.inf
        if not any(samples):
            return None
        if not _LEAST_WIDE_SQUARES < totals.result_squares + totals.term_squares + sum(samples) < math.inf:
            return math.inf if narrows_range else None
        error, upper = _estimate(totals, samples)
        if upper <= tolerance:
            return None
        if error > 2 * tolerance:
            break
    return None if error <= _LAST_SHARE * tolerance else error


def measured_error(probe: Callable[[bool, int], ProbeTotals], has_quick: bool, narrows_range: bool) -> float:
    """One round's estimate, with no margin. An error that has no finite size counts as 1."""
    if has_quick:
        totals = probe(False, 0)
        error = _estimate(totals, totals.residuals)[0]
        if not (totals.dropped or totals.overflowed) and _FINEST_QUICK_TOLERANCE <= error < math.inf:
            return error
    totals = probe(True, 0)
    error = _estimate(totals, totals.residuals)[0] if any(totals.residuals) else 0.0
    if math.isinf(error) or (totals.overflowed and narrows_range):
        return 1.0 if narrows_range or math.isfinite(sum(totals.residuals) + totals.term_squares) else 0.0
    return error


def _estimate(totals: ProbeTotals, samples: Sequence[float]) -> tuple[float, float]:
    """The estimated error, and the same with its safety margin added."""
    count = len(samples)
    mean = sum(samples) / count
    spread = math.dist(samples, (mean,) * count) / (count - 1) ** 0.5
    # The exact result's norm is at least the computed one's less the error.
    size = max(totals.result_squares**0.5 - mean**0.5, totals.term_squares**0.5)
    if not (size > 0 and mean + totals.result_squares + totals.term_squares < math.inf):
        return math.inf, math.inf
    return mean**0.5 / size, (1.1 * mean + _MARGINS[count // PROBES - 1] * spread) ** 0.5 / size
