"""The plans that fill a prepared weight, turn a weight or some of its rows back into values, and apply experts."""

import math
from typing import NamedTuple

import numpy as np

from ...device.plans import Plan, PlanBuilder, padded_pitch
from ...device.views import EXPONENT, Packing, Slot, View, dense_view, round_up
from ...dtypes import DType, working_dtype
from ...precisions import TRAITS, Guard, Precision
from ...specs import Shape
from ..checks.planner import add_sketching
from ..passes import staging
from ..passes.finishing import finish
from ..passes.unpacking import unpack_into, unpacked
from .launches import Epilogue, RowSelection, fused_product, take_rows
from .tilings import tiling_for

_BYTE: DType = np.dtype(np.uint8)


class Preparation(NamedTuple):
    plan: Plan
    stored_shape: Shape  # of the array that it fills in slot B
    scaled: bool  # whether it also writes exponents


def _exponents(slot: Slot, rows: int) -> View:
    return View(slot, EXPONENT, (rows, 1), (EXPONENT.itemsize, 0))


def packing_of(stored: View, precision: Precision, exponents: Slot | None) -> Packing | None:
    """How a prepared (n, k) weight is stored. None if its values are stored as they are."""
    parts: tuple[int, ...] = (0,)
    if TRAITS[precision].parts > 1:
        offsets = staging.part_offsets(round_up(stored.columns, 8) * stored.strides[-1], "right")
        parts = offsets.high, offsets.low
    return Packing(stored.dtype, stored.strides[-2], exponents, parts) if exponents or len(parts) > 1 else None


def preparation(source: View, dtype: DType, precision: Precision, sketched: bool) -> Preparation:
    """`source` counts as being of `dtype`, which is wider only if it is another weight."""
    length = round_up(source.columns, granule := TRAITS[precision].granule) * TRAITS[precision].parts
    shape = round_up(source.rows, granule), padded_pitch(length)
    target = dense_view(Slot.B, precision.input_dtype, shape).resized(shape[0], length)
    scaled = TRAITS[precision].guard_for(dtype) is not Guard.NONE
    plan = PlanBuilder()
    if 0 not in source.shape:
        if source.format or source.packing or source.dtype != dtype:
            source = unpacked(plan, source, dtype)
        exponents = _exponents(Slot.B_EXPONENTS, source.rows) if scaled else None
        staging.Conversion(source, target, exponents, precision, "right").add_along_rows(plan)
        if sketched:
            add_sketching(plan, source)
    return Preparation(plan.build(), shape, scaled)


def dequantize_plan(weight: View) -> Plan:
    """It fills a dense array in slot OUT, of the weight's working type."""
    out = dense_view(Slot.OUT, working_dtype(weight.dtype), weight.shape)
    return Plan(() if 0 in weight.shape else (unpack_into(weight, out),))


def scaling_plan(dtype: DType, size: int) -> Plan:
    """It multiplies the values in slot OUT by alpha."""
    values = dense_view(Slot.OUT, dtype, (1, size))
    return Plan((finish(values, [values], alpha=True),) if size else ())


def rows_plan(weight: View, selection: RowSelection, count: int) -> Plan:
    """As `dequantize_plan`, for `count` rows that are first gathered as they are stored."""
    plan, pitch, packing = PlanBuilder(), weight.strides[0], weight.packing
    if count == 0 or weight.columns == 0:
        return plan.build()
    rows = selection.indices.shape[:-1] if selection.indices else (count,)
    # The exponents come first, so that the scratch slot can stand for theirs.
    exponents = plan.reserve(EXPONENT, (*rows, 1)) if packing and packing.exponents else None
    taken = plan.reserve(_BYTE, (*rows, pitch))
    stored = View(weight.slot, _BYTE, (weight.rows, pitch), (pitch, 1), 0, weight.base_misalignment)
    of_stored = _exponents(packing.exponents, weight.rows) if packing and packing.exponents else None
    plan.steps.append(take_rows(stored, selection, taken, of_stored, exponents))
    values = weight._replace(
        slot=taken.slot, shape=(math.prod(rows), weight.columns), offset=taken.offset, base_misalignment=0
    )
    if packing and exponents:
        values = values._replace(packing=packing._replace(exponents=Slot.SCRATCH, first_row_at=taken.offset))
    plan.steps += dequantize_plan(values).steps
    return plan.build()


def routed_plan(stack: View, dtype: DType, tokens: int, choices: int, capability: tuple[int, int]) -> Plan:
    """Each row of slot A times each of its `choices` experts, whose indices are in slot C, summed in FP32."""
    (experts, n, k), pairs = stack.shape, tokens * choices
    x, out = dense_view(Slot.A, dtype, (tokens, k)), dense_view(Slot.OUT, dtype, (pairs, n))
    tall = stack._replace(shape=(experts * n, k), strides=stack.strides[-2:]).T
    # The grid is that of one token against all the chosen experts' rows.
    tiling = tiling_for(x.resized(1, k), tall.resized(k, pairs * n), False, capability)._replace(slices=1)
    indices = dense_view(Slot.C, np.dtype(np.int64), (pairs, 1))
    return Plan((fused_product(x, tall, [out], Epilogue(), tiling, False, indices),))
