"""The QR factorization of a tall matrix from the Cholesky factor of its Gram matrix.

One pass leaves Q as far from orthogonal as the matrix was badly conditioned, so such a matrix gets further passes. The
Gram matrix is formed in FP64. Where that is slow, a float32 matrix first tries its own type.
"""

import math
from typing import Any, NamedTuple

from ..dtypes import F64, is_double, real_of, unit_roundoff
from . import costs, triangular
from .arithmetic import Arithmetic, Sums
from .base import PROBES, RejectedError, Times, norm, probes, require_close, require_small
from .routines import Order

# A pass's growth is how much the inverse factor enlarges roundings, by the root mean square over unit columns.
# Up to the first, that pass is the last. Past the others, a Gram matrix has lost its smallest eigenvalues.
_LAST_GROWTH, _MOST_GROWTH, _MOST_NARROW_GROWTH = 2, 3e6, 200
_MOST_GRADING = 10  # graded rows cost ours at most the lesser of their spread and the first pass's growth
_SHIFT = 30  # in roundings of the Gram matrix's trace
_MOST_PASSES, _MARGIN = 4, 1.3  # a third or fourth must be estimated so far under the library's time
_HELD, _LEAST_ROOM = 6, 2**25  # small matrices at once; bytes
_GRAM_TERMS = 4096  # a longer sum is added in parts, and has no more error
_PASS_LAUNCHES, _CHECK_LAUNCHES, _CHECK_PASSES = 100, 130, 4


class Orthogonalized(NamedTuple):
    """a = Q @ r, where Q = tall @ inverse is left to be formed with whatever follows it. The small two are in FP64."""

    tall: Any
    inverse: Any
    r: Any

    def q_times(self, arithmetic: Arithmetic, small: Any, order: Order) -> Any:
        """`small` is None for Q itself."""
        factor = self.inverse if small is None else arithmetic.product(self.inverse, small)
        factor = arithmetic.cast(factor)
        result, x = arithmetic.product(self.tall, factor, order, Sums.UNBIASED), probes(arithmetic, len(factor))
        expected = arithmetic.probed(self.tall, arithmetic.probed(factor, x))
        require_close(arithmetic, arithmetic.probed(result, x), expected, len(factor))
        return result


def times(arithmetic: Arithmetic, a: Any, forms_q: bool) -> Times:
    """Ours is for two passes, as most data needs."""
    m, n = a.shape
    # Its small matrices have to fit beside a copy of `a`. Until Q is formed, they can take the room of that too.
    fits = _HELD * n * n * arithmetic.wide.itemsize <= max((1 + forms_q) * a.nbytes, _LEAST_ROOM)
    ours = _passes_us(arithmetic, m, n, forms_q, 2) if fits else math.inf
    return Times(costs.qr_us(arithmetic, m, n, forms_q), ours)


def _passes_us(arithmetic: Arithmetic, m: int, n: int, forms_q: bool, passes: int) -> float:
    small = costs.cholesky_us(arithmetic, n) + costs.solving_us(arithmetic, n, n)
    gram = arithmetic.time_us(n, n, m, Sums.WIDE)
    if _tries_narrow(arithmetic):  # and one pass in four is done again
        gram = gram / 4 + arithmetic.time_us(n, n, m, Sums.UNBIASED)
    each = gram + small + costs.launches_us(arithmetic, _PASS_LAUNCHES)
    check = costs.reading_us(arithmetic, _CHECK_PASSES * m * n) + costs.launches_us(arithmetic, _CHECK_LAUNCHES)
    last = check + forms_q * (check / 2 + arithmetic.time_us(m, n, n, Sums.UNBIASED))
    return passes * each + (passes - 1) * triangular.solving_us(arithmetic, n, m) + last


