"""How attention's kernels cut their work on each kind of card."""

from typing import NamedTuple

MOST_WIDTH = 128  # of a head
PADDED_ROWS = 128  # the parts have whole multiples of this many rows, which every tile divides


class HeadTiles(NamedTuple):
    rows: int  # the queries, or the keys, of one program
    step: int  # how many of the others it takes at a time
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: HeadTiles
    queries: HeadTiles  # for their gradients
    keys: HeadTiles
    joins_values: bool  # whether there are registers for the keys' and the values' gradients at once


def padded_width(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


def tilings_for(capability: tuple[int, int], width: int, is_whole: bool) -> Tilings:
    """But for Hopper's, all fit 99 KiB."""
    if is_whole:
        return Tilings(_IN_FP32, _IN_FP32, _IN_FP32, joins_values=True)
    if capability[0] == 9:
        return _ON_HOPPER[width > 64]
    return _ELSEWHERE[width > 64]


_IN_FP32 = HeadTiles(32, 16, 4, 1)
# For heads of up to 64 channels, and for wider ones.
_ON_HOPPER = (
    Tilings(HeadTiles(128, 64, 8, 3), HeadTiles(128, 64, 8, 2), HeadTiles(128, 32, 8, 2), True),
    Tilings(HeadTiles(128, 64, 8, 2), HeadTiles(64, 32, 4, 2), HeadTiles(64, 32, 4, 2), False),
)
_ELSEWHERE = (
    Tilings(HeadTiles(128, 32, 4, 2), HeadTiles(64, 32, 4, 2), HeadTiles(64, 32, 4, 2), True),
    Tilings(HeadTiles(64, 32, 4, 2), HeadTiles(64, 16, 4, 2), HeadTiles(64, 16, 4, 2), False),
)
