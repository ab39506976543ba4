"""Launches that find what to take off two operands' lines before they are rounded. See kernels/centring.cuh."""

import math
from typing import NamedTuple

import numpy as np

from ...device.launches import THREADS, Extent, Launch, Reserve, launch, merged, source_name, type_name
from ...device.views import TERMS, View, ceil_div, round_up
from ...dtypes import F32, I32, DType
from ...precisions import Traits
from ...specs import Shape

SAMPLED = 64
TAIL_LENGTH = 16  # BF16 values that follow a line along K, and hold its terms
# As wide as `Heading` and `Measures`.
_HEADING: DType = np.dtype("V8")
_MEASURES: DType = np.dtype("V32")
_MOST_TURNS = 32  # of a thread along a sampled line; a longer one is sketched in part
_MOST_SHARES = 128
_WANTED_BLOCKS, _MOST_SLICES = 128, 128


class Centres(NamedTuple):
    """Of one operand. Each view has the product's batch shape and one row."""

    factors: View
    direction: View
    terms: View | None  # None where they follow the line along K


def find_centres(
    a: View, b: View | None, traits: Traits, tails: tuple[View, View] | None, reserve: Reserve
) -> tuple[list[Launch], Centres, Centres]:
    """The operands have K along their rows, and one batch shape. `b` is None where it is `a` again."""
    sides, b = (1, a) if b is None else (2, b)
    batch, k = a.shape[:-2], a.columns
    # A matrix that several of the other operand's share can have only one dot product for each line.
    own = tuple(map(min, a.without_repeats().shape[:-2], b.without_repeats().shape[:-2]))

    def for_both(dtype: DType, matrices: Shape, length: int) -> View:
        return reserve(dtype, (*matrices, sides, length)).broadcast((*batch, 2, length))

    def for_lines(x: View, dtype: DType) -> View:
        length = round_up(x.rows, 64)
        return reserve(dtype, (*x.without_repeats().shape[:-2], 1, length)).broadcast((*batch, 1, length))

    sketches, directions = for_both(F32, own, SAMPLED**2), for_both(F32, own, round_up(k, SAMPLED))
    headings = for_both(_HEADING, own, 1)
    found = [
        Centres(for_lines(x, F32), directions.cut(-2, side, side + 1), None if tails else for_lines(x, TERMS))
        for side, x in enumerate((a, b)[:sides])
    ]
    of_a, of_b = cuts = [_Cuts.of(x) for x in (a, b)]
    partials = counters = None
    if max(of_a.slices, of_b.slices) > 1:
        cut = [x for x in cuts if x.slices > 1]
        partials = for_both(_MEASURES, batch, max(x.tiles * x.slices * x.lines for x in cut))
        counters = for_both(I32, batch, max(x.tiles for x in cut))

    views, merged_batch = merged(
        A=a,
        B=b,
        DIRECTIONS=directions,
        HEADINGS=headings,
        A_FACTORS=found[0].factors,
        B_FACTORS=found[-1].factors,
        A_TERMS=found[0].terms,
        B_TERMS=found[-1].terms,
        A_TAIL=tails and tails[0],
        B_TAIL=tails and tails[1],
        PARTIALS=partials,
        COUNTERS=counters,
    )
    blocks = max(x.tiles * x.slices for x in cuts)
    measures = [
        launch(
            "measure_lines",
            grid=Extent(math.prod(batch) * blocks, sides),
            shape=(*merged_batch, blocks, 1),
            views=views,
            settings={
                "a_lines": a.rows,
                "b_lines": b.rows,
                "k": k,
                "a_slices": of_a.slices,
                "b_slices": of_b.slices,
                "a_slice_length": of_a.slice_length,
                "b_slice_length": of_b.slice_length,
            },
            macros={
                **{f"{name}_SOURCE": source_name(x if x.runs_along_rows else x.T) for name, x in (("A", a), ("B", b))},
                **{f"{name}_ALONG_K": int(x.runs_along_rows) for name, x in (("A", a), ("B", b))},
                "RAGGED": _is_ragged(a) + 2 * _is_ragged(b),
                "EXACT_BITS": traits.input_bits,
                "HAS_TAILS": int(tails is not None),
                "SYMMETRIC": int(sides == 1),
                "AGAIN": again,
            },
        )
        for again in (0, 1)
    ]
    sampled = (x._replace(shape=(*own, *x.shape[-2:])) for x in (a, b, sketches, directions, headings))
    return [*_sampling(sides, counters, *sampled), *measures], found[0], found[-1]


def _is_ragged(x: View) -> bool:
    """Whether some of the octets that lie side by side in memory cannot be loaded whole."""
    rows = x if x.runs_along_rows else x.T
    return not rows.allows_vectors() or rows.columns % 8 != 0


class _Cuts(NamedTuple):
    """How `measure_lines` shares out an operand: tiles of so many lines, by slices of K."""

    lines: int
    tiles: int
    slices: int
    slice_length: int

    @classmethod
    def of(cls, x: View) -> "_Cuts":
        lines, shortest = (32, 512) if x.runs_along_rows else (64, 256)
        tiles = ceil_div(x.rows, lines)
        slices = 1
        while slices < _MOST_SLICES and slices * tiles * math.prod(x.shape[:-2]) < _WANTED_BLOCKS:
            slices *= 2
        length = round_up(ceil_div(x.columns, slices), shortest)
        return cls(lines, tiles, ceil_div(x.columns, length), length)


def _sampling(
    sides: int, counters: View | None, a: View, b: View, sketches: View, directions: View, headings: View
) -> list[Launch]:
    k, lines = a.columns, {"a_lines": a.rows, "b_lines": b.rows}
    types = {"A_TYPE": type_name(a.dtype), "B_TYPE": type_name(b.dtype)}
    team = THREADS if k > THREADS else SAMPLED
    turns = min(ceil_div(k, team), _MOST_TURNS)
    cleared = counters and math.prod(counters.shape[:-2]) * sides * counters.columns
    views, batch = merged(
        A=a,
        B=b,
        SKETCHES=sketches,
        COUNTERS=counters and counters.first_matrix().broadcast((*a.shape[:-2], 2, counters.columns)),
    )
    sketch = launch(
        "sketch_lines",
        grid=Extent(math.prod(batch) * SAMPLED // (THREADS // team), sides),
        shape=(*batch, SAMPLED, k),
        views=views,
        settings={
            **lines,
            "team_bits": team.bit_length() - 1,
            "turns": turns,
            "spacing": round_up(ceil_div(k, turns), team),
            "counters": cleared or 0,
        },
        macros=types,
    )
    views, batch = merged(A=a, B=b, SKETCHES=sketches, DIRECTIONS=directions, HEADINGS=headings)
    shares = min(ceil_div(k, SAMPLED), ceil_div(_MOST_SHARES, math.prod(batch)))
    find = launch(
        "find_directions",
        grid=Extent(math.prod(batch) * shares, sides),
        shape=(*batch, shares, directions.columns),
        views=views,
        settings={**lines, "k": k},
        macros=types,
    )
    return [sketch, find]