def orthogonalized(arithmetic: Arithmetic, a: Any, forms_q: bool) -> Orthogonalized:
    routines, (m, n) = arithmetic.routines, a.shape
    theirs, tall, r, scales = costs.qr_us(arithmetic, m, n, forms_q), a, None, None
    for passes in range(1, _MOST_PASSES + 1):
        if passes > 2 and _MARGIN * _passes_us(arithmetic, m, n, forms_q, passes) > theirs:
            break
        lengths, lower, inverse, growth = _factored(arithmetic, tall)
        if passes == 1 and growth > _MOST_GRADING and _has_dominant_rows(arithmetic, a, lengths):
            raise RejectedError("a few rows outweigh the others, whose digits ours would lose")
        factor, scales = routines.adjoint(lower) * lengths, 1 / lengths[:, None] if scales is None else scales
        if growth > _LAST_GROWTH:  # the next pass starts from just the factor that this one has used
            factor = arithmetic.cast(narrow := arithmetic.cast(factor), arithmetic.wide)
        r = factor if r is None else arithmetic.product(factor, r)
        if growth <= _LAST_GROWTH:
            return _checked(
                arithmetic, a, Orthogonalized(tall, routines.adjoint(inverse) / lengths[:, None], r), scales
            )
        del lower, inverse, factor  # multiplying by this inverse would not be backward stable
        tall = arithmetic.copy(a, routines.order_of(a)) if tall is a else tall
        triangular.solve_in_place(arithmetic, narrow.T, tall.T, is_lower=True)
    raise RejectedError("its columns are too nearly dependent for ours")


def _has_dominant_rows(arithmetic: Arithmetic, a: Any, lengths: Any) -> bool:
    """Whether the large rows are too few to determine all columns, as where constraints are given a great weight.

    Householder's method then keeps each row to its own size, while ours is accurate only beside the largest.
    Columns in other units could hide such rows, so they are also looked for among unit columns.
    """
    routines, n = arithmetic.routines, a.shape[1]
    sizes = (routines.largest(x, 1) for x in (a, a / arithmetic.cast(lengths, real_of(arithmetic.dtype))))
    return any(int((_MOST_GRADING * x > x.max()).sum()) <= n for x in sizes)


def _tries_narrow(arithmetic: Arithmetic) -> bool:
    return not is_double(arithmetic.dtype) and arithmetic.rates.has_slow_fp64


def _factored(arithmetic: Arithmetic, tall: Any) -> tuple[Any, Any, Any, float]:
    """The columns' lengths; and of unit columns the Gram matrix's lower factor, its inverse and its growth."""
    routines, n = arithmetic.routines, tall.shape[1]
    narrow = [(Sums.UNBIASED, 0.0, _MOST_NARROW_GROWTH)] * _tries_narrow(arithmetic)
    wide = [(Sums.WIDE, shift, _MOST_GROWTH) for shift in (0, _SHIFT * n * unit_roundoff(F64))]
    for sums, shift, most_growth in (*narrow, *wide):
        if not shift:
            gram = arithmetic.cast(arithmetic.product(routines.adjoint(tall), tall, sums=sums), arithmetic.wide)
            lengths = gram.diagonal().real ** 0.5
            gram /= lengths
            gram /= lengths[:, None]
        routines.fill_diagonal(gram, 1 + shift)
        arithmetic.cholesky(lower := routines.empty(gram, gram.shape, "F"), gram)
        inverse = routines.solve_triangular(lower, routines.eye(gram), is_lower=True)
        growth = norm(arithmetic, inverse) / math.sqrt(n)
        if growth < most_growth and float(lower.diagonal().real.min()) > 0:
            return lengths, lower, inverse, growth
        del lower, inverse
    raise RejectedError("ours met a column of zeros, or values that are not finite")


def _checked(arithmetic: Arithmetic, a: Any, found: Orthogonalized, scales: Any) -> Orthogonalized:
    """`scales` make the columns of `a` unit vectors, so that the check sees columns in any units."""
    routines, n = arithmetic.routines, a.shape[1]

    def q_times(x: Any) -> Any:
        return arithmetic.probed(found.tall, arithmetic.cast(arithmetic.probed(found.inverse, x)))

    x = arithmetic.cast(probes(arithmetic, n), arithmetic.wide)
    scaled = arithmetic.cast(x * scales)
    rebuilt = q_times(arithmetic.probed(found.r, arithmetic.cast(scaled, arithmetic.wide)))
    # Q is orthogonal if it keeps the probes' products with each other.
    turned = q_times(x)
    changes = arithmetic.product(routines.adjoint(turned), turned, sums=Sums.WIDE) - arithmetic.probed(x.T, x)
    routines.fill_diagonal(changes, 0)
    require_close(arithmetic, rebuilt, arithmetic.probed(a, scaled), n)
    require_small(arithmetic, norm(arithmetic, changes), PROBES * math.sqrt(n), max(n, min(len(a), _GRAM_TERMS)))
    return found
