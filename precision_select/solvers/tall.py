"""QR and least squares of a tall matrix. The library gets only the small triangular factor."""

from dataclasses import dataclass
from typing import Any

from ..dtypes import unit_roundoff
from . import cholesky_qr, costs
from .arithmetic import Arithmetic, Sums
from .base import Factorization, RejectedError, Times, require_finite
from .signs import householder_signs

_RESIDUAL_PASSES = 6
_SIGN_LAUNCHES, _SIGN_COLUMN_US = 60, 0.4


def is_tall(a: Any) -> bool:
    return a.shape[0] >= 2 * a.shape[1]


@dataclass
class Qr(Factorization):
    """Q, or None if it is not wanted, and R. Both are in Fortran's order, and have the library's signs."""

    a: Any
    forms_q: bool

    takes_complex = False

    def times(self, arithmetic: Arithmetic) -> Times:
        (theirs, ours), n = cholesky_qr.times(arithmetic, self.a, self.forms_q), self.a.shape[1]
        signs = arithmetic.time_us(n, n, n) + costs.launches_us(arithmetic, _SIGN_LAUNCHES) + _SIGN_COLUMN_US * n
        return Times(theirs, ours + signs)

    def run(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        found = cholesky_qr.orthogonalized(arithmetic, self.a, self.forms_q)
        require_finite(arithmetic, arithmetic.cast(found.r))
        top = arithmetic.product(found.tall[: len(found.r)], arithmetic.cast(found.inverse))
        signs = householder_signs(arithmetic, top, self.a.diagonal())
        r = arithmetic.copy(found.r.T * signs, "C", arithmetic.dtype, is_lower=True).T
        found = found._replace(inverse=found.inverse * signs)
        return found.q_times(arithmetic, None, "F") if self.forms_q else None, r


@dataclass
class LeastSquares(Factorization):
    """The solution in Fortran's order, and each right-hand side's sum of squared residuals."""

    a: Any
    b: Any

    takes_complex = False

    def times(self, arithmetic: Arithmetic) -> Times:
        (m, n), columns = self.a.shape, self.b.shape[1]
        theirs, ours = cholesky_qr.times(arithmetic, self.a, forms_q=False)
        ours += arithmetic.time_us(n, columns, m, Sums.WIDE) + arithmetic.time_us(m, columns, n, Sums.UNBIASED)
        ours += costs.reading_us(arithmetic, _RESIDUAL_PASSES * m * columns)
        return Times(theirs + costs.arithmetic_us(arithmetic, 2 * m * n * columns), ours)

    def run(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        routines, (tall, inverse, r) = arithmetic.routines, cholesky_qr.orthogonalized(arithmetic, self.a, False)
        # What the library makes of dependent columns is its own affair.
        if float((r.diagonal() / routines.largest(r, 0)).min()) < 100 * unit_roundoff(arithmetic.dtype):
            raise RejectedError("its columns are too nearly dependent for ours")
        projected = arithmetic.product(inverse.T, arithmetic.product(tall.T, self.b, sums=Sums.WIDE))
        x = arithmetic.copy(routines.solve_triangular(r, projected, is_lower=False), "F", arithmetic.dtype)
        residuals = arithmetic.product(self.a, x, sums=Sums.UNBIASED)
        residuals -= self.b
        residuals *= residuals
        sums = residuals.sum(0)
        require_finite(arithmetic, sums)
        return x, sums
