"""The launches of short sums. The kernels' sources say what each does."""

import math
from typing import NamedTuple

from ...device.launches import THREADS, Extent, Launch, launch, team_size, type_name
from ...device.triton_launches import TritonLaunch, triton_launch
from ...device.views import View, ceil_div, round_up
from ...dtypes import BF16, F16, F32, DType, is_complex
from ..passes.tiles import addend_shape, allows_groups, element_strides
from ..product import Product
from .tilings import RESIDENT, Form, Tiles

_KERNELS = f"{__package__}.kernels.short_sums"
_PART_TYPES = {Form.HALVES: F16, Form.THIRDS: BF16, Form.WHOLE: F32}
_RESIDENT_SPLITTERS = 4
_GOLDEN_SHARE = 0.618


class Side(NamedTuple):
    """An operand with two batch axes and K along its rows, and the room for its parts and its lines' records."""

    source: View
    parts: View
    lines: View


class Work(NamedTuple):
    """What the launches for one run of K share."""

    a: Side
    b: Side  # it is `a` itself if both have the same parts
    value: DType
    slices: int
    slice_length: int  # in values, with its padding
    tiling: Tiles
    verdicts: View  # a byte for each tile
    any_doubted: View
    multiprocessors: int

    @property
    def reals(self) -> int:
        return 1 + is_complex(self.value)


def top_exponent(sums_cross_in_fp16: bool) -> int:
    """Scaled values are under this power of two. 64 cross terms of values under 2^5 cannot overflow FP16."""
    return 5 if sums_cross_in_fp16 else 15


