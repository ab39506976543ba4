"""The LU factorization with partial pivoting, and the determinant that follows from it.

Where FP64 is slow it is blocked: the library factors each panel and chooses its pivots, and our products do the rest.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import I32, real_of
from ..policies.choosing import ESTIMATED_GAIN
from . import costs, triangular
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times, probes
from .blocking import halving, length

_PANEL = 512  # columns
_PANEL_LAUNCHES, _CHECK_PASSES, _CHECK_LAUNCHES = 60, 8, 130
_LEAST_PIVOT = 1e-12  # beside its column. A smaller one may be an exact zero to the library.


@dataclass
class Lu(Factorization):
    """Both factors of a square matrix in one, in Fortran's order, and the pivots as the library numbers them."""

    a: Any

    def times(self, arithmetic: Arithmetic) -> Times:
        n, applies = len(self.a), arithmetic.is_in_slow_fp64 and arithmetic.has_cusolver
        ours = costs.reading_us(arithmetic, _CHECK_PASSES * n * n) + costs.launches_us(arithmetic, _CHECK_LAUNCHES)
        for done, rest in halving(0, n, _PANEL) if applies else ():
            if rest is None:
                ours += costs.lu_us(arithmetic, n - done.start, length(done))
                ours += costs.launches_us(arithmetic, _PANEL_LAUNCHES)
            else:
                ours += triangular.solving_us(arithmetic, length(done), length(rest))
                ours += arithmetic.time_us(n - done.stop, length(rest), length(done))
        return Times(costs.lu_us(arithmetic, n, n), ours if applies else math.inf)

    def run(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        routines, n, a = arithmetic.routines, len(self.a), arithmetic.routines.arrays.plain(self.a)
        factors, pivots = arithmetic.copy(a, "F"), np.empty(n, I32)
        for done, rest in halving(0, n, _PANEL):
            if rest:
                triangular.solve_in_place(arithmetic, factors[done, done], factors[done, rest], True, True)
                arithmetic.subtract(factors[done.stop :, rest], factors[done.stop :, done], factors[done, rest])
            else:
                pivots[done] = done.start + _factor_panel(arithmetic, factors[done.start :], done)
        sizes = routines.largest(a, 0)
        if not float((abs(factors.diagonal()) / sizes).min()) > _LEAST_PIVOT:
            raise RejectedError("it may be singular")
        x = probes(arithmetic, n) / sizes[:, None]  # so that the check sees columns in any units
        expected = arithmetic.probed(a, x)[arithmetic.from_host(row_order(pivots, n))]
        x = arithmetic.probed(triangular.triangle(arithmetic, factors, is_lower=False), x)
        triangular.require_product(arithmetic, triangular.triangle(arithmetic, factors, True, True), x, expected, n)
        return factors, arithmetic.from_host(pivots + routines.first_pivot)

    def by_the_faster(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        """The same result, from us or from the library."""
        is_ours = self.kept_times(arithmetic).gain > ESTIMATED_GAIN
        return self.run(arithmetic) if is_ours else arithmetic.routines.lu_factor(arithmetic.copy(self.a, "F"))


def _factor_panel(arithmetic: Arithmetic, rows: Any, columns: slice) -> Any:
    """It swaps whole rows as the panel's pivots say, and returns those."""
    panel, pivots = arithmetic.factor_panel(rows[:, columns])
    order = row_order(pivots, len(rows))
    (moved,) = np.nonzero(order != np.arange(len(rows)))
    rows[arithmetic.from_host(moved)] = rows[arithmetic.from_host(order[moved])]
    arithmetic.assign(rows[:, columns], panel)
    return pivots


def row_order(pivots: Any, count: int) -> Any:
    """The order that so many rows have after the swaps. The pivots are on the host, and count from 0."""
    if pivots.min() < 0 or pivots.max() >= count:
        raise RejectedError("a pivot names no row")
    order = list(range(count))
    for row, other in enumerate(pivots.tolist()):
        order[row], order[other] = order[other], order[row]
    return np.array(order)


class LogDeterminant(Lu):
    """The determinant's sign, and the logarithm of its magnitude."""

    def run(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        factors, pivots = super().run(arithmetic)
        diagonal = arithmetic.to_host(factors.diagonal())
        swaps = np.count_nonzero(arithmetic.to_host(pivots) - arithmetic.routines.first_pivot - np.arange(len(pivots)))
        sign = np.array((-1) ** swaps * np.prod(diagonal / abs(diagonal)), arithmetic.dtype)
        logarithm = np.array(np.log(abs(diagonal)).sum(), real_of(arithmetic.dtype))
        return arithmetic.from_host(sign), arithmetic.from_host(logarithm)
