"""The thin SVD, and the pseudo-inverse that follows from it.

A float32 matrix gets V from the eigenvectors of its Gram matrix in FP64, and U from a QR factorization of A V.
A float64 one goes to cuSOLVER's polar method. A tall one is first reduced to its triangular factor.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..device.cusolver import polar_svd
from ..dtypes import is_double, real_of, unit_roundoff
from . import cholesky_qr, costs
from .arithmetic import Arithmetic, Sums
from .base import Alternatives, Factorization, RejectedError, Times, probes, require_close, require_finite
from .routines import Order
from .signs import with_fixed_signs
from .tall import is_tall

LEAST_SVD_VALUES = 2**14  # on fewer, no card gains
# Up to this condition number, the Gram matrix in FP64 gives every singular value and vector to FP32's last bit.
_GRAM_CONDITION = 1e4
# A matrix is graded if the spread of its rows' sizes, times that of its columns', is over the first. The library may
# then get small singular values to their own last digits. Up to the second, we can too.
_LEAST_GRADING, _MOST_GRADING = 100, 1e16
_LEAST_POLAR_SIDE = 128
_POLAR_COLUMN_US, _POLAR_PRODUCTS, _LAUNCHES = 20, 20, 200
_LEAST_TERMS = 1024
_NOISE = 8  # roundings of the largest singular value


class Decomposed(NamedTuple):
    """a = u @ diag(values) @ vᴴ. The values fall, and are on the host."""

    u: Any
    values: Any
    v: Any


@dataclass
class _Directly(Factorization):
    a: Any

    def times(self, arithmetic: Arithmetic) -> Times:
        m, n = self.a.shape
        ours = costs.eigh_us(arithmetic, n) + costs.launches_us(arithmetic, _LAUNCHES)
        if not is_double(arithmetic.dtype):
            ours += 2 * arithmetic.time_us(m, n, n, Sums.WIDE) + costs.qr_us(arithmetic, m, n, forms_q=True)
        elif n >= _LEAST_POLAR_SIDE and arithmetic.has_cusolver:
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
        if _is_too_graded(arithmetic, grading) or int((a != 0).sum()) <= 2 * len(columns):
            raise RejectedError("a few rows or columns outweigh the others, whose digits ours would lose")
        if grading <= _LEAST_GRADING:
            return _decomposed(arithmetic, a, grading)
        order = np.argsort(-rows, kind="stable")  # Householder's method then keeps each row to its own size
        u, values, v = _decomposed(arithmetic, a[arithmetic.from_host(order)], grading)
        return Decomposed(u[arithmetic.from_host(order.argsort())], values, v)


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
        u, values, v = _decomposed(arithmetic, found.r, _spread(arithmetic.to_host(routines.largest(found.r, 0))))
        u = self.order and found.q_times(arithmetic, arithmetic.cast(u, arithmetic.wide), self.order)
        return Decomposed(u, values, v)


def _spread(sizes: Any) -> float:
    return float(sizes.max()) / float(sizes.min()) if sizes.min() else math.inf


def _is_too_graded(arithmetic: Arithmetic, grading: float) -> bool:
    can_keep = not is_double(arithmetic.dtype) or arithmetic.routines.svd_is_jacobi
    return grading > (_MOST_GRADING if can_keep else _LEAST_GRADING)


def _decomposed(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """With its check. `a` is not wide."""
    if _is_too_graded(arithmetic, grading):  # it is the small factor of a tall matrix
        found = _by_the_library(arithmetic, a)
    else:
        found = (_by_polar if is_double(arithmetic.dtype) else _by_gram)(arithmetic, a, grading)
    values, x = found.values.astype(real_of(arithmetic.dtype)), probes(arithmetic, a.shape[1])
    a, u, v, terms = arithmetic.cast(a), arithmetic.cast(found.u), arithmetic.cast(found.v), max(len(a), _LEAST_TERMS)
    scaled = arithmetic.from_host(values)[:, None] * arithmetic.probed_adjoint(v, x)
    require_close(arithmetic, arithmetic.probed(u, scaled), arithmetic.probed(a, x), terms)
    for vectors in (u, v):
        require_close(arithmetic, arithmetic.probed_adjoint(vectors, arithmetic.probed(vectors, x)), x, terms)
    return Decomposed(u, values, v)


def _by_the_library(arithmetic: Arithmetic, a: Any) -> Decomposed:
    u, values, vt = arithmetic.routines.svd(a)
    return Decomposed(u, arithmetic.to_host(values), arithmetic.routines.adjoint(vt))


def _by_polar(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """The polar method is accurate only beside the largest singular value.

    For a graded matrix it only supplies a start. R of A V is then nearly diagonal, so the library's Jacobi method
    finishes in a sweep or two, and keeps what it would have kept.
    """
    routines, device = arithmetic.routines, arithmetic.device
    if device is None or a.shape[1] < _LEAST_POLAR_SIDE or not arithmetic.has_cusolver:
        return _by_the_library(arithmetic, a)
    u, values, v = polar_svd(routines.arrays, arithmetic.copy(a, "F"), arithmetic.dtype, device)
    if grading <= _LEAST_GRADING:
        return Decomposed(u, arithmetic.to_host(values), v)
    q, r = routines.qr(arithmetic.product(a, v, "F"))
    of_r = _by_the_library(arithmetic, r)
    return Decomposed(arithmetic.product(q, of_r.u, "F"), of_r.values, arithmetic.product(v, of_r.v, "F"))


def _by_gram(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """The Gram matrix tells singular values apart down to 1e-8 of the largest, as the library does unless it is graded.

    For a graded one, the part of R that lies under the Gram matrix's reach is decomposed in the same way again.
    """
    routines, a = arithmetic.routines, arithmetic.cast(a, arithmetic.wide)
    squares, v = routines.eigh(arithmetic.product(routines.adjoint(a), a))
    columns, squares = arithmetic.product(a, v, "F"), arithmetic.to_host(squares)
    if not (resolved := int((squares > squares[0] / _GRAM_CONDITION**2).sum())):
        raise RejectedError("ours met zeros, or values that are not finite")
    if resolved == len(squares):
        return Decomposed(columns / arithmetic.from_host(values := np.sqrt(squares)), values, v)
    rest_grading = grading * math.sqrt(max(squares[resolved] / squares[0], unit_roundoff(arithmetic.wide)))
    is_graded, rest = grading > _LEAST_GRADING, slice(resolved, None)
    u, r = routines.qr(columns if is_graded else arithmetic.cast(columns))
    diagonal = arithmetic.to_host(r.diagonal().real).copy()
    if is_graded:
        of_rest = _by_gram(arithmetic, r[rest, rest], rest_grading)
        u[:, rest] = arithmetic.product(u[:, rest], arithmetic.cast(of_rest.u, arithmetic.wide))
        v[:, rest], diagonal[rest] = arithmetic.product(v[:, rest], of_rest.v), of_rest.values
    u *= arithmetic.from_host(np.copysign(1, diagonal))
    order = np.argsort(-abs(diagonal), kind="stable")
    taken = arithmetic.from_host(order)
    return Decomposed(u.T[taken].T, abs(diagonal)[order], v.T[taken].T)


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
        u, values, v = super().run(arithmetic)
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


_TURNED: dict[Order, Order] = {"C": "F", "F": "C"}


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
        noise = max(_NOISE * unit_roundoff(arithmetic.dtype) * float(values[0]), float(np.finfo(values.dtype).tiny))
        if not len(kept) or max(cutoff, values[-1]) < noise:
            raise RejectedError("its cutoff keeps no singular value, or may keep rounding errors")
        left = routines.adjoint(vt[: len(kept)]) / arithmetic.from_host(kept)
        right = routines.adjoint(u[:, : len(kept)])
        result, x = arithmetic.product(left, right), probes(arithmetic, len(u))
        expected = arithmetic.probed(left, arithmetic.probed(right, x))
        require_close(arithmetic, arithmetic.probed(result, x), expected, max(len(u), _LEAST_TERMS))
        return result
