"""The plan of short sums: split, certify, multiply, and then the doubted tiles, if there are any.

A long K is worked through in runs whose parts fit the scratch memory. Each run adds to the sums of those before it.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from ...device.plans import MOST_SCRATCH_BYTES, Gate, Plan, PlanBuilder, padded_pitch
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import C64, F32, I8, I32, is_complex
from ..passes import unpacking
from ..passes.doubts import count_doubts
from ..passes.finishing import mirror
from ..passes.staging import add_finish, without_hazards
from ..passes.symmetry import add_symmetric
from ..passes.tiles import addend_shape, axis_to_loop_over, with_two_batch_axes
from ..product import Product, Target
from .launches import Side, Work, certify, multiply, split_lines
from .tilings import LONGEST_SLICE, RESIDENT, SLICE_UNIT, Form, slices_for, tiling_for

_SHORTEST_RUN = 2048  # each run reads and writes the result
_RUN_UNIT = 256  # whole blocks of any quantized format
_SPARE_BYTES = 2**24  # for the lines' records, the verdicts and the slices' sums
_RECORD_VALUES, _OVERRUN_BYTES = 4, 1024
_MOST_DOUBTED = 0.25  # with more of the tiles doubted, the library is faster than going on
_PATIENCE = 1 / 8


class Redo(IntEnum):
    """The way for doubted tiles."""

    THIRDS = 0  # three BF16 parts, and six products
    FP32 = 1
    LIBRARY = 2  # FP32 if they are few. The host waits to learn that, and otherwise leaves the product to cuBLAS.


class Variant(NamedTuple):
    sums_cross_in_fp16: bool
    redo: Redo
    doubts_all: bool


def short_sums_plan(product: Product, variant: Variant, target: Target) -> Plan:
    plan = PlanBuilder()

    def add(product: Product) -> None:
        product = product if product.out.runs_along_rows else product.transposed()
        _Planner(plan, variant, target, product.is_mirrored).add(product)
        if product.is_mirrored:
            plan.steps.append(mirror(product.out))

    # Doubted tiles read the operands again, after the others have been written.
    product = without_hazards(plan, product, "a", "b", "c", "bias")
    add_symmetric(plan, product, add) if product.is_gram else add(product)
    return plan.build()


class _Planner:
    def __init__(self, plan: PlanBuilder, variant: Variant, target: Target, is_mirrored: bool) -> None:
        self.plan, self.variant, self.multiprocessors = plan, variant, target.multiprocessors
        self.tiling = tiling_for(target.gpu.compute_capability, variant.sums_cross_in_fp16)
        self.redone_in = Form.THIRDS if variant.redo is Redo.THIRDS else Form.WHOLE
        self.value_bytes = 6 if variant.redo is Redo.THIRDS else 4
        self.is_mirrored, self.may_give_up = is_mirrored, variant.redo is Redo.LIBRARY

    def add(self, product: Product) -> None:
        if (axis := axis_to_loop_over(product.out)) is None:
            return self._add_matrices(product.with_views(with_two_batch_axes))
        in_use = self.plan.scratch_in_use
        for run in runs(product.out.shape[axis], 1):
            self.plan.scratch_in_use = in_use
            self.add(product.matrices(axis, *run))

    def _add_matrices(self, product: Product) -> None:
        plan, out, k = self.plan, product.out, product.a.columns
        value = C64 if is_complex(product.a.dtype) or is_complex(product.b.dtype) else F32
        reals = 1 + is_complex(value)
        shares_parts = product.is_gram and reals == 1
        tiles = math.prod(out.shape[:-2]) * self.tiling.tiles(out.rows, out.columns * reals)
        wanted = ceil_div(tiles, 2) if self.is_mirrored else tiles
        length = self._run_length(product, reals, shares_parts, wanted)
        slices = slices_for(wanted, length * reals, self.multiprocessors)

        fuses = reals == 1 and None not in (addend_shape(product.c), addend_shape(product.bias))
        is_complete = fuses or not (product.has_alpha or product.has_addends)
        in_out = slices == 1 and out.dtype == value and out.row_pitch is not None
        in_out = in_out and (is_complete or not product.c_is_out)
        sums = [out] if in_out else [plan.reserve(value, out.shape, padded_pitch(out.columns)) for _ in range(slices)]
        first, slice_step = sums[0].as_reals(F32) if reals > 1 else sums[0], sums[-1].offset - sums[0].offset
        slice_step //= max(slices - 1, 1)
        target = (product if in_out and is_complete else Product(product.a, product.b, first))._replace(out=first)

        in_use, slice_length = plan.scratch_in_use, round_up(ceil_div(length * reals, slices), SLICE_UNIT) // reals
        for start, stop in runs(k, length):
            plan.scratch_in_use = in_use
            if slices == 1:
                slice_length = round_up((min(stop, k) - start) * reals, SLICE_UNIT) // reals
            a = self._side(product.a.cut(-1, start, stop), slices, slice_length * reals, 1)
            b = a if shares_parts else self._side(product.b.T.cut(-1, start, stop), slices, slice_length * reals, reals)
            verdicts, any_doubted = plan.reserve(I8, (1, tiles * slices)), plan.reserve(I32, (1, 1))
            work = Work(a, b, value, slices, slice_length, self.tiling, verdicts, any_doubted, self.multiprocessors)
            self._add_run(work, target._replace(c=first, bias=None) if start else target, slice_step, not start)
        if not (in_out and is_complete):
            add_finish(plan, product, *sums)

    def _run_length(self, product: Product, reals: int, shares_parts: bool, tiles: int) -> int:
        """In values of K. If even the shortest runs take too much memory, parts.py cuts the result."""
        sides = [(product.a, 1)] + [(product.b.T, reals)] * (not shares_parts)
        for_each = sum(
            math.prod(x.without_repeats().shape[:-1]) * (twins * reals * self.value_bytes + F32.itemsize * x.is_packed)
            for x, twins in sides
        )
        k, room = product.a.columns, MOST_SCRATCH_BYTES - _SPARE_BYTES - self.plan.scratch_in_use
        # A large result needs no slices to fill the card, and has no room for their sums.
        longest = LONGEST_SLICE // reals if tiles >= RESIDENT * self.multiprocessors else k
        room -= 0 if longest < k or tiles >= 4 * RESIDENT * self.multiprocessors else 3 * _SPARE_BYTES
        count, most = ceil_div(k, longest), ceil_div(k * reals, _SHORTEST_RUN)
        while count < most and for_each * round_up(ceil_div(k, count), _RUN_UNIT) > room:
            count += ceil_div(count, 8)
        return k if count == 1 else round_up(ceil_div(k, count), _RUN_UNIT)

    def _side(self, source: View, slices: int, terms: int, twins: int) -> Side:
        source = unpacking.unpacked(self.plan, source) if source.is_packed else source
        lines = math.prod(source.without_repeats().shape[:-2]) * slices * round_up(source.rows, 4) * twins
        parts = self.plan.reserve(I8, (1, lines * terms * self.value_bytes + _OVERRUN_BYTES))
        return Side(source, parts, self.plan.reserve(F32, (lines, _RECORD_VALUES)))

    def _add_run(self, work: Work, target: Product, slice_step: int, is_first: bool) -> None:
        # Where doubted tiles are slow, the certificate goes through all of K before it gives one up.
        patience = 0 if self.variant.doubts_all else _PATIENCE if self.redone_in is Form.THIRDS else 1
        self.plan.steps += split_lines(work, Form.HALVES), certify(work, self.is_mirrored, patience)
        if self.may_give_up:
            self.plan.steps += count_doubts(work.verdicts), Gate(_MOST_DOUBTED / (1 + self.is_mirrored))
            self.may_give_up = False
        self.plan.steps += (
            multiply(work, Form.HALVES, target, slice_step, is_first),
            split_lines(work, self.redone_in),
            multiply(work, self.redone_in, target, slice_step, is_first),
        )
