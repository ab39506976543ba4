"""The launch that mends what a TF32 GEMM's rounding made infinite."""

import math

from ...device.launches import THREADS, Extent, Launch, Reserve, launch, merged, type_name
from ...device.views import View, ceil_div, round_up
from ...dtypes import F64

_TILE = 64
# Larger regions and groups mean a shorter look at the result, but fewer blocks for the repair.
# Regions are wide, as a row is cheaper to look at than a column.
_REGIONS = ((128, 2048), (64, 2048), (64, 1024), (64, 512), (64, 256), (64, 128))
_GROUP_BITS = (6, 5, 4, 3, 2, 1)
_LEAST_BLOCKS = 128
# With fewer tiles and a longer K than these, a repair would leave most of the card idle for too long.
_FEW_TILES, _LONG_K = 64, 4096
_SHORTEST_SLICE = 1024


def repair_tf32(
    a: View, b: View, out: View, alpha: bool, c: View | None, bias: View | None, reserve: Reserve
) -> Launch:
    """The launch that follows a TF32 GEMM with these arguments, which all have one type."""
    if not out.runs_along_rows:
        a, b, out, c, bias = b.T, a.T, out.T, c and c.T, bias and bias.T
    m, n, k = out.rows, out.columns, a.columns

    def count(rows: int, columns: int) -> int:
        return math.prod(out.shape[:-2]) * ceil_div(m, rows) * ceil_div(n, columns)

    fitting = (region for region in _REGIONS if n > region[1] // 2 and count(*region) >= _LEAST_BLOCKS)
    rows, columns = next(fitting, (_TILE, _TILE))
    regions = count(rows, columns)
    group_bits = next((bits for bits in _GROUP_BITS if regions >= 2 * _LEAST_BLOCKS << bits), 0)
    slice_length = k
    if k > _LONG_K and regions < min(_FEW_TILES, _LEAST_BLOCKS):
        slice_length = max(round_up(ceil_div(k, THREADS // regions), 32), _SHORTEST_SLICE)
    slices = ceil_div(k, slice_length)

    def flat(view: View) -> View:
        return view.broadcast((*out.shape[:-2], *view.shape))

    views, batch = merged(
        A=a,
        B=b,
        OUT=out,
        C=c,
        BIAS=bias,
        PARTIALS=flat(reserve(out.dtype, (regions * slices, _TILE * _TILE))) if slices > 1 else None,
        DONE=flat(reserve(F64, (regions, slices))) if slices > 1 else None,
    )
    return launch(
        "repair_tf32",
        grid=Extent(ceil_div(regions, 1 << group_bits), slices),
        shape=(*batch, ceil_div(m, rows) * ceil_div(n, columns), 1),
        views=views,
        settings={
            "m": m,
            "n": n,
            "k": k,
            "region_rows": rows,
            "region_columns": columns,
            "regions_across": ceil_div(n, columns),
            "group_bits": group_bits,
            "slice_length": slice_length,
        },
        macros={
            "TYPE": type_name(out.dtype),
            "ALPHA": int(alpha),
            "HAS_C": int(c is not None),
            "HAS_BIAS": int(bias is not None),
            "SLICED": int(slices > 1),
        },
    )
