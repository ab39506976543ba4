"""The thin SVD of any shape, and the pseudo-inverse. A tall matrix may first be reduced to its triangular factor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import is_double, unit_roundoff
from . import cholesky_qr, costs
from .arithmetic import Arithmetic, Sums
from .base import Alternatives, Factorization, RejectedError, Times, probes, require_close, require_finite
from .routines import Order
from .signs import with_fixed_signs
from .svd_methods import LEAST_GRADING, LEAST_POLAR_SIDE, NOISE, Decomposed, decomposed, is_too_graded
from .tall import is_tall

LEAST_SVD_VALUES = 2**14  # on fewer, no card gains
_POLAR_COLUMN_US, _POLAR_PRODUCTS, _LAUNCHES = 20, 20, 200
_LEAST_TERMS = 1024
_TURNED: dict[Order, Order] = {"C": "F", "F": "C"}


@dataclass
class _Directly(Factorization):
    a: Any

    def times(self, arithmetic: Arithmetic) -> Times:
        m, n = self.a.shape
        ours = costs.eigh_us(arithmetic, n) + costs.launches_us(arithmetic, _LAUNCHES)
        if not is_double(arithmetic.dtype):
            ours += 2 * arithmetic.time_us(m, n, n, Sums.WIDE) + costs.qr_us(arithmetic, m, n, forms_q=True)
        elif n >= LEAST_POLAR_SIDE and arithmetic.has_cusolver:
            ours += _POLAR_COLUMN_US * n + costs.arithmetic_us(arithmetic, _POLAR_PRODUCTS * n**3)
            ours += (m > n) * costs.qr_us(arithmetic, m, n, forms_q=True)
        else:
            ours = math.inf
        return Times(costs.svd_us(arithmetic, m, n), ours)

    def run(self, arithmetic: Arithmetic) -> Decomposed:
        a = arithmetic.routines.arrays.plain(self.a)
        rows, columns = (arithmetic.to_host(arithmetic.routines.largest(a, axis)).astype(float) for axis in (1, 0))
        if not np.isfinite(columns).all():
            raise RejectedError("ours met values that are not finite")
        grading = _spread(np.sort(rows)[-len(columns) :]) * _spread(columns)
        # The library gets all singular values of a bidiagonal matrix to their own last digits too.
        if is_too_graded(arithmetic, grading) or int((a != 0).sum()) <= 2 * len(columns):
            raise RejectedError("a few rows or columns outweigh the others, whose digits ours would lose")
        if grading <= LEAST_GRADING:
            return decomposed(arithmetic, a, grading)
        order = np.argsort(-rows, kind="stable")  # Householder's method then keeps each row to its own size
        found = decomposed(arithmetic, a[arithmetic.from_host(order)], grading)
        return found._replace(u=found.u[arithmetic.from_host(order.argsort())])


@dataclass
class _ThroughQr(Factorization):
    a: Any
    order: Order | None  # of U, if it is wanted

    def times(self, arithmetic: Arithmetic) -> Times:
        theirs, ours = cholesky_qr.times(arithmetic, self.a, self.order is not None)
        small = _Directly(self.a[: self.a.shape[1]]).times(arithmetic)
        return Times(theirs + small.theirs, ours + min(small) if is_tall(self.a) else math.inf)

    def run(self, arithmetic: Arithmetic) -> Decomposed:
        routines = arithmetic.routines
        found = cholesky_qr.orthogonalized(arithmetic, routines.arrays.plain(self.a), self.order is not None)
        require_finite(arithmetic, arithmetic.cast(found.r))
        of_r = decomposed(arithmetic, found.r, _spread(arithmetic.to_host(routines.largest(found.r, 0))))
        u = self.order and found.q_times(arithmetic, arithmetic.cast(of_r.u, arithmetic.wide), self.order)
        return of_r._replace(u=u)


def _spread(sizes: Any) -> float:
    return float(sizes.max()) / float(sizes.min()) if sizes.min() else math.inf


class Svd(Alternatives):
    """U, the singular values and Vᴴ, in these two orders. Without orders, the values alone."""

    has_free_signs = True

    def __init__(self, a: Any, orders: tuple[Order, Order] | None) -> None:
        # The transpose of a wide matrix is decomposed. Its V, transposed, is the matrix's own U.
        self.a, self._orders, self._is_wide = a, orders, len(a) < a.shape[1]
        tall, of_tall = (a.T, orders and _TURNED[orders[1]]) if self._is_wide else (a, orders and orders[0])
        super().__init__(_Directly(tall), _ThroughQr(tall, of_tall))
        self.room = Factorization.room if is_tall(tall) else 8

    def times(self, arithmetic: Arithmetic) -> Times:
        theirs, ours = super().times(arithmetic)
        return Times(theirs, ours if math.prod(self.a.shape) >= LEAST_SVD_VALUES else math.inf)

    def run(self, arithmetic: Arithmetic) -> Any:
        u, values, v, _ = super().run(arithmetic)
        if self._orders is None:
            return arithmetic.from_host(values)
        vt = arithmetic.routines.adjoint(v)
        u, vt = (vt.T, u.T) if self._is_wide else (u, vt)
        u, vt = (arithmetic.in_order(x, order) for x, order in zip((u, vt), self._orders, strict=True))
        return u, arithmetic.from_host(values), vt

    def settled(self, arithmetic: Arithmetic, found: Any) -> Any:
        if self._orders is None:
            return found
        u, vt = with_fixed_signs(arithmetic, found[0], found[2])
        return type(found)((u, found[1], vt))


class SvdWithV(Svd):
    """As `torch.svd` gives it, with V in place of Vᴴ."""

    def run(self, arithmetic: Arithmetic) -> Any:
        u, values, vt = super().run(arithmetic)
        return u, values, arithmetic.routines.adjoint(vt)

    def settled(self, arithmetic: Arithmetic, found: Any) -> Any:
        u, vt = with_fixed_signs(arithmetic, found[0], found[2].conj().T)
        return type(found)((u, found[1], vt.conj().T))


class PseudoInverse(Factorization):
    """In C's order. Singular values count as zero up to `least`, and up to `least_share` of the largest."""

    def __init__(self, a: Any, least: float, least_share: float) -> None:
        self.a, self._svd, self._least, self._least_share = a, Svd(a, ("F", "C")), least, least_share
        self.room = self._svd.room

    def times(self, arithmetic: Arithmetic) -> Times:
        (m, n), (theirs, ours) = self.a.shape, self._svd.times(arithmetic)
        product = costs.arithmetic_us(arithmetic, m * n * min(m, n))
        return Times(theirs + product, ours + arithmetic.time_us(n, m, min(m, n)))

    def run(self, arithmetic: Arithmetic) -> Any:
        routines, (u, values, vt) = arithmetic.routines, self._svd.run(arithmetic)
        values = arithmetic.to_host(values)
        kept = values[values > (cutoff := max(self._least, self._least_share * float(values[0])))]
        # What the library makes of its own rounding errors is its own affair.
        noise = max(NOISE * unit_roundoff(arithmetic.dtype) * float(values[0]), float(np.finfo(values.dtype).tiny))
        if not len(kept) or max(cutoff, values[-1]) < noise:
            raise RejectedError("its cutoff keeps no singular value, or may keep rounding errors")
        left = routines.adjoint(vt[: len(kept)]) / arithmetic.from_host(kept)
        right = routines.adjoint(u[:, : len(kept)])
        result, x = arithmetic.product(left, right), probes(arithmetic, len(u))
        expected = arithmetic.probed(left, arithmetic.probed(right, x))
        require_close(arithmetic, arithmetic.probed(result, x), expected, max(len(u), _LEAST_TERMS))
        return result
