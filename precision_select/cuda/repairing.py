"""Launches that mend what a TF32 GEMM's rounding made infinite."""

import math

from .launches import THREADS, Extent, Launch, Reserve, launch, merged, type_name
from .views import View, ceil_div, round_up

_TILE = 64
# Larger regions and groups mean a shorter look at the result, but fewer blocks for the repair.
_REGIONS, _LEAST_BLOCKS = (256, 128), 512
_GROUP_BITS = (6, 5, 4, 3, 2, 1)
# With fewer tiles and a longer K than these, a repair would leave most of the card idle for too long.
_FEW_TILES, _LONG_K = 64, 4096
_SLICED_BLOCKS, _SHORTEST_SLICE = 256, 1024


def repair_tf32(
    a: View, b: View, out: View, alpha: bool, c: View | None, bias: View | None, reserve: Reserve
) -> list[Launch]:
    """After a GEMM with these arguments, all of one type."""
    m, n, k = out.rows, out.columns, a.columns

    def regions(side: int) -> int:
        return math.prod(out.shape[:-2]) * ceil_div(m, side) * ceil_div(n, side)

    region = next((side for side in _REGIONS if max(m, n) > side // 2 and regions(side) >= _LEAST_BLOCKS), _TILE)
    group_bits = next((bits for bits in _GROUP_BITS if regions(region) >= _LEAST_BLOCKS << bits), 0)
    slice_length = k
    if k > _LONG_K and regions(region) < _FEW_TILES:
        slice_length = max(round_up(ceil_div(k, _SLICED_BLOCKS // regions(region)), 32), _SHORTEST_SLICE)
    slices = ceil_div(k, slice_length)
    partials = reserve(out.dtype, (*out.shape[:-2], slices * m, n)) if slices > 1 else None
    views, batch = merged(A=a, B=b, OUT=out, C=c, BIAS=bias, PARTIALS=partials)
    return [
        launch(
            "repair_tf32",
            grid=Extent(ceil_div(regions(region), 1 << group_bits), slices if multiplies else 1),
            block=Extent(THREADS),
            shape=(*batch, ceil_div(m, region) * ceil_div(n, region), 1),
            views=views,
            settings={
                "m": m,
                "n": n,
                "k": k,
                "region": region,
                "regions_across": ceil_div(n, region),
                "group_bits": group_bits,
                "slices": slices,
                "slice_length": slice_length,
            },
            macros={
                "TYPE": type_name(out.dtype),
                "ALPHA": int(alpha),
                "HAS_C": int(c is not None),
                "HAS_BIAS": int(bias is not None),
                "MULTIPLIES": multiplies,
                "STORES": stores,
            },
        )
        for multiplies, stores in (((1, 0), (0, 1)) if partials else ((1, 1),))
    ]
