"""The launches of the kernel with short FP16 sums, and its tilings."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...device.triton_launches import TritonLaunch, triton_launch
from ...device.views import View, ceil_div, runs
from ...dtypes import BF16, F16, F32
from ..passes.staging import StagedOperand
from ..passes.tiles import addend_shape, allows_groups, axis_to_loop_over, element_strides, with_two_batch_axes
from ..product import Product

# The kernel reads and writes results and addends of these types.
RESULT_TYPES = (F16, BF16, F32)
_KERNELS = f"{__package__}.kernels.short_f16_sums"
SHORT_SUM, _OCTET = 64, 8


class Fp16Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Each fits 99 KiB. The first lets two programs share a multiprocessor, and runs where nothing is timed. The second
# reads less from the L2 cache, which is slow on a GeForce, and the third fills the card from a small result.
TILINGS = Fp16Tiles(128, 64, 4, 3), Fp16Tiles(128, 128, 8, 3), Fp16Tiles(64, 64, 4, 3)


def sum_in_fp16(
    a: StagedOperand, b: StagedOperand, target: Product, tiling: Fp16Tiles, slope: int, unscales: bool = True
) -> Iterator[TritonLaunch]:
    """`target` has the real `out` and the addends, which `can_finish` accepts. `slope` is the kernel's.

    Unless it `unscales`, it writes the sums of the scaled and centred operands.
    """
    if not target.out.runs_along_rows:
        a, b, target = b, a, target.transposed()
    views = {"a": a.values, "b": b.values, "out": target.out, "c": target.c, "bias": target.bias}
    of_lines = {"a_exponents": a.exponents, "b_exponents": b.exponents}
    of_lines |= {f"{name}_terms": x.terms and x.terms.T._replace(dtype=F32) for name, x in (("a", a), ("b", b))}
    views |= of_lines if unscales else dict.fromkeys(of_lines)
    batch = target.out.shape[:-2]
    whole = {name: x.broadcast((*batch, *x.shape[-2:])) for name, x in views.items() if x}
    for part in _in_two_batch_axes(whole):
        yield _launch(
            {name: part.get(name) for name in views}, target.has_alpha, tiling, slope, not (a.exponents and b.exponents)
        )


def can_finish(product: Product) -> bool:
    """Whether the kernel can write `out` itself, with alpha, `c` and the bias."""
    product = product if product.out.runs_along_rows else product.transposed()
    reads_addends = None not in (addend_shape(x, RESULT_TYPES) for x in (product.c, product.bias))
    return (
        reads_addends
        and product.out.dtype in RESULT_TYPES
        and product.out.is_addressable
        and product.out.row_pitch is not None
    )


def is_in_octets(operand: View) -> bool:
    """Whether the kernel can load eight values at once from an operand that has K along its rows."""
    return operand.is_aligned and not (operand.runs_along_rows and operand.columns % _OCTET)


def _in_two_batch_axes(views: dict[str, View]) -> Iterator[dict[str, View]]:
    if (axis := axis_to_loop_over(views["out"])) is None:
        yield {name: with_two_batch_axes(view) for name, view in views.items()}
        return
    for run in runs(views["out"].shape[axis], 1):
        yield from _in_two_batch_axes({name: view.cut(axis, *run) for name, view in views.items()})


def _launch(
    views: dict[str, View | None], has_alpha: bool, tiling: Fp16Tiles, slope: int, is_checked: bool
) -> TritonLaunch:
    a, b, out, c, bias = (views[name] for name in ("a", "b", "out", "c", "bias"))
    assert a and b and out
    constants: dict[str, int | str] = {"ROWS": tiling.rows, "COLUMNS": tiling.columns}
    constants |= {"THREADS": 32 * tiling.warps}
    for name, operand in (("a", a), ("b", b)):
        along_k = operand.row_pitch is not None and (operand.runs_along_rows or operand.T.row_pitch is None)
        views[name] = operand if along_k else operand.T
        constants[f"{name.upper()}_ALONG_K"] = along_k
        constants[f"{name.upper()}_UNIT"] = (
            _OCTET if along_k == operand.runs_along_rows and is_in_octets(operand) else 1
        )
        constants[f"{name.upper()}_SCALED"] = views[f"{name}_exponents"] is not None
    return triton_launch(
        _KERNELS,
        "sum_in_fp16",
        programs=math.prod(out.shape[:2]) * ceil_div(out.rows, tiling.rows) * ceil_div(out.columns, tiling.columns),
        warps=tiling.warps,
        stages=tiling.stages,
        swizzles=BF16 in (a.dtype, b.dtype),
        pointers={name: view or out for name, view in views.items()},
        factors=(has_alpha, True),
        sizes={"m": out.rows, "n": out.columns, "k": a.columns, "inner_size": out.shape[1], "slope": slope},
        strides=element_strides(views),
        constants={
            **constants,
            "K_UNIT": next(unit for unit in (SHORT_SUM, _OCTET, 1) if a.columns % unit == 0),
            "CHECKED": is_checked,
            "CENTRED": views["a_terms"] is not None,
            "C": addend_shape(c, RESULT_TYPES) or "",
            "BIAS": addend_shape(bias, RESULT_TYPES) or "",
            "UNIT": _OCTET if allows_groups(_OCTET, out, c, bias) else 1,
        },
    )
