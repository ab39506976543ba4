"""A blocked Cholesky factorization."""

import math
from dataclasses import dataclass
from typing import Any

from ..dtypes import unit_roundoff
from . import costs, triangular
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times, probes, require_close
from .blocking import halving, length, strip_width, strips
from .routines import Order

# The side of a block that the library gets. Where FP64 is slow, its share of the arithmetic has to be small.
_BLOCK, _BLOCK_IN_SLOW_FP64 = 2048, 512
_CHECK_PASSES, _CHECK_LAUNCHES = 8, 130
# A pivot that is within so many roundings of its diagonal element may be an exact zero to the library.
_DOUBTFUL_ROUNDINGS = 300


@dataclass
class Cholesky(Factorization):
    """It reads the lower triangle, and gives the lower factor in this order."""

    a: Any
    order: Order

    def times(self, arithmetic: Arithmetic) -> Times:
        n, side = len(self.a), _block_side(arithmetic)
        ours = costs.reading_us(arithmetic, _CHECK_PASSES * n * n) + costs.launches_us(arithmetic, _CHECK_LAUNCHES)
        for done, rest in halving(0, n, side):
            if rest is None:
                ours += costs.cholesky_us(arithmetic, length(done))
                ours += triangular.solving_us(arithmetic, length(done), n - done.stop) if done.stop < n else 0
            else:
                ours += sum(arithmetic.time_us(n - x.start, length(x), length(done)) for x in strips(rest, n, side))
        return Times(costs.whole_cholesky_us(arithmetic, n), ours)

    def run(self, arithmetic: Arithmetic) -> Any:
        diagonal = self.a.diagonal().real[:, None]
        _require_positive(float(diagonal.min()))
        factor, roots = arithmetic.copy(self.a, self.order, is_lower=True), diagonal**0.5
        # The check is of the matrix with ones on its diagonal, so that it sees rows in any units.
        x = probes(arithmetic, len(factor)) / roots
        expected = arithmetic.probed(factor, x) + arithmetic.probed_adjoint(factor, x) - diagonal * x
        _factor_in_place(arithmetic, factor)
        found = arithmetic.probed(factor, arithmetic.probed_adjoint(factor, x))
        least_root = math.sqrt(_DOUBTFUL_ROUNDINGS * unit_roundoff(arithmetic.dtype))
        _require_positive(float((factor.diagonal().real / roots[:, 0]).min()) - least_root)
        require_close(arithmetic, found / roots, expected / roots, len(factor))
        return factor


def _require_positive(least: float) -> None:
    if not least > 0:
        raise RejectedError("ours did not find it positive definite")


def _block_side(arithmetic: Arithmetic) -> int:
    return _BLOCK_IN_SLOW_FP64 if arithmetic.is_in_slow_fp64 else _BLOCK


def _factor_in_place(arithmetic: Arithmetic, a: Any) -> None:
    routines, n, side = arithmetic.routines, len(a), _block_side(arithmetic)
    for done, rest in halving(0, n, side):
        if rest:
            for strip in strips(rest, n, side):
                arithmetic.subtract(a[strip.start :, strip], a[strip.start :, done], routines.adjoint(a[strip, done]))
            continue
        a[max(done.start + side - strip_width(n, side), 0) : done.start, done] = 0  # strips have reached that far up
        arithmetic.cholesky(a[done, done], a[done, done])
        if done.stop < n:
            triangular.solve_in_place(
                arithmetic, routines.conjugate(a[done, done]), a[done.stop :, done].T, is_lower=True
            )
