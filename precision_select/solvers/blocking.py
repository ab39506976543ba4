"""The order in which a triangular matrix's blocks are worked through, and a copy of such a matrix."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..cuda.views import ceil_div, round_up, runs
from ..dtypes import F64
from .arithmetic import Arithmetic
from .routines import Order, Routines

# The side of a block that the library gets. Where FP64 is slow, its share of the arithmetic has to be small.
BLOCK, BLOCK_IN_SLOW_FP64 = 1024, 256
_STRIPS = 8


class Halves(NamedTuple):
    """A step: take the products of `done` off `rest`. Without a `rest`, have the library do the block `done`."""

    done: slice
    rest: slice | None


def block_side(arithmetic: Arithmetic) -> int:
    return BLOCK_IN_SLOW_FP64 if arithmetic.dtype == F64 and arithmetic.rates.has_slow_fp64 else BLOCK


def halving(start: int, stop: int, side: int) -> Iterator[Halves]:
    """Halving again and again puts most of the arithmetic into a few large products."""
    if stop - start <= side:
        yield Halves(slice(start, stop), None)
        return
    middle = start + ceil_div(stop - start, 2 * side) * side
    yield from halving(start, middle, side)
    yield Halves(slice(start, middle), slice(middle, stop))
    yield from halving(middle, stop, side)


def length(part: slice) -> int:
    return part.stop - part.start


def strip_width(n: int, side: int) -> int:
    """Strips of so many columns cover a triangle with little waste."""
    return round_up(ceil_div(n, _STRIPS), side)


def strips(part: slice, n: int, side: int) -> Iterator[slice]:
    for start, stop in runs(length(part), strip_width(n, side)):
        yield slice(part.start + start, min(part.start + stop, part.stop))


def lower_copy(routines: Routines, a: Any, order: Order) -> Any:
    """With zeros above the diagonal, whatever `a` has there."""
    copy, n = routines.empty(a, a.shape, order), len(a)
    for strip in strips(slice(0, n), n, BLOCK):
        copy[: strip.start, strip] = 0
        copy[strip, strip] = routines.tril(a[strip, strip])
        copy[strip.stop :, strip] = a[strip.stop :, strip]
    return copy
