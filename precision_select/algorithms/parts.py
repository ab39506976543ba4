"""Working through a product in parts, where its plan would take too much scratch memory. It serves every algorithm."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..device.plans import Gate, Plan, PlanBuilder, Step
from ..device.views import ceil_div, round_up, runs
from ..dtypes import DType, working_dtype
from .passes.finishing import finish, mirror
from .passes.staging import add_finish, without_hazards
from .product import Product


class Planner(NamedTuple):
    plan: Callable[[Product], Plan | None]
    accumulator: DType  # parts of K are added in this type at least


_UNIT = 256  # whole tiles of a GEMM, and whole blocks of any quantized format
# K is cut only where it is this much longer than the result's sides, as its parts need room for their sums.
_LONG_K, _SUMS_BYTES = 8, 2**26


def within(room: int, product: Product, planner: Planner) -> Plan | None:
    """The planner's plan, or its plans for parts of the product, with at most `room` bytes of scratch memory.

    Copies of the inputs that `out` overlaps come on top of that.
    """
    plan = planner.plan(product)
    if plan is None or plan.scratch_bytes <= room:
        return plan
    if product.overlapped:
        return _from_copies(room, product, planner) or plan
    (*batch, m, n), k = product.out.shape, product.a.columns
    count = 2
    while plan.scratch_bytes > count * room:
        count *= 2
    if (axis := next((axis for axis, size in enumerate(batch) if size > 1), None)) is not None:
        parts = [product.matrices(axis, *run) for run in runs(batch[axis], ceil_div(batch[axis], count))]
    elif (
        k > _LONG_K * max(m, n, _UNIT) and not product.b_is_encoded and (cut := _along_k(room, product, planner, count))
    ):
        return cut
    elif max(m, n) <= _UNIT:
        return plan
    elif product.is_mirrored:
        return _lower_triangle(room, product, planner)
    elif m >= n:  # a half can be cut the other way in its turn, which converts less twice
        parts = [product.rows(*run) for run in _runs(m, count if m > count * n else 2)]
    else:
        parts = [product.columns(*run) for run in _runs(n, count if n > count * m else 2)]
    return _joined((within(room, part, planner) for part in parts), product.c_is_out)


def _from_copies(room: int, product: Product, planner: Planner) -> Plan | None:
    """A later part would otherwise read what an earlier one has written."""
    copying = PlanBuilder()
    copying.scratch_in_use = room
    product = without_hazards(copying, product, "a", "b", "c", "bias")._replace(overlapped=frozenset())
    plan = within(room, product, planner)
    return _joined([copying.build(), plan], spoils_inputs=True) if plan and plan.scratch_bytes <= room else None


def _runs(length: int, count: int) -> Iterable[tuple[int, int]]:
    return runs(length, round_up(ceil_div(length, count), _UNIT))


def _lower_triangle(room: int, product: Product, planner: Planner) -> Plan | None:
    product = product if product.out.runs_along_rows else product._replace(out=product.out.T)
    first, second = _runs(product.out.rows, 2)
    blocks = (first, first, True), (second, first, False), (second, second, True)
    parts = (product.rows(*rows).columns(*columns)._replace(is_gram=is_gram) for rows, columns, is_gram in blocks)
    return _joined([*(within(room, part, planner) for part in parts), Plan((mirror(product.out),))])


def _along_k(room: int, product: Product, planner: Planner, count: int) -> Plan | None:
    """None if the sums have no room. They lie at the end of the scratch memory, beyond what the parts take."""
    last, dtype = PlanBuilder(), working_dtype(planner.accumulator, product.a.dtype, product.b.dtype, product.out.dtype)
    last.scratch_in_use = for_parts = room - _SUMS_BYTES
    total, sums = (last.reserve(dtype, product.out.shape) for _ in range(2))
    if last.scratch_in_use > room:
        return None
    add_finish(last, product, total)
    bare, plans = Product(product.a, product.b, total, may_centre=product.may_centre, is_gram=product.is_gram), []
    for start, stop in _runs(product.a.columns, 2 * count):
        a, b = product.a.cut(-1, start, stop), product.b.cut(-2, start, stop)
        plan = planner.plan(bare._replace(a=a, b=b, out=sums if start else total))
        if plan is None or plan.scratch_bytes > for_parts:
            return None
        plans += [plan, Plan((finish(total, [sums], carry=total),))] if start else [plan]
    return _joined([*plans, last.build()])


def _joined(plans: Iterable[Plan | None], spoils_inputs: bool = False) -> Plan | None:
    """Once an input has been written over, the library can no longer start again, so later parts do not give up."""
    steps, scratch_bytes = list[Step](), 0
    for plan in plans:
        if plan is None:
            return None
        steps += [x for x in plan.steps if not (spoils_inputs and steps and isinstance(x, Gate))]
        scratch_bytes = max(scratch_bytes, plan.scratch_bytes)
    return Plan(tuple(steps), scratch_bytes)
