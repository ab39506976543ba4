"""A validated call on the host."""

from typing import Any

import numpy as np

from ..backends import host, host_probes
from ..backends.host_lines import Lines
from ..policies.measurement import Totals
from ..policies.problem import Decision
from ..rounding import Array
from ..weights.weight import Weight
from .options import Options
from .requests import chooser_for
from .routable import Operands
from .routes import Route
from .validation import Arguments, Validated, check_writable


class HostProduct:
    device: int | None = None
    has_quick_check = False

    def __init__(self, arguments: Arguments, validated: Validated, options: Options) -> None:
        self._validated, self.library, self._linear = validated, validated.library, arguments.linear
        self.options, self.chooser = options, chooser_for(validated.problem, None, options, validated.encoding)
        self.is_sketched, self.is_swapped = validated.is_sketched, validated.swapped
        geometry = validated.geometry
        self._matrices = (*geometry.batch, geometry.m, geometry.n)

    def route(self, decision: Decision, rows: int, ignores_out: bool = False) -> Route:
        return HostRoute(self, rows, decision)

    def multiply(self, given: Operands, decision: Decision) -> Any:
        if given.out is not None:
            check_writable(self.library, given.out)
        sums = host.multiply(*self._lines(given), decision._method, self._matrices, decision.out_dtype)
        c, bias = self._addends(given)
        shape, alpha = self._validated.geometry.result, self._validated.whole_alpha(given)
        result = host.finish(sums.reshape(shape), alpha, given.beta, c, bias, decision.out_dtype)
        return self.library.from_numpy(result) if given.out is None else self._write(result, given.out)

    def probe(self, rows: int, operands: Operands, slots: list[int], result: Any, careful: bool, round: int) -> Totals:
        validated, (a, b), sketch = self._validated, self._lines(operands), None

        def as_matrices(array: Array) -> Array:
            matrices = np.broadcast_to(array, validated.geometry.result).reshape(self._matrices)
            return matrices.mT if validated.swapped else matrices

        factors = zip((operands.beta, 1), self._addends(operands), strict=True)
        addends = [(factor, as_matrices(addend)) for factor, addend in factors if addend is not None]
        if self.is_sketched:
            sketch = operands.weight(validated.swapped)._host_sketch(validated.along_rows)
        a, b = (b, a) if validated.swapped else (a, b)
        return host_probes.totals(
            a, b, as_matrices(self.library.to_numpy(result)), validated.whole_alpha(operands), addends, sketch, round
        )

    def store(self, rows: int, result: Any, out: Any) -> None:
        check_writable(self.library, out)
        self._write(self.library.to_numpy(result), out)

    def is_capturing(self) -> bool:
        return False

    def _write(self, result: Array, out: Any) -> Any:
        self.library.written(out)
        self.library.to_numpy(out)[...] = result
        return out

    def _addends(self, given: Operands) -> list[Array | None]:
        arrays = (x if x is None else self.library.to_numpy(x) for x in (given.c if given.beta else None, given.bias))
        return [x if x is None else x.astype(x.dtype.newbyteorder("="), copy=False) for x in arrays]

    def _lines(self, given: Operands) -> tuple[Lines, Lines]:
        def lines(operand: Any, turned: bool) -> Lines:
            if isinstance(operand, Weight):
                return (operand.T if turned else operand)._host_lines()
            array = self.library.to_numpy(operand)
            return Lines.of(array[None] if array.ndim == 1 else array.mT if turned else array)

        return lines(given.a, False), lines(given.b, not self._linear)


class HostRoute(Route):
    product: HostProduct

    def execute(self, operands: tuple[Any, ...], slots: list[int]) -> Any:
        return self.product.multiply(Operands(*operands), self.decision)
