"""A route on a GPU: its plan, and those of its check."""

import functools
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from ..algorithms.checks.planner import TOTALS, check_plan, sketch_view
from ..algorithms.checks.verdicts import ProbeTotals
from ..algorithms.method import Method
from ..algorithms.passes.finishing import finish
from ..algorithms.plain.method import Gemms
from ..algorithms.registry import librarys_method, plan_on
from ..arrays import is_deterministic
from ..caches import KIB, cached, charge
from ..device.backends import Backend, first_accepted
from ..device.blas.interface import FaultError
from ..device.bound_plans import BoundPlan, DoubtedError
from ..device.plans import Plan
from ..device.resources import resources_of
from ..device.symbolic import ForAnySize
from ..device.views import Addresses, Slot, dense_view
from ..errors import UnavailableError
from ..policies.decisions import Decision, decision_for
from ..precisions import TRAITS, Precision
from ..weights.device_views import EXPONENT_SLOTS, stored_view
from .operands import Operands
from .requests import warn_once
from .routes import BackOff, Route
from .valid_calls import ValidCall

Made = TypeVar("Made", Plan, Plan | None)

_TOTALS_LAYOUT = struct.Struct(f"{TOTALS.columns}d")
_SYMBOLIC_BYTES_PER_STEP = 6 * KIB


class DeviceRoute(Route):
    has_quick_check = True
    _after_doubt: BackOff | None = None  # once its certificate has failed
    _ready: tuple[BoundPlan, Callable[[], Any]] | None = None  # the plan, and what allocates a result

    def __init__(self, call: ValidCall, rows: int, decision: Decision, ignores_out: bool = False) -> None:
        super().__init__(call, rows, decision, ignores_out)
        self._resources, self._waits = resources_of(self.device), decision._method.waits
        self._has_weight_extras = bool(call.validated.scaled_weights or call.validated.weights_with_factor)

    def execute(self, operands: Operands, addresses: Addresses) -> Any:
        if not self._resources.is_current():
            with self._resources.current():
                return self.execute(operands, addresses)
        if not self._waits:
            return self._enqueue(operands, addresses)
        if self.is_capturing():  # a graph cannot wait for the certificate
            return self._without_waiting.execute(operands, addresses)
        if not (self._after_doubt and self._after_doubt.skips()):
            try:
                addresses[Slot.TOTALS] = self._resources.pinned_buffer()[0]
                return self._enqueue(operands, addresses)
            except DoubtedError:
                calls = 0 if is_deterministic() else self.decision._method.paused_calls
                self._after_doubt = BackOff("its certificate doubted too much", calls)
        return self._as_the_library.execute(operands, addresses)

    def _enqueue(self, operands: Operands, addresses: Addresses) -> Any:
        (plan, allocate), library, out, alpha = self._ready or self._bind(), self.library, operands.out, operands.alpha
        if out is None:
            out = allocate()
            addresses["out"] = library.address(out)
        else:
            library.written(out)
        if self._has_weight_extras:
            validated = self.call.validated
            for slot in validated.scaled_weights:
                addresses[EXPONENT_SLOTS[slot]] = getattr(operands, slot)._exponents_address
            alpha = validated.whole_alpha(operands) if validated.weights_with_factor else alpha
        plan.enqueue(library, addresses, alpha, operands.beta)
        return out

    def _bind(self) -> tuple[BoundPlan, Callable[[], Any]]:
        """It keeps only the bound plan, as thousands of plans would slow the garbage collector down."""
        shape, index = self.call.result_shape(self.rows), self._resources.index
        self._ready = (
            self._accepted(self.decision._method)[1],
            self.library.allocator(shape, self.problem.out_dtype, index),
        )
        return self._ready

    @functools.cached_property
    def _as_the_library(self) -> Route:
        return self.deciding(decision_for(librarys_method(self.problem.native_precision)), self._ignores_out)

    @functools.cached_property
    def _without_waiting(self) -> Route:
        method = self.decision._method.for_doubts(gains=None, may_wait=False)
        return self._as_the_library if method.waits else self.deciding(decision_for(method), self._ignores_out)

    @functools.cached_property
    def plan(self) -> Plan:
        return self._accepted(self.decision._method)[0]

    def compile_with_check(self) -> None:
        # After a call with another M, planning the check again would cost more than it could save.
        if not (self.call.symbolic_plans or self._waits):
            with self._resources.compiling(_check_plan(self.call, self.rows, False, 0).kernels):
                self._bind()

    def probe(self, operands: Operands, addresses: Addresses, result: Any, careful: bool, round: int) -> ProbeTotals:
        plan = _bound(_check_plan, self.call, self.rows, careful, round)
        library, device, validated = self.library, self._resources, self.call.validated
        if validated.is_sketched:
            addresses[Slot.SKETCH] = getattr(operands, validated.weight_slot)._sketch_address
        with device.made_current():
            addresses[Slot.TOTALS], found = device.pinned_buffer()
            plan.enqueue(library, addresses, validated.whole_alpha(operands), operands.beta)
            device.cuda.runtime.streamSynchronize(library.stream(device.index))
        return ProbeTotals.of(_TOTALS_LAYOUT.unpack_from(found))

    def store(self, result: Any, out: Any) -> None:
        library = self.library
        library.written(out)
        addresses: Addresses = {Slot.A: library.address(result), Slot.OUT: library.address(out)}
        _bound(_store_plan, self.call, self.rows).run(library, addresses)

    def is_capturing(self) -> bool:
        return self._resources.is_capturing(self.library)

    def _accepted(self, method: Method) -> tuple[Plan, BoundPlan]:
        device, precision, name = self._resources, method.precision, self.options.backend

        def planned(backend: Backend) -> Plan | None:
            lack = backend.api and method.examine(device, backend.api, lambda: not self.is_capturing())
            if lack and name == "auto":
                warn_once(f"{precision} gains no time here: {lack}")
            return _planned(_product_plan, self.call, self.rows, backend, method, self._ignores_out)

        try:
            return first_accepted(planned, precision, name, device)
        except FaultError as fault:
            # TF32 holds every 16-bit value exactly, but not the two parts of a split.
            is_held = method.traits.accuracy <= TRAITS[Precision.TF32_F32].accuracy
            wider = Gemms(Precision.TF32_F32, method.stored_number) if is_held else Gemms(Precision.F32_F32)
            warn_once(f"{wider.precision} runs in place of {precision}, as {fault}")
            return self._accepted(wider)
        except UnavailableError as error:
            if (native := method.if_refused(self.problem)) is None:
                raise
            accepted = self._accepted(librarys_method(native))
            warn_once(f"{native} runs in place of {precision}, as we {error}")
            return accepted


