"""How the kernels of short sums cut a product on each kind of card."""

import math
from enum import IntEnum
from typing import NamedTuple

from ...device.views import ceil_div

# The longest slice of K, in real terms. The cross terms' one long sum then loses under 1e-7, even on constant data.
LONGEST_SLICE = 16384
SLICE_UNIT = 64  # a multiple of every step
RESIDENT = 2  # programs on one multiprocessor
_SLICE_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 18, 22, 29, 33, 44, 66, 88, 132, 264)
_SHORTEST_SLICE, _MANY_WAVES = 256, 4
_LEAST_LARGE_TERMS, _LEAST_LARGE_ROWS = 2560, 512
# In terms along K of one program: starting and storing a tile; the pass that adds slices; and its share for a wave.
_TILE_OVERHEAD, _ADDING_LAUNCH, _ADDING = 128, 256, 192


class Form(IntEnum):
    """How the operands are stored. See kernels/split_lines.cu."""

    HALVES = 0
    THIRDS = 1
    WHOLE = 2


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int  # the terms of one short sum
    stages: int
    cross: str  # how the cross terms are summed: "long", "short" or "fp16"
    warps: int = 4

    def for_form(self, form: Form, rows: int = 0, terms: int = 0) -> "Tiles":
        """For so many rows, and slices of so many terms. A tile covers one or two of the certificate's."""
        if form is not Form.HALVES:
            return self._replace(step=32 if form is Form.THIRDS else 16, stages=3, cross="")
        # One large program reads less than two small ones, but nothing hides its start and its end.
        is_large = self.cross == "long" and terms >= _LEAST_LARGE_TERMS and rows >= _LEAST_LARGE_ROWS
        return self._replace(rows=2 * self.rows, stages=3, warps=2 * self.warps) if is_large else self

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns)


def tiling_for(capability: tuple[int, int], sums_cross_in_fp16: bool) -> Tiles:
    """Two programs fit a multiprocessor, so that one multiplies while the other promotes its sums or stores them."""
    if capability[0] == 9 and not sums_cross_in_fp16:
        return Tiles(64, 128, 64, 2, "long")
    return Tiles(128, 64, 32, 3, "fp16" if sums_cross_in_fp16 else "short")  # 48 KiB


def slices_for(tiles: int, terms: int, multiprocessors: int) -> int:
    """The number of slices of K, which give a small result enough programs to fill the card."""
    least, places = ceil_div(terms, LONGEST_SLICE), RESIDENT * multiprocessors
    if tiles >= _MANY_WAVES * places:
        return least
    tiles = int(tiles)

    def time(slices: int) -> float:
        waves = tiles * slices / places
        # A program that has its multiprocessor to itself is faster, but not twice as fast.
        turns = math.floor(waves) + (0 if waves % 1 == 0 else 0.65 if waves % 1 <= 0.5 else 1)
        return turns * (terms / slices + _TILE_OVERHEAD) + (_ADDING_LAUNCH + _ADDING * waves) * (slices > 1)

    return min([least, *(x for x in _SLICE_COUNTS if least < x <= terms // _SHORTEST_SLICE)], key=time)
