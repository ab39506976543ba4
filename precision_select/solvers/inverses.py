"""Inverses, and systems with many right-hand sides, from triangular factors and our blocked solves."""

from dataclasses import dataclass
from typing import Any

from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, Times, probes
from .blocking import length, strips
from .lu import Lu, row_order
from .triangular import TriangularSolve, require_product, solve_checked

_PERMUTING_PASSES = 6
_INVERTING_SHARE = 0.6  # of the time of a solve, where the right-hand sides are the identity
_STRIP_UNIT = 128


@dataclass
class LuSolve(Factorization):
    """x, in Fortran's order, for a @ x = b, or a.T @ x = b. Without `b` it is the inverse.

    With `pivots`, `a` has been factored already. Otherwise it must be the very matrix that the library would factor,
    which may be the transpose of the program's: pivoting treats rows in other units differently from columns.
    """

    a: Any
    b: Any = None
    pivots: Any = None
    is_transposed: bool = False

    def times(self, arithmetic: Arithmetic) -> Times:
        b = self.a if self.b is None else self.b
        theirs, ours = TriangularSolve(self.a, b, True, "F").times(arithmetic)
        factoring = Lu(self.a).times(arithmetic) if self.pivots is None else Times(0, 0)
        ours *= 1 + (_INVERTING_SHARE if self.b is None else 1)
        ours += costs.reading_us(arithmetic, _PERMUTING_PASSES * len(b) * b.shape[1])
        return Times(factoring.theirs + 2 * theirs, min(factoring) + ours)

    def run(self, arithmetic: Arithmetic) -> Any:
        is_factored, is_turned, inverts = self.pivots is not None, self.is_transposed, self.b is None
        factors, pivots = (self.a, self.pivots) if is_factored else Lu(self.a).by_the_faster(arithmetic)
        order = row_order(arithmetic.to_host(pivots) - arithmetic.routines.first_pivot, len(factors))
        if inverts:
            x = arithmetic.routines.eye(factors)
        else:
            b = arithmetic.routines.arrays.plain(self.b)
            x = arithmetic.copy(b, "C") if is_turned else b[arithmetic.from_host(order)]
        # The unit diagonal belongs to the lower factor, which a transpose makes the upper one.
        factors = factors.T if is_turned else factors
        solve_checked(arithmetic, factors, x, True, not is_turned, inverts)
        solve_checked(arithmetic, factors, x, False, is_turned)
        del factors
        if is_turned or inverts:
            back = arithmetic.from_host(order.argsort())
            x = x[back] if is_turned else x.T[back].T
        return arithmetic.in_order(x, "F")


@dataclass
class CholeskyInverse(Factorization):
    """The inverse of a @ aᴴ for a lower triangle `a`, in Fortran's order. It is exactly Hermitian.

    As in LAPACK's `dpotri`, it is yᴴ @ y for the triangle's inverse y. That takes a third of the work of two solves.
    """

    a: Any

    def times(self, arithmetic: Arithmetic) -> Times:
        n, (theirs, ours) = len(self.a), TriangularSolve(self.a, self.a, True, "F").times(arithmetic)
        products = sum(arithmetic.time_us(length(x), x.stop, n - x.start) for x in strips(slice(0, n), n, _STRIP_UNIT))
        return Times(2 * theirs, _INVERTING_SHARE * ours + products + costs.reading_us(arithmetic, 4 * n * n))

    def run(self, arithmetic: Arithmetic) -> Any:
        routines, n = arithmetic.routines, len(self.a)
        solve_checked(arithmetic, self.a, y := routines.eye(self.a), True, inverts=True)
        adjoint, x = routines.adjoint(y), routines.empty(y, y.shape, "F")
        for strip in strips(slice(0, n), n, _STRIP_UNIT):
            rows = arithmetic.product(adjoint[strip, strip.start :], y[strip.start :, : strip.stop])
            rows[:, strip] = rows[:, strip] / 2 + routines.adjoint(rows[:, strip]) / 2
            arithmetic.assign(x[strip, : strip.stop], rows)
            arithmetic.assign(x[: strip.stop, strip], routines.adjoint(rows))
        mixing = probes(arithmetic, n)
        require_product(arithmetic, adjoint, arithmetic.probed(y, mixing), arithmetic.probed(x, mixing), n)
        return x
