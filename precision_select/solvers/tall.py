"""QR, the thin SVD and least squares of a tall matrix. The library gets only the small triangular factor."""

from dataclasses import dataclass
from typing import Any

from ..dtypes import F32, F64, unit_roundoff
from . import cholesky_qr, costs
from .arithmetic import Arithmetic, Sums
from .base import Factorization, RejectedError, Times, norm
from .routines import Order
from .signs import householder_signs, with_fixed_signs

# Up to this condition number, the eigenvectors of rᵀr in FP64 give every singular value and vector to FP32's last bit.
_MOST_CONDITION_FOR_EIGH = 1e4
_RESIDUAL_PASSES = 6
_SIGN_LAUNCHES, _SIGN_COLUMN_US = 60, 0.4


def is_tall(a: Any) -> bool:
    return a.shape[0] >= 2 * a.shape[1]


@dataclass
class Qr(Factorization):
    """Q, or None if it is not wanted, and R. Both are in Fortran's order, and have the library's signs."""

    a: Any
    forms_q: bool

    def times(self, arithmetic: Arithmetic) -> Times:
        (theirs, ours), n = cholesky_qr.times(arithmetic, self.a, self.forms_q), self.a.shape[1]
        signs = arithmetic.time_us(n, n, n) + costs.launches_us(arithmetic, _SIGN_LAUNCHES) + _SIGN_COLUMN_US * n
        return Times(theirs, ours + signs)

    def run(self, arithmetic: Arithmetic) -> tuple[Any, Any]:
        found = cholesky_qr.orthogonalized(arithmetic, self.a, self.forms_q)
        _require_finite(arithmetic, arithmetic.routines.arrays.cast(found.r, arithmetic.dtype))
        top = arithmetic.routines.arrays.cast(found.inverse, arithmetic.dtype)
        top = arithmetic.product(found.tall[: len(top)], top)
        signs = householder_signs(arithmetic, top, self.a.diagonal())
        r = arithmetic.copy(found.r.T * signs, "C", arithmetic.dtype, is_lower=True).T
        found = found._replace(inverse=found.inverse * signs)
        return found.q_times(arithmetic, None, "F") if self.forms_q else None, r


@dataclass
class Svd(Factorization):
    """U, the singular values and Vᵀ, in these two orders. Without orders, the values alone."""

    a: Any
    orders: tuple[Order, Order] | None

    has_free_signs = True

    def times(self, arithmetic: Arithmetic) -> Times:
        """The library too starts with a QR factorization, so only that is counted."""
        return cholesky_qr.times(arithmetic, self.a, self.orders is not None)

    def run(self, arithmetic: Arithmetic) -> Any:
        routines, dtype = arithmetic.routines, arithmetic.dtype
        found = cholesky_qr.orthogonalized(arithmetic, self.a, self.orders is not None)
        r = routines.arrays.cast(found.r, dtype)
        _require_finite(arithmetic, r)
        small = _svd_by_eigh(arithmetic, found.r) if dtype == F32 else None
        if self.orders is None:
            return routines.arrays.cast(small[1], dtype) if small else routines.singular_values(r)
        u, values, vt = small or routines.svd(r)
        u = found.q_times(arithmetic, routines.arrays.cast(u, F64), self.orders[0])
        return u, routines.arrays.cast(values, dtype), arithmetic.copy(vt, self.orders[1], dtype)

    def settled(self, arithmetic: Arithmetic, found: Any) -> Any:
        if self.orders is None:
            return found
        u, vt = with_fixed_signs(arithmetic, found[0], found[2])
        return type(found)((u, found[1], vt))


@dataclass
class LeastSquares(Factorization):
    """The solution in Fortran's order, and each right-hand side's sum of squared residuals."""

    a: Any
    b: Any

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
        _require_finite(arithmetic, sums)
        return x, sums


def _require_finite(arithmetic: Arithmetic, x: Any) -> None:
    if norm(arithmetic, x - x) != 0:
        raise RejectedError("ours met values that are not finite")


def _svd_by_eigh(arithmetic: Arithmetic, r: Any) -> tuple[Any, Any, Any] | None:
    """It takes a fraction of the time of the library's SVD. None where it would not be as accurate."""
    diagonal = r.diagonal()
    if float(diagonal.max() / diagonal.min()) > _MOST_CONDITION_FOR_EIGH:  # the condition number is at least that
        return None
    squares, v = arithmetic.routines.eigh(arithmetic.product(r.T, r))
    if not float(squares[-1] / squares[0]) > _MOST_CONDITION_FOR_EIGH**-2:
        return None
    values = squares**0.5
    return arithmetic.product(r, v) / values, values, v.T
