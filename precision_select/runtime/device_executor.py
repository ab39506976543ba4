"""A validated call on a GPU: its plans for each decision, and perhaps for each M."""

import contextlib
import functools
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from ..algorithms.checks.planner import TOTALS, check_plan, sketch_view
from ..algorithms.checks.verdicts import ProbeTotals
from ..algorithms.method import Method
from ..algorithms.passes.finishing import finish
from ..algorithms.plain.method import Gemms
from ..algorithms.product import Product
from ..algorithms.registry import librarys_method, plan_on
from ..caches import KIB, cached, charge
from ..device.backends import Backend, first_accepted
from ..device.blas.interface import FaultError
from ..device.bound_plans import BoundPlan, DoubtedError
from ..device.plans import Plan
from ..device.resources import resources_of
from ..device.symbolic import ForAnySize
from ..device.views import Addresses, Slot, dense_view
from ..errors import UnavailableError
from ..hardware.devices import require_gpu
from ..precisions import TRAITS, Precision
from ..specs import Shape
from ..weights.device_views import EXPONENT_SLOTS, stored_view
from .executors import Execute, Executor
from .operands import NO_OVERLAPS, Flags, Operands
from .product_views import product_of
from .requests import warn_once
from .row_counts import with_rows
from .settings.options import Options
from .validation import Signatures, Validated

Made = TypeVar("Made", Plan, Plan | None)

_TOTALS_LAYOUT = struct.Struct(f"{TOTALS.columns}d")
_SYMBOLIC_BYTES_PER_STEP = 6 * KIB


