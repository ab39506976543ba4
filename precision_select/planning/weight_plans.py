"""The plans that fill a prepared weight and that turn any weight back into values."""

from typing import NamedTuple

from ..cuda.conversions import convert_rows
from ..cuda.finishing import finish
from ..cuda.views import EXPONENT, Slot, View, dense_view, round_up
from ..dtypes import working_dtype
from ..precisions import TRAITS, Guard, Precision
from ..specs import Shape
from . import staging
from .plan import Plan, PlanBuilder, padded_pitch


class Preparation(NamedTuple):
    plan: Plan
    stored_shape: Shape  # of the array that it fills in slot B
    scaled: bool  # whether it also writes exponents


def _exponents(rows: int) -> View:
    return View(Slot.WEIGHT_EXPONENTS, EXPONENT, (rows, 1), (EXPONENT.itemsize, 0))


def preparation(source: View, precision: Precision) -> Preparation:
    length = round_up(source.columns, 8) * TRAITS[precision].parts
    shape = round_up(source.rows, 8), padded_pitch(length)
    target = dense_view(Slot.B, precision.input_dtype, shape).resized(shape[0], length)
    scaled = staging.guard_of(source, precision) is not Guard.NONE
    plan = PlanBuilder()
    if 0 not in source.shape:
        staged = staging.Staged(target, _exponents(source.rows) if scaled else None)
        staging.convert_along_rows(plan, source, staged, precision, "right")
    return Preparation(plan.build(), shape, scaled)


def dequantize_plan(weight: View, prepared: Precision | None, scaled: bool) -> Plan:
    """It fills a dense array in slot OUT, of the weight's working type."""
    out = dense_view(Slot.OUT, working_dtype(weight.dtype), weight.shape)
    if 0 in weight.shape:
        return Plan(())
    if weight.format:
        return Plan((convert_rows(weight, out),))
    parts = [weight]
    if prepared and TRAITS[prepared].parts > 1:
        offsets = staging.part_offsets(round_up(weight.columns, 8) * weight.strides[-1], "right")
        parts = [weight._replace(offset=offset) for offset in (offsets.high, offsets.low)]
    return Plan((finish(out, parts, row_exponents=_exponents(weight.rows) if scaled else None),))
