"""A blocked Cholesky factorization."""

from dataclasses import dataclass
from typing import Any

from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times
from .blocking import block_side, halving, length, lower_copy, strip_width, strips
from .checks import norm, probes, require_small
from .routines import Order

_CHECK_PASSES, _CHECK_LAUNCHES = 8, 100
# A product fits its range to its largest rows, so a matrix whose diagonal is spread further is scaled first.
_MOST_SPREAD = 1e4


@dataclass
class Cholesky(Factorization):
    """It reads the lower triangle, and gives the lower factor in this order."""

    a: Any
    order: Order

    def times(self, arithmetic: Arithmetic) -> Times:
        n, side = len(self.a), block_side(arithmetic)
        ours = costs.reading_us(arithmetic, _CHECK_PASSES * n * n) + costs.launches_us(arithmetic, _CHECK_LAUNCHES)
        for done, rest in halving(0, n, side):
            if rest is None:
                ours += costs.cholesky_us(arithmetic, length(done))
                ours += costs.solving_us(arithmetic, length(done), n - done.stop)
            else:
                ours += sum(arithmetic.time_us(n - x.start, length(x), length(done)) for x in strips(rest, n, side))
        return Times(costs.cholesky_us(arithmetic, n), ours)

    def run(self, arithmetic: Arithmetic) -> Any:
        diagonal = self.a.diagonal()[:, None]
        _require_positive(least := float(diagonal.min()))
        factor, roots = lower_copy(arithmetic.routines, self.a, self.order), diagonal**0.5
        # The check is of the matrix with ones on its diagonal, so that it sees rows in any units.
        x = probes(arithmetic, factor, len(factor)) / roots
        expected = arithmetic.probed(factor, x) + arithmetic.probed(factor.T, x) - diagonal * x
        if is_graded := float(diagonal.max()) > _MOST_SPREAD * least:
            factor /= roots
            factor /= roots.T
        _factor_in_place(arithmetic, factor)
        if is_graded:
            factor *= roots
        found = arithmetic.probed(factor, arithmetic.probed(factor.T, x))
        _require_positive(float(factor.diagonal().min()))
        residual, size = (norm(arithmetic, y / roots) for y in (found - expected, expected))
        require_small(arithmetic, residual, size, len(factor))
        return factor


def _require_positive(least: float) -> None:
    if not least > 0:
        raise RejectedError("ours did not find it positive definite")


def _factor_in_place(arithmetic: Arithmetic, a: Any) -> None:
    routines, n, side = arithmetic.routines, len(a), block_side(arithmetic)
    for done, rest in halving(0, n, side):
        if rest is not None:
            for strip in strips(rest, n, side):
                arithmetic.subtract(a[strip.start :, strip], a[strip.start :, done], a[strip, done].T)
            continue
        a[max(done.start - strip_width(n, side), 0) : done.start, done] = 0  # the strips have reached that far up
        a[done, done] = block = routines.cholesky(a[done, done])
        if done.stop < n:
            a[done.stop :, done] = routines.solve_triangular(block, a[done.stop :, done].T, is_lower=True).T