class DeviceExecutor(Executor):
    """With `any_rows` it serves all calls that differ from this one only in M.

    They share their validation, and all but the arithmetic of deciding and planning.
    """

    has_quick_check = True

    def __init__(
        self, signatures: Signatures, validated: Validated, flags: Flags, options: Options, any_rows: bool
    ) -> None:
        assert validated.device is not None
        require_gpu("a product of GPU arrays")
        super().__init__(signatures, validated, options)
        self._flags, self._any_rows = flags, any_rows
        self._resources = resources_of(validated.device)
        self._has_weight_extras = bool(validated.scaled_weights or validated.weights_with_factor)
        self._symbolic_plans: dict[object, ForAnySize[Any]] = {}

    def bind(self, method: Method, rows: int, ignores_out: bool) -> Execute:
        if method.certified:
            return self._certified(method, rows, ignores_out)
        return self._plain(method, rows, ignores_out)

    def _certified(self, method: Method, rows: int, ignores_out: bool) -> Execute:
        """A graph cannot wait for the certificate, so there too the library's arithmetic takes over."""
        bound = functools.cache(lambda method: self._plain(method, rows, ignores_out))
        native = librarys_method(self.problem.native_precision)

        def execute(operands: Operands, addresses: Addresses) -> Any:
            if not self.is_capturing():
                with self._resources.made_current(), contextlib.suppress(DoubtedError):
                    addresses[Slot.TOTALS] = self._resources.pinned_buffer()[0]
                    return bound(method)(operands, addresses)
            return bound(native)(operands, addresses)

        return execute

    def _plain(self, method: Method, rows: int, ignores_out: bool) -> Execute:
        _, bound = self._accepted(method, rows, ignores_out)
        allocate = self.library.allocator(self._result(rows), self.problem.out_dtype, self._resources.index)
        return lambda operands, addresses: self._execute(bound, allocate, operands, addresses)

    def plan(self, method: Method, rows: int, ignores_out: bool) -> Plan:
        """It is made again, as keeping thousands of plans would slow the garbage collector down."""
        return self._accepted(method, rows, ignores_out)[0]

    def _execute(self, plan: BoundPlan, allocate: Callable[[], Any], operands: Operands, addresses: Addresses) -> Any:
        if not self._resources.is_current():
            with self._resources.current():
                return self._execute(plan, allocate, operands, addresses)
        library, out, alpha = self.library, operands.out, operands.alpha
        if out is None:
            out = allocate()
            addresses["out"] = library.address(out)
        else:
            library.written(out)
        if self._has_weight_extras:
            for slot in self.validated.scaled_weights:
                addresses[EXPONENT_SLOTS[slot]] = getattr(operands, slot)._exponents_address
            alpha = self.validated.whole_alpha(operands) if self.validated.weights_with_factor else alpha
        plan.enqueue(library, addresses, alpha, operands.beta)
        return out

    def compiling_check(self, rows: int) -> contextlib.AbstractContextManager[None]:
        if self._symbolic_plans:  # it has run with another M, and planning again would cost more than it could save
            return contextlib.nullcontext()
        return self._resources.compiling(self._check_plan(rows, False, 0).kernels)

    def probe(
        self, rows: int, operands: Operands, addresses: Addresses, result: Any, careful: bool, round: int
    ) -> ProbeTotals:
        plan = self._bound(DeviceExecutor._check_plan, rows, careful, round)
        library, device, validated = self.library, self._resources, self.validated
        if validated.is_sketched:
            addresses[Slot.SKETCH] = getattr(operands, validated.weight_slot)._sketch_address
        with device.made_current():
            addresses[Slot.TOTALS], found = device.pinned_buffer()
            plan.enqueue(library, addresses, validated.whole_alpha(operands), operands.beta)
            device.cuda.runtime.streamSynchronize(library.stream(device.index))
        return ProbeTotals.of(_TOTALS_LAYOUT.unpack_from(found))

    def store(self, rows: int, result: Any, out: Any) -> None:
        library = self.library
        library.written(out)
        addresses: Addresses = {Slot.A: library.address(result), Slot.OUT: library.address(out)}
        self._bound(DeviceExecutor._store_plan, rows).run(library, addresses)

    def is_capturing(self) -> bool:
        return self._resources.is_capturing(self.library)

    def _like(self, signatures: Signatures, validated: Validated) -> Executor:
        return DeviceExecutor(signatures, validated, self._flags, self.options, self._any_rows)

    def _accepted(self, method: Method, rows: int, ignores_out: bool) -> tuple[Plan, BoundPlan]:
        device, precision, name = self._resources, method.precision, self.options.backend

        def planned(backend: Backend) -> Plan | None:
            if (
                backend.api
                and (lack := method.examine(device, backend.api, not self.is_capturing()))
                and name == "auto"
            ):
                warn_once(f"{precision} gains no time here: {lack}")
            return self._planned(DeviceExecutor._product_plan, rows, backend, method, ignores_out)

        try:
            return first_accepted(planned, precision, name, device)
        except FaultError as fault:
            # TF32 holds every 16-bit value exactly, but not the two parts of a split.
            is_held = isinstance(method, Gemms) and method.traits.accuracy <= TRAITS[Precision.TF32_F32].accuracy
            wider = Gemms(Precision.TF32_F32, method.stored_number) if is_held else Gemms(Precision.F32_F32)
            warn_once(f"{wider.precision} runs in place of {precision}, as {fault}")
            return self._accepted(wider, rows, ignores_out)
        except UnavailableError as error:
            if (native := method.if_refused(self.problem)) is None:
                raise
            accepted = self._accepted(librarys_method(native), rows, ignores_out)
            warn_once(f"{native} runs in place of {precision}, as we {error}")
            return accepted

    @cached(4 * KIB)
    def _bound(self, make: Callable[..., Plan], rows: int, *arguments: Any) -> BoundPlan:
        return BoundPlan(self._planned(make, rows, *arguments), self._resources)

    def _planned(self, make: Callable[..., Made], rows: int, *arguments: Any) -> Made:
        """`make(self, rows, *arguments)`. If it can be, it is replayed from what it did for another M."""
        if not self._any_rows:
            return make(self, rows, *arguments)

        def traced(symbol: int) -> Made:
            plan = make(self, symbol, *arguments)
            charge(_SYMBOLIC_BYTES_PER_STEP * len(plan.steps) if plan else 0)
            return plan

        if (plans := self._symbolic_plans.get(key := (make, *arguments))) is None:
            plans = self._symbolic_plans[key] = ForAnySize()
        return plans(traced, rows)

    def _product_plan(self, rows: int, backend: Backend, method: Method, ignores_out: bool) -> Plan | None:
        as_values = self.chooser.request.prepared not in (None, method.precision)
        product = self._product(rows, ignores_out, as_values)
        return plan_on(backend, method, product, self._resources, self.problem.cublas_scales_lines)

    def _check_plan(self, rows: int, careful: bool, round: int) -> Plan:
        product, along_rows = self._product(rows, ignores_out=True, as_values=True), self.validated.along_rows
        n, k = (product.b.T if along_rows else product.b).shape[-2:]
        sketch = sketch_view(n, k, along_rows) if self.validated.is_sketched else None
        return check_plan(product, sketch, careful, round)

    def _store_plan(self, rows: int) -> Plan:
        signature = self._sized(rows)[0].out
        assert signature is not None
        out = stored_view(Slot.OUT, signature).broadcast((1, 1, *signature.shape)[-max(len(signature.shape), 2) :])
        return Plan((finish(out, [dense_view(Slot.A, out.dtype, out.shape)]),))

    def _product(self, rows: int, ignores_out: bool, as_values: bool = False) -> Product:
        (signatures, validated), flags = self._sized(rows), self._flags
        if ignores_out:
            signatures, flags = signatures._replace(out=None), flags._replace(overlaps=NO_OVERLAPS)
        return product_of(signatures, validated, flags, as_values, self.problem.may_centre)

    def _sized(self, rows: int) -> tuple[Signatures, Validated]:
        if not self._any_rows:
            return self._signatures, self.validated
        geometry = self.validated.geometry._replace(m=rows, result=self._result(rows))
        return with_rows(self._signatures, rows), self.validated._replace(geometry=geometry)

    def _result(self, rows: int) -> Shape:
        result = self.validated.geometry.result
        return (*result[:-2], rows, result[-1]) if self._any_rows else result
