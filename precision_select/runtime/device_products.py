"""A validated call on a GPU: its plans for each decision, and perhaps for each M."""

import functools
import struct
from collections.abc import Callable
from typing import Any

from ..backends.choice import Backend, first_accepted
from ..backends.program import Program
from ..backends.resources import resources_of
from ..cuda.finishing import finish
from ..cuda.views import Slot, dense_view, slot_addresses
from ..hardware.devices import require_gpu
from ..planning.check_plans import TOTALS, check_plan, sketch_view
from ..planning.plan import Plan, Refusal
from ..planning.product import Keeping, Product
from ..planning.symbolic import ForAnySize
from ..policies.measurement import Totals
from ..policies.problem import Decision
from ..precisions import Method
from ..specs import Shape
from ..weights.device_views import stored_view
from .options import Options
from .overlaps import NO_OVERLAPS
from .product_views import Circumstances, product_of
from .requests import chooser_for
from .routable import Operands
from .routes import DeviceRoute
from .row_counts import with_rows
from .validation import Arguments, Validated

_KEPT_PROGRAMS = 256
_TOTALS_LAYOUT = struct.Struct(f"{TOTALS.columns}d")
_SKETCH, _TOTALS = int(Slot.SKETCH), int(Slot.TOTALS)


class DeviceProduct:
    """With `any_rows` it stands for all calls that differ from this one only in M.

    They share their validation, and all but the arithmetic of deciding and planning.
    """

    has_quick_check = True

    def __init__(
        self, arguments: Arguments, validated: Validated, circumstances: Circumstances, options: Options, any_rows: bool
    ) -> None:
        assert validated.device is not None
        require_gpu("a product of GPU arrays")
        self._arguments, self._validated, self._circumstances = arguments, validated, circumstances
        self._any_rows, self._device = any_rows, resources_of(validated.device)
        self.options, self.chooser = (
            options,
            chooser_for(validated.problem, validated.device, options, validated.encoding),
        )
        self.device: int | None = validated.device
        self.is_sketched, self.library = validated.is_sketched, validated.library
        self.is_swapped = validated.swapped
        self._plans: dict[object, ForAnySize[Any]] = {}
        self._programs: dict[object, Program] = {}

    def route(
        self, decision: Decision, rows: int, ignores_out: bool = False, keeping: Keeping = Keeping.NOTHING
    ) -> DeviceRoute:
        plan_on = functools.partial(self._plan, decision._method, rows, ignores_out, keeping)
        backend, program = first_accepted(plan_on, decision._method, self.options.backend, self._device)
        replan = functools.partial(plan_on, backend)
        return DeviceRoute(self, rows, decision, replan, program, self._validated, self._result(rows))

    def probe(self, rows: int, operands: Operands, slots: list[int], result: Any, careful: bool, round: int) -> Totals:
        """`slots` are as the product left them."""
        program = self._program(("check", careful, round), lambda rows: self._check(rows, careful, round), rows)
        library, device = self.library, self._device
        if self.is_sketched:
            slots[_SKETCH] = operands.weight(self._validated.swapped)._sketch_address
        with device.made_current():
            slots[_TOTALS], mailbox = device.mailbox()
            program.enqueue(library, slots, self._validated.whole_alpha(operands), operands.beta)
            device.cuda.runtime.streamSynchronize(library.stream(device.index))
        return Totals.of(_TOTALS_LAYOUT.unpack_from(mailbox))

    def store(self, rows: int, result: Any, out: Any) -> None:
        library = self.library
        library.written(out)
        slots = slot_addresses(a=library.address(result), out=library.address(out))
        self._program("store", self._storing, rows).run(library, slots)

    def is_capturing(self) -> bool:
        return self._device.is_capturing(self.library)

    def _plan(self, method: Method, rows: int, ignores_out: bool, keeping: Keeping, backend: Backend) -> Any:
        def plan(rows: int) -> Plan | Refusal:
            product = self._product(rows, ignores_out)._replace(keeping=keeping)
            return backend.plan(product, method, self._device.capability)

        return self._planned((backend, method, ignores_out, keeping), plan, rows)

    def _planned(self, key: object, make: Callable[[int], Any], rows: int) -> Any:
        if not self._any_rows:
            return make(rows)
        if (plans := self._plans.get(key)) is None:
            plans = self._plans[key] = ForAnySize()
        return plans(make, rows)

    def _program(self, key: object, make: Callable[[int], Plan], rows: int) -> Program:
        if (program := self._programs.get((key, rows))) is None:
            if len(self._programs) >= _KEPT_PROGRAMS:
                self._programs.clear()
            program = self._programs[key, rows] = Program(self._planned(key, make, rows), self._device)
        return program

    def _sized(self, rows: int) -> tuple[Arguments, Validated]:
        if not self._any_rows:
            return self._arguments, self._validated
        geometry = self._validated.geometry._replace(m=rows, result=self._result(rows))
        return with_rows(self._arguments, rows), self._validated._replace(geometry=geometry)

    def _result(self, rows: int) -> Shape:
        result = self._validated.geometry.result
        return (*result[:-2], rows, result[-1]) if self._any_rows else result

    def _product(self, rows: int, ignores_out: bool, as_values: bool = False) -> Product:
        (arguments, validated), circumstances = self._sized(rows), self._circumstances
        if ignores_out:
            arguments, circumstances = arguments._replace(out=None), circumstances._replace(overlaps=NO_OVERLAPS)
        return product_of(arguments, validated, circumstances, as_values)

    def _check(self, rows: int, careful: bool, round: int) -> Plan:
        product, along_rows = self._product(rows, ignores_out=True, as_values=True), self._validated.along_rows
        n, k = (product.b.T if along_rows else product.b).shape[-2:]
        return check_plan(product, sketch_view(n, k, along_rows) if self.is_sketched else None, careful, round)

    def _storing(self, rows: int) -> Plan:
        signature = self._sized(rows)[0].out
        assert signature is not None
        out = stored_view(Slot.OUT, signature).broadcast((1, 1, *signature.shape)[-max(len(signature.shape), 2) :])
        return Plan((finish(out, [dense_view(Slot.A, out.dtype, out.shape)]),))
