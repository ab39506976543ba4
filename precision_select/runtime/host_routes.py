"""A route on the host, which imitates a GPU's rounding."""

from typing import Any

import numpy as np

from ..algorithms.checks import imitation as probes
from ..algorithms.checks.verdicts import ProbeTotals
from ..algorithms.host import products
from ..algorithms.host.lines import Lines
from ..device.views import Addresses
from ..rounding import Array
from ..weights.weight import Weight
from .operands import Operands
from .routes import Route
from .validation import check_writable


class HostRoute(Route):
    def execute(self, operands: Operands, addresses: Addresses) -> Any:
        if operands.out is not None:
            check_writable(self.library, operands.out)
        dtype, (c, bias) = self.problem.out_dtype, self._addends(operands)
        (a, b), method = self._lines(operands), self.decision._method
        sums = products.multiply(a, b, method, self.call.validated.geometry.matrices, dtype, self.problem.may_centre)
        if method.precision is not self.problem.native_precision and self._is_gram(operands):
            sums = np.where(np.tri(sums.shape[-1], dtype=bool), sums, sums.mT)
        shape, alpha = self.call.validated.geometry.result, self.call.validated.whole_alpha(operands)
        result = products.finish(sums.reshape(shape), alpha, operands.beta, c, bias, dtype)
        return self.library.as_result(result) if operands.out is None else self._write(result, operands.out)

    def _is_gram(self, operands: Operands) -> bool:
        if (
            isinstance(operands.a, Weight)
            or isinstance(operands.b, Weight)
            or min(operands.a.ndim, operands.b.ndim) < 2
        ):
            return False
        a, b = self.library.to_numpy(operands.a), self.library.to_numpy(operands.b)
        b = b if operands.linear else b.mT
        return (a.ctypes.data, a.dtype, a.shape, a.strides) == (b.ctypes.data, b.dtype, b.shape, b.strides)

    def probe(self, operands: Operands, addresses: Addresses, result: Any, careful: bool, round: int) -> ProbeTotals:
        validated, (a, b), sketch = self.call.validated, self._lines(operands), None

        def as_matrices(array: Array) -> Array:
            matrices = np.broadcast_to(array, validated.geometry.result).reshape(validated.geometry.matrices)
            return matrices.mT if validated.swapped else matrices

        factors = zip((operands.beta, 1), self._addends(operands), strict=True)
        addends = [(factor, as_matrices(addend)) for factor, addend in factors if addend is not None]
        if validated.is_sketched:
            sketch = getattr(operands, validated.weight_slot)._host_sketch(validated.along_rows)
        a, b = (b, a) if validated.swapped else (a, b)
        return probes.totals(
            a, b, as_matrices(self.library.to_numpy(result)), validated.whole_alpha(operands), addends, sketch, round
        )

    def store(self, result: Any, out: Any) -> None:
        check_writable(self.library, out)
        self._write(self.library.to_numpy(result), out)

    def _write(self, result: Array, out: Any) -> Any:
        self.library.written(out)
        self.library.to_numpy(out)[...] = result
        return out

    def _addends(self, operands: Operands) -> list[Array | None]:
        arrays = (
            x if x is None else self.library.to_numpy(x) for x in (operands.c if operands.beta else None, operands.bias)
        )
        return [x if x is None else x.astype(x.dtype.newbyteorder("="), copy=False) for x in arrays]

    def _lines(self, operands: Operands) -> tuple[Lines, Lines]:
        def lines(operand: Any, transposed: bool) -> Lines:
            if isinstance(operand, Weight):
                return (operand.T if transposed else operand)._host_lines()
            array = self.library.to_numpy(operand)
            return Lines.of(array[None] if array.ndim == 1 else array.mT if transposed else array)

        return lines(operands.a, False), lines(operands.b, not operands.linear)
