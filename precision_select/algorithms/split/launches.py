"""The launches of `split_tf32`: a product that splits its operands as it goes, and a split for cuBLAS to multiply."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...device.launches import THREADS, Extent, Launch, launch, merged, team_size, type_name
from ...device.views import View, ceil_div
from ...dtypes import DType, is_complex
from ..passes.centring import Centres

_THREADS, _STEP, _STAGES = 128, 16, 4


class SplitTiling(NamedTuple):
    rows: int
    columns: int
    resident: int  # blocks on one multiprocessor

    @property
    def shared_bytes(self) -> int:
        """The stages of both operands, whose room the tile of results takes afterwards."""
        return max(_STAGES * _STEP * (4 * (self.rows + self.columns) + 64), 4 * self.rows * (self.columns + 1))

    def tiles(self, m: int, n: int, is_symmetric: bool) -> int:
        down, across = ceil_div(m, self.rows), ceil_div(n, self.columns)
        return across * (across + 1) // 2 if is_symmetric else down * across


def split_product(
    a: View,
    b: View,
    outs: Sequence[View],
    tiling: SplitTiling,
    is_symmetric: bool = False,
    alpha: bool = False,
    c: View | None = None,
    bias: View | None = None,
) -> Launch:
    """Both operands have K along their rows. Each of `outs` gets the sums of one slice of K; all views are FP32."""
    a, b = map(_without_unused_strides, (a, b))
    views, batch = merged(A=a, B=b, OUT=outs[0], C=c, BIAS=bias)
    tiles = tiling.tiles(a.rows, b.rows, is_symmetric)
    return launch(
        "split_product",
        grid=Extent(math.prod(batch) * tiles, len(outs)),
        block=Extent(_THREADS),
        shared_bytes=tiling.shared_bytes,
        shape=(*batch, tiles, 1),
        views=views,
        settings={
            "m": a.rows,
            "n": b.rows,
            "k": a.columns,
            "tiles_down": ceil_div(a.rows, tiling.rows),
            "tiles_across": ceil_div(b.rows, tiling.columns),
            "slice_length": ceil_div(a.columns, len(outs) * _STEP) * _STEP,
            "slice_step": outs[1].offset - outs[0].offset if len(outs) > 1 else 0,
        },
        macros={
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "RESIDENT": tiling.resident,
            "STAGES": _STAGES,
            **{f"{name}_ALONG_K": int(x.runs_along_rows) for name, x in (("A", a), ("B", b))},
            **{f"{name}_WIDTH": 4 if x.is_aligned else 1 for name, x in (("A", a), ("B", b))},
            "ALPHA": int(alpha),
            "HAS_C": int(c is not None),
            "HAS_BIAS": int(bias is not None),
            "SYMMETRIC": int(is_symmetric),
        },
    )


def _without_unused_strides(view: View) -> View:
    """A copy of no bytes still needs an aligned address, and the stride of a single line can be anything."""
    steps = (stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return view._replace(strides=tuple(steps))


def split_values(
    source: View, value: DType, high: View, left: View | None, right: View | None, centres: Centres | None
) -> Launch:
    """All have K along their rows, and the product's batch shape. The targets are padded with zeros."""
    parts, along_k = 1 + is_complex(value), source.runs_along_rows
    source, (factors, direction, _) = source.without_repeats(), centres or (None,) * 3
    given = {"FROM": source, "HIGH": high, "LEFT": left, "RIGHT": right, "FACTORS": factors, "DIRECTION": direction}
    views, batch = merged(**{name: x and x._replace(shape=source.shape) for name, x in given.items()})
    rows, k = high.rows // (parts if right else 1) // (1 if along_k else 4), high.columns // parts
    for_thread = 16 // parts if along_k else 4
    team = team_size(ceil_div(k, for_thread), THREADS if along_k else 8)
    tiles = ceil_div(k, for_thread * team)
    return launch(
        "split_values",
        grid=Extent(ceil_div(math.prod(batch) * rows, THREADS // team) * tiles),
        shape=(*batch, rows, k),
        views=views,
        settings={"lines": source.rows, "k": source.columns, "team_bits": team.bit_length() - 1, "tiles": tiles},
        macros={
            "TYPE": type_name(source.dtype),
            "VALUE": type_name(value),
            "ALONG_K": int(along_k),
            "VECTORS": int(source.is_aligned),
            "HAS_LEFT": int(left is not None),
            "HAS_RIGHT": int(right is not None),
            "CENTRED": int(centres is not None),
        },
    )
