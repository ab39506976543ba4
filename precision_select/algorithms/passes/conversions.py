"""Launches that bring an operand into the form that cuBLAS reads."""

import math
from typing import NamedTuple

import numpy as np

from ...device.launches import THREADS, Extent, Launch, Reserve, launch, merged, source_name, team_size, type_name
from ...device.views import View, ceil_div, round_up
from ...dtypes import C64, F32, DType, working_dtype
from ...precisions import Guard
from .balancing import BalancingPass

_SIZE: DType = np.dtype(np.int64)  # as wide as `Size` in guard.cuh

_BALANCE_VIEWS = ("A_LEVELS", "B_LEVELS", "MISSING")

_LARGEST_GUARDED_TEAM = 512
_LEAST_PACKED_OCTETS = 256
_WIDEST_STRIP = 64
_BAND_ROWS = 256
_MOST_BANDS = 64
# Few lines that are long are cut, so that they still make about this many blocks.
_WANTED_BLOCKS = 1024
_LONG_ROW, _FEW_ROWS, _MOST_TILES = 16384, 256, 256


class Parts(NamedTuple):
    """Where the split's parts start, in bytes."""

    high: int = 0
    finite_high: int = 0  # a copy without infinities
    low: int = 0


class Embedding(NamedTuple):
    """Complex values stored as reals, so that a real GEMM gives the result's parts side by side.

    Along K, `a` has (re, im) for each value. `b` has (re, -im) for one column of the result and (im, re) for the next.
    """

    form: str  # as guard.cuh names it, by the operand and by whether K runs along the rows or down the columns
    twin: int  # bytes to the second of the two rows that one row becomes


class TargetLayout(NamedTuple):
    """How the converted values are laid out, where they are not a plain copy."""

    parts: Parts | None = None
    embedding: Embedding | None = None
    # A factor for each row and one for each column, whose products are taken off first. Each is a view of one row.
    centring: tuple[View, View] | None = None


PLAIN_COPY = TargetLayout()


