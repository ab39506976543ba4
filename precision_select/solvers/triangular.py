"""Blocked solves of a triangular system with many right-hand sides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..device.views import round_up
from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, Times, norm, probes, require_small
from .blocking import Halves, halving, length
from .launches import substituted_side
from .routines import Order

_CHECK_PASSES, _CHECK_LAUNCHES = 5, 100
# Back substitution in a kernel matrix leaves the library as large a residual as so many terms would.
_LEAST_TERMS = 4096


@dataclass
class TriangularSolve(Factorization):
    """x, in this order, for a @ x = b. With `and_transposed` it is for a @ aᴴ @ x = b."""

    a: Any
    b: Any
    is_lower: bool
    order: Order
    has_unit_diagonal: bool = False
    and_transposed: bool = False

    def times(self, arithmetic: Arithmetic) -> Times:
        (n, columns), solves = self.b.shape, 1 + self.and_transposed
        check = costs.reading_us(arithmetic, _CHECK_PASSES * n * (n + columns))
        ours = solving_us(arithmetic, n, columns) + check + costs.launches_us(arithmetic, _CHECK_LAUNCHES)
        return Times(solves * costs.solving_us(arithmetic, n, columns), solves * ours)

    def run(self, arithmetic: Arithmetic) -> Any:
        x = arithmetic.copy(self.b, self.order)
        solve_checked(arithmetic, self.a, x, self.is_lower, self.has_unit_diagonal)
        if self.and_transposed:
            solve_checked(arithmetic, arithmetic.routines.adjoint(self.a), x, not self.is_lower, self.has_unit_diagonal)
        return x


def triangle(arithmetic: Arithmetic, a: Any, is_lower: bool, has_unit_diagonal: bool = False) -> Any:
    """A copy with zeros in its other triangle."""
    lower = a if is_lower else a.T
    lower = arithmetic.copy(lower, arithmetic.routines.order_of(lower), is_lower=True)
    if has_unit_diagonal:
        arithmetic.routines.fill_diagonal(lower, 1)
    return lower if is_lower else lower.T


def solving_us(arithmetic: Arithmetic, n: int, columns: int) -> float:
    """Of `solve_in_place`."""
    return sum(
        arithmetic.time_us(length(rest), columns, length(done))
        if rest
        else costs.substitution_us(arithmetic, length(done), columns)
        for done, rest in halving(0, n, substituted_side(arithmetic.dtype))
    )


def solve_in_place(
    arithmetic: Arithmetic, a: Any, x: Any, is_lower: bool, has_unit_diagonal: bool = False, inverts: bool = False
) -> None:
    """If it `inverts` a lower triangle, `x` starts as the identity. Its zeros above the diagonal then cost nothing."""
    for done, rest in _steps(len(a), substituted_side(arithmetic.dtype), is_lower):
        columns = slice(done.stop if inverts else None)
        if rest:
            arithmetic.subtract(x[rest, columns], a[rest, done], x[done, columns])
        else:
            arithmetic.substitute(a[done, done], x[done, columns], is_lower, has_unit_diagonal)


def _steps(n: int, side: int, is_lower: bool) -> Iterator[Halves]:
    """An upper triangle is worked through from its end. The blocks still start at multiples of their side."""
    end = round_up(n, side)

    def turned(part: slice) -> slice:
        return part if is_lower else slice(end - part.stop, min(end - part.start, n))

    for done, rest in halving(0, n if is_lower else end, side):
        yield Halves(turned(done), rest and turned(rest))


def solve_checked(
    arithmetic: Arithmetic, a: Any, x: Any, is_lower: bool, has_unit_diagonal: bool = False, inverts: bool = False
) -> None:
    """As `solve_in_place`, with a check. Its copy of the triangle is made once the products' temporaries are gone."""
    n, mixing = len(a), probes(arithmetic, x.shape[1])
    expected = arithmetic.probed(x, mixing)
    solve_in_place(arithmetic, arithmetic.routines.arrays.plain(a), x, is_lower, has_unit_diagonal, inverts)
    a = triangle(arithmetic, a, is_lower, has_unit_diagonal)
    require_product(arithmetic, a, arithmetic.probed(x, mixing), expected, max(n, x.shape[1] // 16))


def require_product(arithmetic: Arithmetic, a: Any, x: Any, expected: Any, terms: int) -> None:
    """That a @ x gives these probed values, as nearly as the sizes of its terms allow."""
    residual = norm(arithmetic, arithmetic.probed(a, x) - expected)
    # The terms cancel, and a residual goes with their size. Random factors keep them from cancelling.
    size = norm(arithmetic, arithmetic.probed(a, x * probes(arithmetic, len(x), seed=1)))
    require_small(arithmetic, residual, max(size, norm(arithmetic, expected)), max(terms, _LEAST_TERMS))
