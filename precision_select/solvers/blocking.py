"""The order in which a triangular matrix's blocks are worked through."""

from collections.abc import Iterator
from typing import NamedTuple

from ..device.views import ceil_div, round_up, runs

_STRIPS = 8


class Halves(NamedTuple):
    """A step: take the products of `done` off `rest`. Without a `rest`, work on the block `done`."""

    done: slice
    rest: slice | None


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