def convert_rows(
    source: View,
    target: View,
    guard: Guard = Guard.NONE,
    exponents: View | None = None,
    layout: TargetLayout = PLAIN_COPY,
    balancing: BalancingPass | None = None,
) -> Launch:
    """Fill `target` from `source` and zeros. Rows of `target` must have room for whole octets."""
    views, batch = merged(FROM=source, TO=target, EXPONENTS=exponents, **_further_views(source, layout, balancing))
    octets = ceil_div(target.columns, 8)
    if guard is Guard.NONE:
        held = 4 if source.format else 1 if layout.embedding else 2
        team = team_size(ceil_div(octets, held), THREADS)
        tiles = ceil_div(octets, held * team)
    else:
        is_light = layout.embedding or (layout.parts and octets <= 2 * _LARGEST_GUARDED_TEAM)
        is_whole = source.allows_vectors() and source.columns % 8 == 0 and not source.folding
        is_packed = source.dtype.itemsize == 2 and is_whole and layout == PLAIN_COPY and octets >= _LEAST_PACKED_OCTETS
        held = 8 if is_packed else 2 if is_light and not source.format else 4
        team, tiles = team_size(ceil_div(octets, held), _LARGEST_GUARDED_TEAM), 1
    threads = max(team, THREADS)
    return launch(
        "convert_rows",
        grid=Extent(ceil_div(math.prod(batch) * target.rows, threads // team) * tiles),
        block=Extent(threads),
        shape=(*batch, target.rows, target.columns),
        views=views,
        settings={**_row_settings(source, team, tiles), **_settings(layout, balancing)},
        macros={
            "HELD": held,
            "PACKED": int(held == 8),
            "BLOCK": threads,
            "FITS": int(octets <= held * team * tiles),
            **_macros(source, target, guard, layout, balancing),
        },
    )


def convert_guarded_rows(
    source: View,
    target: View,
    guard: Guard,
    exponents: View,
    layout: TargetLayout,
    reserve: Reserve,
    balancing: BalancingPass | None = None,
) -> list[Launch]:
    """As `convert_rows`, also where the rows are few and long, or are converted again to balance them."""
    is_cut = target.columns > _LONG_ROW and math.prod(target.shape[:-1]) < _FEW_ROWS
    if not (is_cut or (balancing and balancing.redoes)):
        return [convert_rows(source, target, guard, exponents, layout, balancing)]
    tile_columns = round_up(ceil_div(target.columns, _MOST_TILES), _LONG_ROW) if is_cut else target.columns
    tiles, team = ceil_div(target.columns, tile_columns), team_size(ceil_div(tile_columns, 128), THREADS)
    sizes = reserve(_SIZE, (*source.shape[:-1], tiles)) if is_cut else None
    views, batch = merged(
        FROM=source, TO=target, EXPONENTS=exponents, SIZES=sizes, **_further_views(source, layout, balancing)
    )
    return [
        launch(
            "rescale_rows",
            grid=Extent(ceil_div(math.prod(batch) * target.rows, THREADS // team) * tiles),
            shape=(*batch, target.rows, target.columns),
            views=views,
            settings={
                **_row_settings(source, team, tiles),
                "tile_columns": tile_columns,
                **_settings(layout, balancing),
            },
            macros={"MEASURES": measures, "CONVERTS": converts, **_macros(source, target, guard, layout, balancing)},
        )
        for measures, converts in (((1, 0), (0, 1)) if is_cut else ((1, 1),))
    ]


def convert_guarded_columns(
    source: View,
    target: View,
    guard: Guard,
    exponents: View,
    layout: TargetLayout,
    reserve: Reserve,
    balancing: BalancingPass | None = None,
) -> list[Launch]:
    """As `convert_guarded_rows`, with a scale for each column."""
    strip = 8 * team_size(ceil_div(target.columns, 8), _WIDEST_STRIP // 8)
    strips = ceil_div(target.columns, strip)
    most_bands = max(_MOST_BANDS, _WANTED_BLOCKS // (math.prod(source.shape[:-2]) * strips))
    band_rows = round_up(ceil_div(target.rows, most_bands), _BAND_ROWS * _WIDEST_STRIP // strip)
    bands = ceil_div(target.rows, band_rows)
    sizes = reserve(_SIZE, (*source.shape[:-2], bands, source.columns))
    views, batch = merged(
        FROM=source, TO=target, EXPONENTS=exponents, SIZES=sizes, **_further_views(source, layout, balancing)
    )
    return [
        launch(
            "convert_columns",
            entry=entry,
            grid=Extent(math.prod(batch) * bands * strips),
            shape=(*batch, bands, target.columns),
            views=views,
            settings={
                "source_rows": source.rows,
                "source_columns": source.columns,
                "rows": target.rows,
                "band_rows": band_rows,
                "strips": strips,
                **_settings(layout, balancing),
            },
            macros={"STRIP": strip, **_macros(source, target, guard, layout, balancing)},
        )
        for entry in ("measure_columns", "convert_columns")
    ]


def _further_views(source: View, layout: TargetLayout, balancing: BalancingPass | None) -> dict[str, View | None]:
    """Each with the source's batch shape. Only the rows' factors differ from row to row."""

    def fitted(view: View, row_step: int = 0) -> View:
        return view._replace(shape=(*source.shape[:-2], 1, 1), strides=(*view.strides[:-2], row_step, 0))

    levels = [*map(fitted, balancing.balance[:3])] if balancing else [None] * 3
    of_rows, of_columns = layout.centring or (None, None)
    return {
        **dict(zip(_BALANCE_VIEWS, levels, strict=True)),
        "ROW_FACTORS": of_rows and fitted(of_rows, F32.itemsize),
        "COLUMN_FACTORS": of_columns and fitted(of_columns),
    }


def _row_settings(source: View, team: int, tiles: int) -> dict[str, int]:
    sizes = {"source_rows": source.rows, "source_columns": source.columns}
    return {**sizes, "team_bits": team.bit_length() - 1, "tiles": tiles}


def _settings(layout: TargetLayout, balancing: BalancingPass | None) -> dict[str, int]:
    offsets = {f"parts.{name}": offset for name, offset in (layout.parts or Parts())._asdict().items()}
    return {
        "side": int(bool(balancing and balancing.is_b)),
        **offsets,
        "parts.twin": layout.embedding.twin if layout.embedding else 0,
    }


def _macros(
    source: View, target: View, guard: Guard, layout: TargetLayout, balancing: BalancingPass | None
) -> dict[str, object]:
    return {
        "SOURCE": source_name(source),
        "TARGET": type_name(target.dtype),
        "VALUE": type_name(working_dtype(F32 if source.format else source.dtype, *[C64] * bool(layout.embedding))),
        "EMBEDDING": layout.embedding.form if layout.embedding else "AS_THEY_ARE",
        "GUARD": guard.value,
        "CENTRED": int(layout.centring is not None),
        "SPLIT": int(layout.parts is not None),
        "BALANCE": "IGNORES" if balancing is None else "REDOES" if balancing.redoes else "STARTS_LEVELS",
        "FULL_EXPONENT": balancing.balance.full_exponent if balancing else 0,
        "FURTHER_SHIFT": balancing.balance.further_shift if balancing else 0,
    }
