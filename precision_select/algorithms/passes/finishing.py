"""The launches that turn sums into a result."""

import math
from collections.abc import Sequence

from ...device.launches import THREADS, Extent, Launch, launch, merged, team_size, type_name
from ...device.views import EXPONENT, TERMS, View, ceil_div
from ...dtypes import working_dtype

_FINISHED_PER_THREAD = 8
_MOST_UNROLLED_PIECES = 4


def finish(
    out: View,
    pieces: Sequence[View] = (),
    *,
    carry: View | None = None,
    row_exponents: View | None = None,
    column_exponents: View | None = None,
    row_terms: View | None = None,
    column_terms: View | None = None,
    alpha: bool = False,
    c: View | None = None,
    bias: View | None = None,
) -> Launch:
    """Sum, unscale and store. The pieces must be alike and evenly spaced; all views broadcast to `out`."""
    turned, has_more = not out.runs_along_rows, any((carry, row_exponents, column_exponents, alpha, c, bias))

    def fitted(view: View | None) -> View | None:
        return view and (view.broadcast(out.shape).T if turned else view.broadcast(out.shape))

    views, batch = merged(
        OUT=fitted(out),
        PIECE=fitted(pieces[0] if pieces else None),
        CARRY=fitted(carry),
        ROW_EXPONENTS=fitted(column_exponents if turned else row_exponents),
        COLUMN_EXPONENTS=fitted(row_exponents if turned else column_exponents),
        C=fitted(c),
        BIAS=fitted(bias),
        ROW_TERMS=fitted(column_terms if turned else row_terms),
        COLUMN_TERMS=fitted(row_terms if turned else column_terms),
    )
    rows, columns = (out.T if turned else out).shape[-2:]
    given = list(views.values())
    vectors = sum(1 << i for i, view in enumerate(given) if view and view.allows_vectors(4 * view.dtype.itemsize))
    team = team_size(ceil_div(columns, _FINISHED_PER_THREAD), THREADS)
    tiles = ceil_div(columns, _FINISHED_PER_THREAD * team)
    return launch(
        "finish",
        grid=Extent(ceil_div(math.prod(batch) * rows, THREADS // team) * tiles),
        shape=(*batch, rows, columns),
        views=views,
        settings={
            "team_bits": team.bit_length() - 1,
            "tiles": tiles,
            "piece_stride": pieces[1].offset - pieces[0].offset if len(pieces) > 1 else 0,
            "pieces": len(pieces),
        },
        macros={
            "VALUE": type_name(
                working_dtype(*(view.dtype for view in given if view and view.dtype not in (EXPONENT, TERMS)))
            ),
            "PIECES": len(pieces) if len(pieces) <= _MOST_UNROLLED_PIECES else -1,
            "ALPHA": int(alpha),
            "ONLY_TERMS": int(bool(row_terms) and not has_more and list(pieces) == [out]),
            "VECTORS": vectors if vectors & 1 and columns % 4 == 0 else 0,
            "PER_THREAD": _FINISHED_PER_THREAD,
            **{f"{name}_TYPE": type_name(view.dtype) if view else "Absent" for name, view in views.items()},
        },
    )


def mirror(out: View, terms: View | None = None) -> Launch:
    """Complete a symmetric result from its lower triangle, to which a row of the lines' `terms` is added first."""
    views, batch = merged(OUT=out, TERMS=terms)
    side = 64 if out.dtype.itemsize <= 4 else 32
    tiles = ceil_div(out.rows, side) * (ceil_div(out.rows, side) + 1) // 2
    return launch(
        "mirror",
        grid=Extent(math.prod(batch) * tiles),
        shape=(*batch, tiles, 1),
        views=views,
        settings={"n": out.rows},
        macros={"TYPE": type_name(out.dtype), "SIDE": side, "CENTRED": int(terms is not None)},
    )