def split_lines(work: Work, form: Form) -> Launch:
    settings, macros, sources = dict[str, int](), dict[str, object](), dict[str, View]()
    for name, side in (("a", work.a), ("b", work.b)):
        source, along_k = side.source, side.source.runs_along_rows
        at_once, length = 1 if along_k and form is not Form.WHOLE else 4, work.slice_length * work.reals
        team = team_size(ceil_div(length, 32 // at_once), THREADS // at_once)
        units = math.prod(source.without_repeats().shape[:-2]) * work.slices * ceil_div(source.rows, at_once**2)
        is_stored = name == "b" and work.b is work.a
        settings[f"{name}_lines"], settings[f"{name}_team_bits"] = source.rows, team.bit_length() - 1
        settings[f"{name}_blocks"] = 0 if is_stored else ceil_div(units, THREADS // (at_once * team))
        of_source = {"TYPE": type_name(source.dtype), "ALONG_K": int(along_k), "VECTORS": int(source.is_aligned)}
        macros |= {f"{name.upper()}_{macro}": value for macro, value in of_source.items()}
        *batch, line_step, k_step = source.strides
        sources[name.upper()] = source._replace(strides=(*batch, work.slice_length * k_step, line_step, k_step))
    blocks, shape = settings["a_blocks"] + settings["b_blocks"], (*work.a.source.shape[:2], work.slices, 1, 1)
    rooms = {"A_PARTS": work.a.parts, "B_PARTS": work.b.parts, "A_LINES": work.a.lines, "B_LINES": work.b.lines}
    flat = {name: x._replace(strides=(0,) * 5) for name, x in {**rooms, "DOUBTED": work.any_doubted}.items()}
    in_order = (f"{name}_{field}" for field in ("lines", "team_bits", "blocks") for name in "ab")
    return launch(
        "split_lines",
        grid=Extent(blocks if form is Form.HALVES else min(blocks, _RESIDENT_SPLITTERS * work.multiprocessors)),
        shape=shape,
        views={**sources, **flat},
        settings={"k": work.a.source.columns, "slice_length": work.slice_length, **{x: settings[x] for x in in_order}},
        macros={
            "FORM": form.name,
            "VALUE": type_name(work.value),
            "STEP": work.tiling.for_form(form).step,
            "TOP": top_exponent(form is Form.HALVES and work.tiling.cross == "fp16"),
            **macros,
        },
    )


def certify(work: Work, is_mirrored: bool, patience: float) -> TritonLaunch:
    """`patience` is the share of K after which a hopeless tile is given up. With none, every tile is doubted."""
    tiling, sizes = work.tiling, _sizes(work, work.tiling)
    steps = sizes["steps"]
    stride = next(x for x in range(math.ceil(_GOLDEN_SHARE * steps), 0, -1) if math.gcd(x, steps) == 1)
    return triton_launch(
        _KERNELS,
        "certify",
        programs=work.verdicts.columns,
        warps=tiling.warps,
        stages=tiling.stages,
        pointers=_pointers(work, Form.HALVES),
        sizes={**sizes, "slope": work.reals * is_mirrored, "stride": stride, "patience": math.ceil(patience * steps)},
        strides=_matrix_strides(work),
        constants={**_tile(tiling), "CROSS_IN_FP16": tiling.cross == "fp16"},
    )


def multiply(work: Work, form: Form, target: Product, slice_step: int, has_beta: bool) -> TritonLaunch:
    """`target` has the real float32 `out` of the first slice, and addends that `addend_shape` accepts.

    Each further slice has its `out` and `c` so many bytes on.
    """
    rows, columns = target.out.shape[-2:]
    tiling = work.tiling.for_form(form, rows, work.slice_length * work.reals)
    tiles = math.prod(target.out.shape[:-2]) * work.slices * tiling.tiles(rows, columns)
    results = {"out": target.out, "c": target.c, "bias": target.bias}
    strides = {**_matrix_strides(work), "slice_step": slice_step // F32.itemsize, **element_strides(results)}
    # The doubted tiles' kernel has one variant fewer to compile, and its stores are the least of its time.
    is_aligned = form is Form.HALVES and allows_groups(4, target.out, target.c, target.bias)
    return triton_launch(
        _KERNELS,
        "multiply",
        programs=tiles if form is Form.HALVES else min(tiles, RESIDENT * work.multiprocessors),
        warps=tiling.warps,
        stages=tiling.stages,
        pointers={**_pointers(work, form), **{name: view or target.out for name, view in results.items()}},
        factors=(target.has_alpha, has_beta),
        sizes={**_sizes(work, tiling), "tiles": tiles, "b_padded": round_up(work.b.source.rows, 4) * work.reals},
        strides=strides,
        constants={
            **_tile(tiling),
            "VERDICT_ROWS": work.tiling.rows,
            "FORM": int(form),
            "CROSS": tiling.cross,
            "C": addend_shape(target.c) or "",
            "BIAS": addend_shape(target.bias) or "",
            "UNIT": 4 if is_aligned else 1,
        },
    )


def _pointers(work: Work, form: Form) -> dict[str, View]:
    a, b = (side.parts._replace(dtype=_PART_TYPES[form]) for side in (work.a, work.b))
    records = {"a_lines": work.a.lines, "b_lines": work.b.lines}
    return {"a": a, "b": b, **records, "verdicts": work.verdicts, "any_doubted": work.any_doubted}


def _sizes(work: Work, tiling: Tiles) -> dict[str, int]:
    return {
        "m": work.a.source.rows,
        "n": work.b.source.rows * work.reals,
        "steps": work.slice_length * work.reals // tiling.step,
        "slices": work.slices,
        "inner_size": work.a.source.shape[1],
    }


def _matrix_strides(work: Work) -> dict[str, int]:
    strides = dict[str, int]()
    for name, side in (("a", work.a), ("b", work.b)):
        outer, inner = side.source.without_repeats().shape[:2]
        strides |= {f"{name}_outer": inner * work.slices * (outer > 1), f"{name}_inner": work.slices * (inner > 1)}
    return strides


def _tile(tiling: Tiles) -> dict[str, int]:
    return {"ROWS": tiling.rows, "COLUMNS": tiling.columns, "STEP": tiling.step}
