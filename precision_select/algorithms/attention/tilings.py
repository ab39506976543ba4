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


def tilings_for(capability: tuple[int, int], width: int, is_whole: bool, has_mask_tiles: bool) -> Tilings:
    """But for Hopper's, all fit 99 KiB."""
    if is_whole:
        return Tilings(_IN_FP32, _IN_FP32, _IN_FP32, joins_values=True)
    tilings = (_ON_HOPPER if capability[0] == 9 else _ELSEWHERE)[width > 64]
    # A mask's tiles take shared memory too.
    return tilings._replace(forward=tilings.forward._replace(step=32)) if has_mask_tiles else tilings


_IN_FP32 = HeadTiles(32, 16, 4, 1)
# For heads of up to 64 channels, and for wider ones.
_ON_HOPPER = (
    Tilings(HeadTiles(64, 32, 4, 3), HeadTiles(128, 32, 8, 3), HeadTiles(64, 64, 4, 2), True),
    Tilings(HeadTiles(128, 64, 8, 2), HeadTiles(128, 32, 8, 2), HeadTiles(128, 32, 8, 2), False),
)
_ELSEWHERE = (
    Tilings(HeadTiles(128, 32, 4, 2), HeadTiles(64, 32, 4, 2), HeadTiles(64, 32, 4, 2), True),
    Tilings(HeadTiles(64, 32, 4, 2), HeadTiles(64, 16, 4, 2), HeadTiles(64, 16, 4, 2), False),
)