@cached(4 * KIB)
def _bound(make: Callable[..., Plan], call: ValidCall, rows: int, *arguments: Any) -> BoundPlan:
    return BoundPlan(_planned(make, call, rows, *arguments), resources_of(call.validated.device))


def _planned(make: Callable[..., Made], call: ValidCall, rows: int, *arguments: Any) -> Made:
    """`make(call, rows, *arguments)`. If it can be, it is replayed from what it did for another M."""
    if not call.any_rows:
        return make(call, rows, *arguments)

    def traced(symbol: int) -> Made:
        plan = make(call, symbol, *arguments)
        charge(_SYMBOLIC_BYTES_PER_STEP * len(plan.steps) if plan else 0)
        return plan

    if (plans := call.symbolic_plans.get(key := (make, *arguments))) is None:
        plans = call.symbolic_plans[key] = ForAnySize()
    return plans(traced, rows)


def _product_plan(call: ValidCall, rows: int, backend: Backend, method: Method, ignores_out: bool) -> Plan | None:
    request = call.chooser.request
    product = call.product(rows, ignores_out, as_values=request.prepared not in (None, method.precision))
    return plan_on(backend, method, product, resources_of(call.validated.device), request.problem.cublas_scales_lines)


def _check_plan(call: ValidCall, rows: int, careful: bool, round: int) -> Plan:
    product, along_rows = call.product(rows, ignores_out=True, as_values=True), call.validated.along_rows
    n, k = (product.b.T if along_rows else product.b).shape[-2:]
    return check_plan(product, sketch_view(n, k, along_rows) if call.validated.is_sketched else None, careful, round)


def _store_plan(call: ValidCall, rows: int) -> Plan:
    signature = call.signatures_for(rows).out
    assert signature is not None
    out = stored_view(Slot.OUT, signature).broadcast((1, 1, *signature.shape)[-max(len(signature.shape), 2) :])
    return Plan((finish(out, [dense_view(Slot.A, out.dtype, out.shape)]),))
