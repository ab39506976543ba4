"""Which variant of each kernel a step needs, and on what grid."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..dtypes import F32, F64, SHORT_NAMES, DType, working_dtype
from ..precisions import Guard
from .steps import Kernel, Launch, Plan
from .views import View, ceil_div, merge_batches, round_up

EXPONENT: DType = np.dtype(np.int32)
_SIZE: DType = np.dtype(np.int64)  # as wide as `Size` in guard.cuh

_THREADS = 256
_LARGEST_GUARDED_TEAM = 512
_STRIP_COLUMNS = 64
_BAND_ROWS = 256
_MOST_BANDS = 64
_FINISHED_PER_THREAD = 8
_REPAIRED_LINES = 32


def convert_rows(
    source: View,
    target: View,
    guard: Guard = Guard.NONE,
    exponents: View | None = None,
    parts: Sequence[int] = (),
) -> Launch:
    """Fill `target` from `source` and zeros. Rows of `target` must have room for whole octets."""
    views = _merged(source, target, exponents)
    octets = ceil_div(target.columns, 8)
    if guard is Guard.NONE:
        held = 4 if source.format else 2
        team = _team_size(ceil_div(octets, held), _THREADS)
        tiles = ceil_div(octets, held * team)
    else:
        held = 2 if parts and not source.format and octets <= 2 * _LARGEST_GUARDED_TEAM else 4
        team, tiles = _team_size(ceil_div(octets, held), _LARGEST_GUARDED_TEAM), 1
    threads = max(team, _THREADS)
    shape = (*_batch(views), target.rows, target.columns)
    return Launch(
        _kernel("convert_rows", shape, HELD=held, **_conversion_macros(source, target, guard, parts)),
        ceil_div(math.prod(shape[:-1]), threads // team) * tiles,
        threads,
        shape,
        views,
        (source.rows, source.columns, team.bit_length() - 1, tiles, *(parts or (0, 0, 0))),
    )


def convert_columns(
    plan: Plan, source: View, target: View, guard: Guard, exponents: View, parts: Sequence[int]
) -> list[Launch]:
    """As `convert_rows`, with a scale for each column."""
    band_rows = max(_BAND_ROWS, round_up(ceil_div(target.rows, _MOST_BANDS), _BAND_ROWS))
    bands, strips = ceil_div(target.rows, band_rows), ceil_div(target.columns, _STRIP_COLUMNS)
    sizes = plan.reserve(_SIZE, (*source.shape[:-2], bands, source.columns))
    views = _merged(source, target, exponents, sizes)
    shape = (*_batch(views), bands, target.columns)
    kernel = _kernel("convert_columns", shape, **_conversion_macros(source, target, guard, parts))
    settings = (source.rows, source.columns, target.rows, band_rows, strips, *(parts or (0, 0, 0)))
    return [
        Launch(replace(kernel, entry=entry), math.prod(shape[:-1]) * strips, _THREADS, shape, views, settings)
        for entry in ("measure_columns", "convert_columns")
    ]


def finish(
    out: View,
    pieces: Sequence[View] = (),
    *,
    carry: View | None = None,
    row_exponents: View | None = None,
    column_exponents: View | None = None,
    alpha: bool = False,
    c: View | None = None,
    bias: View | None = None,
) -> Launch:
    """Sum, unscale and store. The pieces must be alike and evenly spaced; all views broadcast to `out`."""
    given = [out, pieces[0] if pieces else None, carry, row_exponents, column_exponents, c, bias]
    given = [view and view.broadcast(out.shape) for view in given]
    if not out.runs_along_rows:
        given = [view and view.T for view in given]
        given[3], given[4] = given[4], given[3]
    views = _merged(*given)
    shape = next(filter(None, views)).shape
    vectors = sum(1 << i for i, view in enumerate(views) if view and view.allows_vectors(4 * view.dtype.itemsize))
    if shape[-1] % 4 or not vectors & 1:
        vectors = 0
    team = _team_size(ceil_div(shape[-1], _FINISHED_PER_THREAD), _THREADS)
    tiles = ceil_div(shape[-1], _FINISHED_PER_THREAD * team)
    types = {f"TYPE_{i}": _type_name(view.dtype) if view else "Absent" for i, view in enumerate(views)}
    value = working_dtype(*(view.dtype for view in views if view and view.dtype != EXPONENT))
    return Launch(
        _kernel(
            "finish",
            shape,
            VALUE=_type_name(value),
            PIECES=len(pieces),
            ALPHA=int(alpha),
            VECTORS=vectors,
            PER_THREAD=_FINISHED_PER_THREAD,
            **types,
        ),
        ceil_div(math.prod(shape[:-1]), _THREADS // team) * tiles,
        _THREADS,
        shape,
        views,
        (team.bit_length() - 1, tiles, pieces[1].offset - pieces[0].offset if len(pieces) > 1 else 0),
    )


def fused_product(x: View, weight: View, out: View, bias: View | None, tensor_cores: bool = False) -> Launch:
    """out = x @ weight + bias for single matrices. `x` must allow vectors, and be BF16 for the tensor cores."""
    rows, warps = (32, 8) if tensor_cores else (4, 4)
    if not tensor_cores and out.rows > 1 and weight.format and weight.format.block_values <= 64:
        rows = 8  # these formats leave registers free, and are otherwise held up by reading x
    kernel = _kernel(
        "fused_bf16" if tensor_cores else "fused_f32",
        out.shape,
        SOURCE=_source_name(weight.T),
        X_TYPE=_type_name(x.dtype),
        OUT_TYPE=_type_name(out.dtype),
        HAS_BIAS=int(bias is not None),
        BIAS_TYPE=_type_name(bias.dtype if bias else F32),
        TOKENS=round_up(out.rows, 8 if tensor_cores else 1),
        ROWS=rows,
        WARPS=warps,
    )
    return Launch(kernel, ceil_div(out.columns, rows), 32 * warps, out.shape, (x, weight, out, bias), (x.columns,))


def tiny_products(a: View, b: View, out: View) -> Launch:
    views = _merged(a, b, out)
    shape = (*_batch(views), out.rows * out.columns, 1)
    blocks = ceil_div(math.prod(shape), _THREADS)
    return Launch(_kernel("tiny_products", shape), blocks, _THREADS, shape, views, (out.columns, a.columns))


def repair_tf32(a: View, b: View, out: View, alpha: bool, c: View | None, bias: View | None) -> Launch:
    """After a TF32 GEMM with these arguments, all of one type: mend what its rounding made infinite."""
    views = _merged(a, b, out, c, bias)
    shape = (*_batch(views), out.rows + out.columns - 1, 1)
    kernel = _kernel(
        "repair_tf32",
        shape,
        TYPE=_type_name(out.dtype),
        WIDE=_type_name(working_dtype(out.dtype, F64)),
        ALPHA=int(alpha),
        HAS_C=int(c is not None),
        HAS_BIAS=int(bias is not None),
    )
    blocks = ceil_div(math.prod(shape), _REPAIRED_LINES)
    return Launch(kernel, blocks, _THREADS, shape, views, (out.rows, out.columns, a.columns))


def _kernel(name: str, shape: Sequence[int], **macros: object) -> Kernel:
    pairs = (("RANK", len(shape) - 2), *macros.items())
    return Kernel(f"{name}.cu", name, tuple((macro, str(value)) for macro, value in pairs))


def _conversion_macros(source: View, target: View, guard: Guard, parts: Sequence[int]) -> dict[str, object]:
    return {
        "SOURCE": _source_name(source),
        "TARGET": _type_name(target.dtype),
        "VALUE": _type_name(working_dtype(F32 if source.format else source.dtype)),
        "GUARD": guard.value,
        "SPLIT": int(bool(parts)),
    }


def _source_name(view: View) -> str:
    if view.format:
        return f"Blocks<{view.format.name}>"
    return f"Dense<{_type_name(view.dtype)}, {int(view.allows_vectors())}>"


def _type_name(dtype: DType) -> str:
    return "int" if dtype == EXPONENT else SHORT_NAMES[dtype]


def _team_size(wanted: int, largest: int) -> int:
    return min(1 << (wanted - 1).bit_length(), largest)


def _merged(*views: View | None) -> tuple[View | None, ...]:
    merged = iter(merge_batches([view for view in views if view]))
    return tuple(view and next(merged) for view in views)


def _batch(views: Sequence[View | None]) -> tuple[int, ...]:
    return next(filter(None, views)).shape[:-2]
