"""Kernels of ours that work on parts of a matrix where they lie.

The libraries first copy such parts, slowly, and their triangular solves of small blocks leave most of the card idle.
"""

from collections.abc import Callable
from typing import Any

from ..arrays.base import Library, SignatureKey, parse_signature
from ..caches import KIB, cached
from ..device.bound_plans import BoundPlan
from ..device.launches import Extent, Launch, launch, type_name
from ..device.plans import Plan
from ..device.resources import resources_of
from ..device.views import Slot, View, ceil_div
from ..dtypes import DType, is_complex
from ..weights.device_views import stored_view

_PANEL = 32


def substituted_side(dtype: DType) -> int:
    """The most rows that `substitution` takes. A panel of 32 columns then fills 32 KiB of shared memory.

    Complex blocks go to the library, whose routine needs larger ones to be worth its launches.
    """
    return KIB // dtype.itemsize * (4 if is_complex(dtype) else 1)


def copying(source: View, target: View, is_lower: bool) -> Launch:
    side = 64 if max(source.dtype.itemsize, target.dtype.itemsize) == 4 else 32
    down, across = (ceil_div(size, side) for size in source.shape)
    return launch(
        "copy_matrix",
        grid=Extent(down * across),
        shape=source.shape,
        views={"FROM": source, "TO": target},
        settings={"tiles_down": down},
        macros={
            "SOURCE": type_name(source.dtype),
            "TARGET": type_name(target.dtype),
            "SIDE": side,
            "FROM_ALONG_ROWS": int(source.runs_along_rows),
            "TO_ALONG_ROWS": int(target.runs_along_rows),
            "LOWER": int(is_lower),
        },
    )


def substitution(a: View, x: View, is_lower: bool, has_unit_diagonal: bool = False) -> Launch:
    if not is_lower:  # read from its end, it is lower
        a, x = _reversed(_reversed(a).T).T, _reversed(x)
    return launch(
        "substitute",
        grid=Extent(ceil_div(x.columns, 32)),
        shape=x.shape,
        views={"A": a, "X": x},
        settings={"n": a.rows, "has_unit_diagonal": int(has_unit_diagonal)},
        macros={
            "TYPE": type_name(a.dtype),
            "SIDE": substituted_side(a.dtype),
            "A_ALONG_ROWS": int(a.runs_along_rows),
            "X_ALONG_ROWS": int(x.runs_along_rows),
        },
    )


def elimination(a: View, pivots: View) -> list[Launch]:
    """It spoils `a`, which is square and float32."""
    steps, n = [], a.rows
    for start in range(0, n, _PANEL):
        rest, tiles = a.cut(0, start, n).cut(1, start, n), max(ceil_div(n - start, _PANEL) - 1, 1)
        views = {"A": rest, "PIVOTS": pivots.cut(0, start, n)}
        steps.append(
            launch(
                "eliminate", grid=Extent(tiles**2), shape=rest.shape, views=views, settings={"tiles": tiles}, macros={}
            )
        )
    return steps


def _reversed(view: View) -> View:
    down, across = view.strides
    return view._replace(strides=(-down, across), offset=view.offset + (view.rows - 1) * down)


def run_kernel(make: Callable[..., Launch | list[Launch]], arrays: Library, a: Any, out: Any, *flags: bool) -> None:
    """`make` is one of the functions above."""
    (of_a, a_at), (of_out, out_at) = arrays.describe(a), arrays.describe(out)
    _bound(make, of_a, of_out, *flags).run(arrays, {Slot.A: a_at, Slot.OUT: out_at})


@cached(2 * KIB)
def _bound(make: Callable[..., Launch | list[Launch]], a: SignatureKey, out: SignatureKey, *flags: bool) -> BoundPlan:
    of_a, of_out = parse_signature(a), parse_signature(out)
    made = make(stored_view(Slot.A, of_a), stored_view(Slot.OUT, of_out), *flags)
    return BoundPlan(Plan(tuple(made) if isinstance(made, list) else (made,)), resources_of(of_out.device))
