"""Launches that find out whether, and how, two operands should be balanced along K. See kernels/balance.cuh."""

import math
from typing import NamedTuple

from ...device.launches import THREADS, Extent, Launch, launch, merged, team_size, type_name
from ...device.views import View, ceil_div
from ...dtypes import working_dtype

_BAND_LINES = 128
# A thread looks at several columns of a long row, or starting the blocks would take longer than their work.
_LONG_ROW, _PER_THREAD = 2**16, 16


class Balance(NamedTuple):
    """Each view has the product's batch shape; the levels have a row for each matrix."""

    a_levels: View
    b_levels: View
    missing: View  # two 64-bit counts
    full_exponent: int  # a scaled value keeps all its bits from about this power of two up
    further_shift: int = 0  # of each k that misses any


class BalancingPass(NamedTuple):
    """A conversion's part in balancing."""

    balance: Balance
    is_b: bool
    redoes: bool  # it is the second conversion, which only runs where the survey found balancing needed


def survey_levels(a: View, b: View, a_exponents: View, b_exponents: View, balance: Balance) -> Launch:
    """Both operands have K along their rows."""
    views, batch = merged(
        A=a,
        B=b,
        A_EXPONENTS=a_exponents,
        B_EXPONENTS=b_exponents,
        A_LEVELS=balance.a_levels,
        B_LEVELS=balance.b_levels,
        MISSING=balance.missing,
    )
    a_bands, b_bands = ceil_div(a.rows, _BAND_LINES), ceil_div(b.rows, _BAND_LINES)
    bands, team = max(a_bands, b_bands), team_size(a.columns, THREADS)
    per_thread = _PER_THREAD if a.columns > _LONG_ROW else 1
    tiles = ceil_div(a.columns, team * per_thread)
    return launch(
        "survey_levels",
        grid=Extent(ceil_div(math.prod(batch) * bands, THREADS // team) * tiles, 2),
        shape=(*batch, bands, a.columns),
        views=views,
        settings={
            "a_lines": a.rows,
            "b_lines": b.rows,
            "a_bands": a_bands,
            "b_bands": b_bands,
            "team_bits": team.bit_length() - 1,
            "tiles": tiles,
        },
        macros={
            "A_TYPE": type_name(a.dtype),
            "B_TYPE": type_name(b.dtype),
            "A_VALUE": type_name(working_dtype(a.dtype)),
            "B_VALUE": type_name(working_dtype(b.dtype)),
            "FULL_EXPONENT": balance.full_exponent,
            "FURTHER_SHIFT": balance.further_shift,
            "BAND": _BAND_LINES,
            "PER_THREAD": per_thread,
        },
    )
