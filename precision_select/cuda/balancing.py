"""Launches that find out whether, and how, two operands should be balanced along K. See kernels/balance.cuh."""

import math
from typing import NamedTuple

from ..dtypes import working_dtype
from .launches import THREADS, Extent, Launch, launch, merged, team_size, type_name
from .views import VECTOR_BYTES, View, ceil_div

_BAND_LINES = 128
_MOST_CLEARING_BLOCKS = 2048


class Balance(NamedTuple):
    """Each view has the product's batch shape; the levels have a row for each matrix."""

    a_levels: View
    b_levels: View
    missing: View  # two 64-bit counts


def clear(start: View, size: int) -> Launch:
    """Zero this many bytes, in whole vectors."""
    words = ceil_div(size, VECTOR_BYTES)
    return launch(
        "clear",
        grid=Extent(min(ceil_div(words, THREADS), _MOST_CLEARING_BLOCKS)),
        block=Extent(THREADS),
        shape=(1, 1),
        views={"OUT": start.first_matrix()},
        settings={"words": words},
        macros={},
    )


def survey_levels(
    a: View, b: View, a_exponents: View, b_exponents: View, balance: Balance, full_exponent: int
) -> Launch:
    """Both operands have K along their rows. A scaled value keeps all its bits from about 2^full_exponent up."""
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
    tiles = ceil_div(a.columns, team)
    return launch(
        "survey_levels",
        grid=Extent(ceil_div(math.prod(batch) * bands, THREADS // team) * tiles, 2),
        block=Extent(THREADS),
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
            "FULL_EXPONENT": full_exponent,
        },
    )
