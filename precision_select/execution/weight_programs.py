"""The programs that fill a prepared weight and that turn any weight back into values."""

import functools
from dataclasses import replace

from ..dtypes import DType, working_dtype
from ..precisions import Guard, Precision, parts_of
from . import launches, staging
from .program import Program
from .steps import Plan, padded_pitch
from .views import Slot, View, dense_view, round_up


def _exponents(rows: int) -> View:
    return View(Slot.WEIGHT_EXPONENTS, launches.EXPONENT, (rows, 1), (launches.EXPONENT.itemsize, 0))


def prepare_program(source: View, precision: Precision, device: int) -> tuple[Program, tuple[int, int], bool]:
    """The program, the shape of the array that it fills in slot B, and whether it also writes exponents."""
    length = round_up(source.columns, 8) * parts_of(precision)
    shape = round_up(source.rows, 8), padded_pitch(length)
    target = dense_view(Slot.B, precision.input_dtype, shape).resized(shape[0], length)
    scaled = staging.guard_of(source, precision) is not Guard.NONE
    plan = Plan()
    if 0 not in source.shape:
        staged = staging.Staged(target, _exponents(source.rows) if scaled else None)
        staging.convert_along_rows(plan, source, staged, precision, "right")
    return Program(plan, device), shape, scaled


def dequantize_plan(weight: View, prepared: Precision | None, scaled: bool) -> tuple[Plan, DType]:
    """The plan, and the type of the dense array that it fills in slot OUT."""
    dtype = working_dtype(weight.dtype)
    out = dense_view(Slot.OUT, dtype, weight.shape)
    if 0 in weight.shape:
        return Plan(), dtype
    if weight.format:
        return Plan([launches.convert_rows(weight, out)]), dtype
    parts = [weight]
    if prepared is Precision.SPLIT_F32:
        high, _, low = staging.part_offsets(round_up(weight.columns, 8) * weight.strides[-1], "right")
        parts = [replace(weight, offset=offset) for offset in (high, low)]
    return Plan([launches.finish(out, parts, row_exponents=_exponents(weight.rows) if scaled else None)]), dtype


@functools.lru_cache(maxsize=256)
def dequantize_program(weight: View, prepared: Precision | None, scaled: bool, device: int) -> tuple[Program, DType]:
    plan, dtype = dequantize_plan(weight, prepared, scaled)
    return Program(plan, device), dtype
