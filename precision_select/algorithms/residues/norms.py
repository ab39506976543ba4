"""Launches that find the scales and shifts of `split_f64`. See kernels/norms.cuh."""

import math
from typing import NamedTuple

import numpy as np

from ...device.launches import Extent, Launch, Reserve, launch, merged, source_name, type_name
from ...device.views import EXPONENT, View, ceil_div
from ...dtypes import DType
from .moduli import allowed_spread

# As wide as `Norm` and `Line`.
_NORM: DType = np.dtype(np.int64)
_LINE: DType = np.dtype("V16")
_STRIP_COLUMNS, _BAND_ROWS = 256, 128
# Below this many values, shorter bands make enough blocks to keep a card evenly busy.
_SMALL_OPERAND, _SHORT_BAND_ROWS = 2**25, 64
_MERGING_THREADS, _BALANCING_THREADS = 128, 1024


class OperandNorms(NamedTuple):
    """An operand with K along its rows, and what is found out about it."""

    values: View
    sign: int  # 1 for `a` and -1 for `b`, which is shifted the other way
    band_rows: int
    line_slabs: View
    k_slabs: View
    lines: View
    across: View  # a `Line` for each k

    @property
    def slab_length(self) -> int:
        return _STRIP_COLUMNS if self.values.runs_along_rows else self.band_rows

    def cut(self, start: int, stop: int) -> "OperandNorms":
        return self._replace(values=self.values.cut(-2, start, stop), lines=self.lines.cut(-1, start, stop))


def survey_bytes(k: int) -> tuple[int, int]:
    """At most, for each line of a large operand, and once for a matrix."""
    return k // 10 + 32, 32 * k + 2048


def reserve_survey(values: View, sign: int, reserve: Reserve) -> OperandNorms:
    *batch, lines, k = values.shape
    band_rows = _SHORT_BAND_ROWS if math.prod(values.shape) < _SMALL_OPERAND else _BAND_ROWS
    along_k, along_lines = (_STRIP_COLUMNS, band_rows) if values.runs_along_rows else (band_rows, _STRIP_COLUMNS)
    return OperandNorms(
        values,
        sign,
        band_rows,
        line_slabs=reserve(_NORM, (*batch, ceil_div(k, along_k), lines)),
        k_slabs=reserve(_NORM, (*batch, ceil_div(lines, along_lines), k)),
        lines=reserve(_LINE, (*batch, 1, lines)),
        across=reserve(_LINE, (*batch, 1, k)),
    )


def reserve_shifts(values: View, reserve: Reserve) -> View:
    return reserve(EXPONENT, (*values.shape[:-2], 1, 1 + values.columns))


def find_scales(a: OperandNorms, b: OperandNorms, shifts: View, limit: float, value: DType) -> list[Launch]:
    """They fill `shifts`, and both operands' `lines`. `limit` is on a line's scaled norm."""
    return [
        *(_survey(x, shifts, value, is_balanced=False) for x in (b, a)),
        _merge(a.k_slabs, b.k_slabs, a.across, b.across, limit),
        _balance(a.across, b.across, shifts),
        *(_survey(x, shifts, value, is_balanced=True) for x in (a, b)),
        _merge(a.line_slabs, b.line_slabs, a.lines, b.lines, limit),
    ]


def _survey(operand: OperandNorms, shifts: View, value: DType, is_balanced: bool) -> Launch:
    source, of_rows, of_columns = operand.values, operand.line_slabs, operand.k_slabs
    if not (along_rows := source.runs_along_rows):
        source, of_rows, of_columns = source.T, of_columns, of_rows
    views, batch = merged(FROM=source, OF_ROWS=of_rows, OF_COLUMNS=of_columns, SHIFTS=shifts)
    strips, bands = of_rows.rows, of_columns.rows
    return launch(
        "survey_norms",
        grid=Extent(math.prod(batch) * bands * strips),
        shape=(*batch, bands, source.columns),
        views=views,
        settings={"rows": source.rows, "band_rows": operand.band_rows, "strips": strips, "sign": operand.sign},
        macros={
            "SOURCE": source_name(source),
            "VALUE": type_name(value),
            "ALONG_ROWS": int(along_rows),
            "BALANCED": int(is_balanced),
        },
    )


def _merge(a_slabs: View, b_slabs: View, a_lines: View, b_lines: View, limit: float) -> Launch:
    views, batch = merged(A_SLABS=a_slabs, B_SLABS=b_slabs, A_LINES=a_lines, B_LINES=b_lines)
    lines, (fraction, exponent) = max(a_lines.columns, b_lines.columns), math.frexp(limit**2)
    return launch(
        "merge_norms",
        grid=Extent(ceil_div(math.prod(batch) * lines, _MERGING_THREADS), 2),
        block=Extent(_MERGING_THREADS),
        shape=(*batch, lines, 1),
        views=views,
        settings={
            "a_slabs": a_slabs.rows,
            "b_slabs": b_slabs.rows,
            "a_lines": a_lines.columns,
            "b_lines": b_lines.columns,
            "limit_squares": int(fraction * 2**23),
            "limit_exponent": exponent,
        },
        macros={},
    )


def _balance(of_a: View, of_b: View, shifts: View) -> Launch:
    views, batch = merged(OF_A=of_a, OF_B=of_b, SHIFTS=shifts)
    threads = _BALANCING_THREADS if of_a.columns >= _BALANCING_THREADS else 64
    return launch(
        "balance_norms",
        grid=Extent(math.prod(batch)),
        block=Extent(threads),
        shape=(*batch, 1, of_a.columns),
        views=views,
        settings={"spread_squared": int(allowed_spread(of_a.columns) ** 2)},
        macros={"THREADS": threads},
    )
