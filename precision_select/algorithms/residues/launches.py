"""Launches that turn operands into residues, and the residues' sums back into a product."""

import functools
import math

from ...device.launches import THREADS, Extent, Launch, launch, merged, source_name, team_size, type_name
from ...device.views import View, ceil_div
from ...dtypes import DType, is_complex, working_dtype
from .moduli import MODULI, Certificate, rebuilt_unit
from .norms import OperandNorms

_LOW_BITS = 30
_OCTETS_ACROSS = 16  # in a block, where K runs down the columns
_MENDED_ROWS, _MENDED_TERMS = 64, 128  # of a block, and of one turn in it
DOUBTED_SIDE, _REDONE_TILES = 16, 16
_MENDING_BLOCKS = 512  # a small result is also shared out along K, until there are so many


def take_residues(
    operand: OperandNorms, shifts: View, planes: View, value: DType, coarseness: int | None = None
) -> Launch:
    """`planes` has the moduli as its first axis, and is padded with zeros.

    With `coarseness` it is one plane, which gets the magnitudes in units of so many bits.
    """
    parts, source, is_right = 1 + (is_complex(value) and coarseness is None), operand.values, operand.sign < 0
    views, batch = merged(FROM=source, TO=_first_plane(planes), LINES=operand.lines, SHIFTS=shifts)
    lines, columns = planes.rows // (parts if is_right else 1), planes.columns // parts
    team = team_size(columns // 8, THREADS) if source.runs_along_rows else _OCTETS_ACROSS
    tiles = ceil_div(columns // 8, team)
    return launch(
        "take_residues",
        grid=Extent(ceil_div(math.prod(batch) * lines, THREADS // team) * tiles),
        shape=(*batch, lines, columns),
        views=views,
        settings={
            "lines": source.rows,
            "source_columns": source.columns,
            "plane_step": planes.strides[0],
            "team_bits": team.bit_length() - 1,
            "tiles": tiles,
            "sign": operand.sign,
            "coarseness": coarseness or 0,
        },
        macros={
            "SOURCE": source_name(source),
            "VALUE": type_name(value),
            "ALONG_ROWS": int(source.runs_along_rows),
            "IS_RIGHT": int(is_right and parts > 1),
            "MAGNITUDES": int(coarseness is not None),
            "MODULI": ", ".join(map(str, MODULI[: planes.shape[0]])),
        },
    )


def rebuild_sums(sums: View, out: View, a: OperandNorms, b: OperandNorms, adds: bool) -> Launch:
    """`sums` has the moduli as its first axis, and rows with room for whole groups of four."""
    views, batch = merged(SUMS=_first_plane(sums), OUT=out, A_LINES=a.lines, B_LINES=b.lines)
    groups = ceil_div(out.columns * (1 + is_complex(out.dtype)), 4)
    team = team_size(groups, 64)
    tiles = ceil_div(groups, team)
    return launch(
        "rebuild_sums",
        grid=Extent(ceil_div(math.prod(batch) * out.rows, THREADS // team) * tiles),
        shape=(*batch, out.rows, out.columns),
        views=views,
        settings={"plane_step": sums.strides[0], "team_bits": team.bit_length() - 1, "tiles": tiles},
        macros={
            "VALUE": type_name(out.dtype),
            "VECTORS": int(out.allows_vectors()),
            "ADDS": int(adds),
            **_remainder_constants(sums.shape[0]),
        },
    )


@functools.cache
def _remainder_constants(count: int) -> dict[str, object]:
    product, half = math.prod(MODULI[:count]), 2 ** (_LOW_BITS - 1)
    # Each fraction is 1 modulo its own number, and 0 modulo the others, once it is multiplied by the product.
    fractions = [((pow(product // p, -1, p) << 64 + _LOW_BITS) + p // 2) // p + half for p in MODULI[:count]]
    top = (product << 96) >> product.bit_length()
    return {
        "COUNT": count,
        "HIGH_BITS": ", ".join(f"{(fraction >> _LOW_BITS) % 2**64}ull" for fraction in fractions),
        "LOW_BITS": ", ".join(str(fraction % 2**_LOW_BITS - half) for fraction in fractions),
        "P_HIGH": f"{top >> 32}ull",
        "P_LOW": f"{top % 2**32}ull",
        "P_EXPONENT": f"({rebuilt_unit(count)})",
    }


def mend_lines(out: View, a: OperandNorms, b: OperandNorms) -> Launch:
    views, batch = merged(A=a.values, B=b.values, OUT=out, A_LINES=a.lines, B_LINES=b.lines)
    bands, tiles = ceil_div(out.rows, _MENDED_ROWS), ceil_div(out.columns, THREADS)
    blocks = math.prod(batch) * bands * tiles
    shares = min(ceil_div(_MENDING_BLOCKS, blocks), ceil_div(a.values.columns, _MENDED_TERMS))
    return launch(
        "mend_lines",
        grid=Extent(blocks * shares),
        shape=(*batch, bands, out.columns),
        views=views,
        settings={
            "rows": out.rows,
            "k": a.values.columns,
            "tiles": tiles,
            "shares": shares,
            "a_slab": a.slab_length,
            "b_slab": b.slab_length,
        },
        macros={
            "VALUE": type_name(out.dtype),
            "A_TYPE": type_name(a.values.dtype),
            "B_TYPE": type_name(b.values.dtype),
        },
    )


def doubt_tiles(
    sums: View, a: OperandNorms, b: OperandNorms, doubts: View, certificate: Certificate, adds: bool
) -> Launch:
    """`sums` is the magnitudes' product, with room for whole tiles. `doubts` has a byte for each tile."""
    views, batch = merged(SUMS=sums, A_LINES=a.lines, B_LINES=b.lines, DOUBTS=doubts)
    rows, columns = a.values.rows, b.values.rows
    strips = ceil_div(columns, THREADS)
    return launch(
        "doubt_tiles",
        grid=Extent(math.prod(batch) * doubts.rows * strips),
        shape=(*batch, doubts.rows, columns),
        views=views,
        settings={"rows": rows, "strips": strips, **certificate._asdict()},
        macros={"ADDS": int(adds)},
    )


def redo_tiles(out: View, a: View, b: View, doubts: View) -> Launch:
    """Both operands have K along their rows."""
    views, batch = merged(A=a, B=b, OUT=out, DOUBTS=doubts)
    groups = ceil_div(doubts.columns, _REDONE_TILES)
    return launch(
        "redo_tiles",
        grid=Extent(math.prod(batch) * doubts.rows * groups),
        shape=(*batch, doubts.rows, out.columns),
        views=views,
        settings={"rows": out.rows, "k": a.columns, "groups": groups},
        macros={
            "VALUE": type_name(working_dtype(a.dtype, b.dtype)),
            **{f"{name}_TYPE": type_name(x.dtype) for name, x in (("A", a), ("B", b), ("OUT", out))},
            **{f"{name}_ALONG_K": int(x.runs_along_rows) for name, x in (("A", a), ("B", b))},
        },
    )


def _first_plane(planes: View) -> View:
    return planes._replace(shape=planes.shape[1:], strides=planes.strides[1:])
