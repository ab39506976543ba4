"""What a validated and decided call does each time that it is repeated."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..arrays.base import Library
from ..backends import host
from ..backends.program import Program
from ..cuda.views import Slot
from ..errors import BadValueError
from ..planning.plan import Plan
from ..policies.problem import Decision
from ..specs import Shape
from ..weights.weight import Weight
from .observers import observe
from .validation import Validated

_OUT, _WEIGHT_EXPONENTS = int(Slot.OUT), int(Slot.WEIGHT_EXPONENTS)


class Operands(NamedTuple):
    """A call's values. The hot path passes them as a plain tuple."""

    a: Any
    b: Any
    c: Any
    bias: Any
    out: Any
    alpha: complex
    beta: complex


class Runner(Protocol):
    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any: ...


class Route:
    def __init__(self, decision: Decision, plan: Plan | None, prints: bool) -> None:
        self.decision, self.plan, self._prints = decision, plan, prints

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.decision.reason} {self.plan or ''}>"

    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any:
        observe(keywords[0], self.decision, self.plan, self._prints)
        return self.execute(operands, slots)

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        raise NotImplementedError


class DeviceRoute(Route):
    def __init__(self, decision: Decision, program: Program, validated: Validated, shape: Shape, prints: bool) -> None:
        super().__init__(decision, program.plan, prints)
        self._program, self._device, self._library = program, program.device, validated.library
        self._allocate = self._library.allocator(shape, decision.out_dtype, self._device.index)
        is_scaled = validated.encoding is not None and validated.encoding.scaled
        self._scaled_weight = (0 if validated.swapped else 1) if is_scaled else None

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
        if self._scaled_weight is not None:
            slots[_WEIGHT_EXPONENTS] = operands[self._scaled_weight]._exponents_address
        self._program.enqueue(self._library, slots, alpha, beta)
        return out


class HostRoute(Route):
    def __init__(self, decision: Decision, validated: Validated, linear: bool, prints: bool) -> None:
        super().__init__(decision, None, prints)
        self._library, self._shape, self._linear = validated.library, validated.geometry.result, linear

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        given, library, dtype = Operands(*operands), self._library, self.decision.out_dtype
        if given.out is not None and not library.is_writable(given.out):
            raise BadValueError("out must be writable; got a read-only or broadcast array")
        a = np.atleast_2d(self._values(given.a))
        parts = [host.multiply(a, slab, self.decision._method, dtype) for slab in self._slabs(given.b)]
        sums = (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)).reshape(self._shape)
        c = self._values(given.c) if given.beta else None
        result = host.finish(sums, given.alpha, given.beta, c, self._values(given.bias), dtype)
        if given.out is None:
            return library.from_numpy(result)
        library.written(given.out)
        library.to_numpy(given.out)[...] = result
        return given.out

    def _values(self, operand: Any) -> Any:
        if operand is None or isinstance(operand, Weight):
            return operand and operand._host_values()
        array = self._library.to_numpy(operand)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def _slabs(self, b: Any) -> Iterable[Any]:
        if isinstance(b, Weight):
            return (b.T if self._linear else b)._host_slabs()
        b = self._values(b).T if self._linear else self._values(b)
        return [b[:, None] if b.ndim == 1 else b]


class ExpandingRoute(Route):
    """Turns a weight that no plan can read into values, and gives them to another route."""

    def __init__(self, inner: Route, slot: Slot, library: Library, prints: bool) -> None:
        super().__init__(inner.decision, inner.plan, prints)
        self._inner, self._slot, self._library = inner, slot, library

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        values = operands[self._slot]._values(self._library)
        slots[self._slot] = self._library.address(values)
        return self._inner.execute(tuple(values if i == self._slot else x for i, x in enumerate(operands)), slots)


class HandOver:
    """For arrays that their front end must see first, as when PyTorch records gradients. It calls back."""

    def __init__(self, step_in: Callable[..., Any], linear: bool) -> None:
        self._step_in, self._linear = step_in, linear

    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any:
        return self._step_in(operands, self._linear, keywords)
