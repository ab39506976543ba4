"""Launches that bring an operand into the form that cuBLAS reads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..dtypes import F32, DType, working_dtype
from ..precisions import Guard
from ..specs import Shape
from .launches import THREADS, Extent, Launch, launch, merged, source_name, team_size, type_name
from .views import View, ceil_div, round_up

_SIZE: DType = np.dtype(np.int64)  # as wide as `Size` in guard.cuh

_LARGEST_GUARDED_TEAM = 512
_STRIP_COLUMNS = 64
_BAND_ROWS = 256
_MOST_BANDS = 64


class Parts(NamedTuple):
    """Where the split's parts start, in bytes."""

    high: int = 0
    finite_high: int = 0  # a copy without infinities
    low: int = 0


def convert_rows(
    source: View,
    target: View,
    guard: Guard = Guard.NONE,
    exponents: View | None = None,
    parts: Parts | None = None,
) -> Launch:
    """Fill `target` from `source` and zeros. Rows of `target` must have room for whole octets."""
    views, batch = merged(FROM=source, TO=target, EXPONENTS=exponents)
    octets = ceil_div(target.columns, 8)
    if guard is Guard.NONE:
        held = 4 if source.format else 2
        team = team_size(ceil_div(octets, held), THREADS)
        tiles = ceil_div(octets, held * team)
    else:
        held = 2 if parts and not source.format and octets <= 2 * _LARGEST_GUARDED_TEAM else 4
        team, tiles = team_size(ceil_div(octets, held), _LARGEST_GUARDED_TEAM), 1
    threads = max(team, THREADS)
    return launch(
        "convert_rows",
        grid=Extent(ceil_div(math.prod(batch) * target.rows, threads // team) * tiles),
        block=Extent(threads),
        shape=(*batch, target.rows, target.columns),
        views=views,
        settings={
            "source_rows": source.rows,
            "source_columns": source.columns,
            "team_bits": team.bit_length() - 1,
            "tiles": tiles,
            **_part_settings(parts),
        },
        macros={"HELD": held, **_macros(source, target, guard, parts)},
    )


def convert_columns(
    source: View,
    target: View,
    guard: Guard,
    exponents: View,
    parts: Parts | None,
    reserve: Callable[[DType, Shape], View],
) -> list[Launch]:
    """As `convert_rows`, with a scale for each column."""
    band_rows = max(_BAND_ROWS, round_up(ceil_div(target.rows, _MOST_BANDS), _BAND_ROWS))
    bands, strips = ceil_div(target.rows, band_rows), ceil_div(target.columns, _STRIP_COLUMNS)
    sizes = reserve(_SIZE, (*source.shape[:-2], bands, source.columns))
    views, batch = merged(FROM=source, TO=target, EXPONENTS=exponents, SIZES=sizes)
    return [
        launch(
            "convert_columns",
            entry=entry,
            grid=Extent(math.prod(batch) * bands * strips),
            block=Extent(THREADS),
            shape=(*batch, bands, target.columns),
            views=views,
            settings={
                "source_rows": source.rows,
                "source_columns": source.columns,
                "rows": target.rows,
                "band_rows": band_rows,
                "strips": strips,
                **_part_settings(parts),
            },
            macros=_macros(source, target, guard, parts),
        )
        for entry in ("measure_columns", "convert_columns")
    ]


def _part_settings(parts: Parts | None) -> dict[str, int]:
    return {f"parts.{name}": offset for name, offset in (parts or Parts())._asdict().items()}


def _macros(source: View, target: View, guard: Guard, parts: Parts | None) -> dict[str, object]:
    return {
        "SOURCE": source_name(source),
        "TARGET": type_name(target.dtype),
        "VALUE": type_name(working_dtype(F32 if source.format else source.dtype)),
        "GUARD": guard.value,
        "SPLIT": int(parts is not None),
    }
