"""What a validated and decided call does each time that it is repeated."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from ..backends.program import Program
from ..cuda.views import Slot
from ..planning.plan import Plan
from ..policies.op_names import Op
from ..policies.problem import Decision
from ..specs import Shape
from ..weights.device_views import EXPONENT_SLOTS
from .observers import observe
from .recorded_runs import Recordable
from .recorders import recorders
from .routable import Routable
from .validation import Validated

_OUT = int(Slot.OUT)


class Runner(Protocol):
    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any: ...


class Route(Recordable):
    def __init__(self, product: Routable, rows: int, decision: Decision) -> None:
        super().__init__(product, rows, decision)
        self._prints = product.options.prints

    @property
    def plan(self) -> Plan | None:
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.decision.reason} {self.plan or ''}>"

    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any:
        if recorders:
            return self.run_recorded(operands, slots, keywords[0])
        observe(keywords[0], self.decision, self, self._prints)
        return self.execute(operands, slots)

    def attempt(self, operands: tuple[Any, ...], slots: list[int], op: Op) -> tuple[Any, "Route"]:
        observe(op, self.decision, self, self._prints)
        return self.execute(operands, slots), self

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        raise NotImplementedError


class DeviceRoute(Route):
    def __init__(
        self,
        product: Routable,
        rows: int,
        decision: Decision,
        replan: Callable[[], Plan],
        program: Program,
        validated: Validated,
        shape: Shape,
    ) -> None:
        super().__init__(product, rows, decision)
        self._replan, self.kept = replan, program.kept
        self._program, self._device, self._library = program, program.device, validated.library
        self._allocate = self._library.allocator(shape, decision.out_dtype, self._device.index)
        self._scaled_weights = [(slot, EXPONENT_SLOTS[slot]) for slot in validated.scaled_weights]
        self._whole_alpha = validated.whole_alpha if validated.weights_with_factor else None

    @functools.cached_property
    def plan(self) -> Plan:
        """Made again when it is first asked for: thousands of plans would slow the garbage collector down."""
        return self._replan()

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        if not self._device.is_current():
            with self._device.current():
                return self.execute(operands, slots)
        _, _, _, _, out, alpha, beta = operands
        if out is None:
            out = self._allocate()
            slots[_OUT] = self._library.address(out)
        else:
            self._library.written(out)
        for weight, exponents in self._scaled_weights:
            slots[exponents] = operands[weight]._exponents_address
        if self._whole_alpha:
            alpha = self._whole_alpha(operands)
        self._program.enqueue(self._library, slots, alpha, beta)
        return out
