"""Which of several methods is fastest for one product, as measured on the user's card."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..algorithms.method import Method
from ..algorithms.problem import Problem
from ..algorithms.product import Product
from ..algorithms.registry import plan_on
from ..arrays.base import Layout
from ..arrays.stand_ins import normal_values, part_of
from ..device.backends import Backend, first_accepted
from ..device.bound_plans import BoundPlan
from ..device.plans import Plan
from ..device.resources import resources_of
from ..device.views import Slot, View, ceil_div, dense_view, round_up
from ..dtypes import F32, I8
from ..formats import Format
from ..precisions import Precision
from ..specs import dense_strides
from .choosing import PROPOSED_GAIN, Timing, rounded
from .estimates import Estimates
from .request import Request
from .timings import PART_BYTES, PART_US, Contestant

# A shorter product is bound by the host. It is never timed, and stays as it is.
LEAST_LAUNCHES = 5
# A certificate waits for the GPU, which only a product that takes the library this long can afford.
LEAST_US_TO_WAIT = 1000
_FP64_DOUBT = 4  # cards of one generation differ most in FP64, so its estimate is the least trusted
_FEWEST_ROWS = 128


class Contest:
    """The first method is the one to beat."""

    def __init__(self, request: Request, estimates: Estimates, methods: Sequence[Method]) -> None:
        self._request, self._estimates = request, estimates
        self._methods = {method.name: method for method in methods}
        self._first = methods[0]
        self._by_rows: dict[int, tuple[Method, Timing] | None] = {}

    def outcome(self, rows: int) -> tuple[Method, Timing] | None:
        """The winner and the timing. None where the estimates have to decide."""
        if (nominal := rounded(rows)) in self._by_rows:
            return self._by_rows[nominal]
        timings, library = self._request.timings, self._request.library
        if timings is None or not self._is_worth_timing(nominal):
            return self._by_rows.setdefault(nominal, None)
        if library:
            timing = timings.measured(self._kind(nominal), library, functools.partial(self._contestants, rows))
        else:
            timing = timings.stored(self._kind(nominal))
        while not timing and self._request.is_preparing and nominal > _FEWEST_ROWS:  # the most rows that were timed
            timing = timings.stored(self._kind(nominal := rounded(nominal * 7 // 10)))
        if not timing:
            return None
        return self._by_rows.setdefault(nominal, (self._methods.get(timing.winner or "", self._first), timing))

    def _is_worth_timing(self, rows: int) -> bool:
        estimates = self._estimates
        most_us = max(estimates.range_us(self._first, rows))
        if most_us < LEAST_LAUNCHES * estimates.rates.launch_us:
            return False
        most_us *= _FP64_DOUBT if self._first.precision is Precision.F64_F64 else 1
        return any(_least_us(estimates, x, rows) < most_us for x in self._methods.values() if x != self._first)

    def _kind(self, rows: int) -> str:
        problem = self._request.problem
        batch, n, k = map(rounded, (problem.batch, problem.n, problem.k))
        a, b = (
            f"{x.type.name} {f'{batch}x' * (x.matrices > 1)}{sizes}"
            for x, sizes in ((problem.a, f"{rows}x{k}"), (problem.b, f"{k}x{n}"))
        )
        notes = (
            [", odd N"] * bool(problem.n % 8)
            + [", odd K"] * bool(problem.k % 8)
            + [", a layer"] * (not problem.may_centre)
        )
        return f"{a} @ {b} to {problem.out_dtype.name}{''.join(notes)}: {' or '.join(self._methods)}"

    def _contestants(self, rows: int) -> Mapping[str, Contestant]:
        request, estimates = self._request, self._estimates
        assert request.timings and request.library
        library, device = request.library, resources_of(request.timings.device)
        problem = _part(request.problem._replace(m=rows), PART_US / estimates.time_us(self._first, rows))
        product = _product(problem)
        a, b = (normal_values(library, _elements(x), x.dtype, device.index) for x in (product.a, product.b))
        arrays = {"a": a, "b": b, "out": library.empty(product.out.shape, problem.out_dtype, device.index)}

        @functools.cache
        def bound(method: Method) -> BoundPlan:
            def planned(backend: Backend) -> Plan | None:
                if backend.api:
                    method.examine(device, backend.api, may_wait=lambda: True)
                return plan_on(backend, method, product, device, problem.cublas_scales_lines)

            # Its variants will be wanted next, so their kernels are compiled side by side.
            others = (plan_on(Backend(), x, product, device, False) for x in method.variants() if x != method)
            with device.compiling(kernel for plan in others if plan for kernel in plan.kernels):
                return first_accepted(planned, method.precision, "auto", device)[1]

        def run(method: Method) -> None:
            addresses = {slot: library.address(array) for slot, array in arrays.items()}
            bound(method).run(library, {**addresses, Slot.TOTALS: device.pinned_buffer()[0]})

        of_part = Estimates(replace(request, problem=problem))
        return {
            name: Contestant(functools.partial(run, method), _least_us(of_part, method, problem.m))
            for name, method in self._methods.items()
        }


def _least_us(estimates: Estimates, method: Method, rows: int) -> float:
    """The first method must take longer than this, or this one has no hope."""
    return max(PROPOSED_GAIN * min(estimates.range_us(method, rows)), LEAST_US_TO_WAIT * method.waits)


def _part(problem: Problem, most_share: float) -> Problem:
    a, b, batch, m, n, k, out_dtype = problem[:7]
    shapes = (batch if a.matrices > 1 else 1, m, k), (batch if b.matrices > 1 else 1, k, n), (batch, m, n)
    dtypes = *(I8 if x.dtype is None else x.dtype for x in (a, b)), out_dtype
    layouts = [Layout(shape, dense_strides(shape, 1), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    (of_a, _, k), (of_b, *_), (batch, m, n) = (x.shape for x in part_of(layouts, most_share, PART_BYTES))
    k = round_up(k, b.type.block_values) if isinstance(b.type, Format) else k
    return problem._replace(a=a._replace(matrices=of_a), b=b._replace(matrices=of_b), batch=batch, m=m, n=n, k=k)


def _product(problem: Problem) -> Product:
    """Of dense arrays. A layer's weight has K along its rows."""
    a, b, batch, m, n, k, out_dtype = problem[:7]
    assert a.dtype is not None
    if isinstance(b.type, Format):
        weight = View(Slot.B, F32, (k, n), (1, b.type.row_bytes(k)), format=b.type)
    elif problem.may_centre:
        weight = dense_view(Slot.B, b.type, (b.matrices, k, n))
    else:
        weight = dense_view(Slot.B, b.type, (b.matrices, n, k)).T
    return Product(
        dense_view(Slot.A, a.dtype, (a.matrices, m, k)).broadcast((batch, m, k)),
        weight.broadcast((batch, k, n)),
        dense_view(Slot.OUT, out_dtype, (batch, m, n)),
        b_is_quantized=problem.is_quantized,
        b_is_encoded=problem.is_quantized,
        may_centre=problem.may_centre,
    ).simplified()


def _elements(view: View) -> int:
    """Of a flat array that holds it. Any bytes will do for the blocks of a quantized weight."""
    if view.format:
        return ceil_div(view.columns * view.format.row_bytes(view.rows), view.dtype.itemsize)
    return math.prod(view.without_repeats().shape)
