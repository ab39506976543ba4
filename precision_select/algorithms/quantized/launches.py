"""The launches that read a weight as it is stored: a fused product, and picking rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...device.launches import THREADS, Extent, Launch, launch, merged, source_name, team_size, type_name
from ...device.views import VECTOR_BYTES, View, ceil_div
from ...dtypes import F16, F32
from .tilings import Tiling

_UNITS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


class Epilogue(NamedTuple):
    """What a fused kernel does beside multiplying."""

    bias: View | None = None
    has_alpha: bool = False
    exponents: View | None = None  # of the rows of x


def fused_product(
    x: View,
    weight: View,
    outs: Sequence[View],
    epilogue: Epilogue,
    tiling: Tiling,
    tensor_cores: bool,
    experts: View | None = None,
) -> Launch:
    """x @ weight for single matrices, with one of the evenly spaced `outs` for each slice of K.

    `x` must allow vectors, and have 16 bits for the tensor cores. A weight without a format is FP32.
    With `experts`, a column of int64 beside the result, the weight is a whole stack, and `out` as wide as one expert.
    """
    (bias, has_alpha, exponents), out, shared_bytes = epilogue, outs[0], tiling.shared_bytes(x, weight)
    token_blocks, chunks = ceil_div(out.rows, tiling.tokens), ceil_div(x.columns, tiling.chunk)
    alignment = tiling.chunk_alignment(weight)
    return launch(
        "fused_tiles" if tensor_cores else "fused_f32",
        grid=Extent(ceil_div(out.columns, tiling.rows) * token_blocks, tiling.slices),
        block=Extent(tiling.threads),
        shared_bytes=shared_bytes,
        shape=out.shape,
        views={"X": x, "WEIGHT": weight, "OUT": out, "BIAS": bias, "X_EXPONENTS": exponents, "EXPERTS": experts},
        settings={
            "k": x.columns,
            "token_blocks": token_blocks,
            "slice_chunks": ceil_div(chunks, tiling.slices),
            "slice_stride": outs[1].offset - out.offset if tiling.slices > 1 else 0,
            "expert_stride": out.columns * weight.strides[-1],
            "choices": out.rows // x.rows if experts else 1,
        },
        macros={
            "SOURCE": source_name(weight.T)
            if weight.format
            else f"Expanded<{alignment}, {int(tensor_cores and x.dtype == F16)}>",
            "X_TYPE": type_name(x.dtype),
            "OUT_TYPE": type_name(out.dtype),
            "HAS_ALPHA": int(has_alpha),
            "HAS_BIAS": int(bias is not None),
            "BIAS_TYPE": type_name(bias.dtype if bias else F32),
            "SCALED": int(exponents is not None),
            "ROUTED": int(experts is not None),
            "CHUNK_ALIGNMENT": alignment,
            "RAGGED_WEIGHT": int(_is_ragged(weight.T)),
            "RAGGED_X": int(_is_ragged(x)),
            "SHARED_BYTES": shared_bytes,
            **{name.upper(): value for name, value in tiling._asdict().items() if name != "slices"},
        },
    )


def _is_ragged(view: View) -> bool:
    """Whether a row may end between two multiples of 16 bytes."""
    length = view.format.row_bytes(view.columns) if view.format else view.columns * view.dtype.itemsize
    return math.gcd(view.start_alignment, view.strides[-2] * (view.rows > 1), length) < VECTOR_BYTES


class RowSelection(NamedTuple):
    """Either an array of indices, as a column; or evenly spaced rows, from the first of the source."""

    indices: View | None = None
    wraps: bool = False
    spacing: int = 0


def take_rows(
    source: View, selection: RowSelection, target: View, exponents: View | None, taken_exponents: View | None
) -> Launch:
    """`source` and `target` are views of bytes."""
    unit = math.gcd(source.start_alignment, source.strides[0], target.columns, target.strides[-2])

    def everywhere(view: View) -> View:
        return view.resized(1, 1).broadcast((*target.shape[:-1], 1))

    views, batch = merged(
        FROM=everywhere(source),
        INDEX=selection.indices,
        TO=target,
        FROM_EXPONENTS=exponents and everywhere(exponents),
        TO_EXPONENTS=taken_exponents,
    )
    units, index = target.columns // unit, selection.indices.dtype if selection.indices else None
    team = team_size(units, THREADS)
    tiles = ceil_div(units, team)
    sign = "unsigned" if index is not None and index.kind == "u" else "signed"
    return launch(
        "take_rows",
        grid=Extent(ceil_div(math.prod(target.shape[:-1]), THREADS // team) * tiles),
        shape=(*batch, target.rows, units),
        views=views,
        settings={
            "source_rows": source.rows,
            "pitch": source.strides[0],
            "spacing": selection.spacing,
            "team_bits": team.bit_length() - 1,
            "tiles": tiles,
        },
        macros={
            "UNIT": _UNITS[unit],
            "INDEXED": int(index is not None),
            "INDEX_TYPE": f"{sign} {_INTEGERS[8 if index is None else index.itemsize]}",
            "WRAPS": int(selection.wraps),
            "SCALED": int(exponents is not None),
        },
    )
