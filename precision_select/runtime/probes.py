"""Measuring one result's error, also where infinities in `c` or the bias hide it."""

import functools
import math
from typing import Any

import ml_dtypes

from ..algorithms.checks.verdicts import ProbeTotals
from ..algorithms.method import Method
from ..arrays.norms import finite_norm
from ..device.views import Addresses
from ..dtypes import unit_roundoff
from .executors import Executor
from .operands import Operands


class Probe:
    """Call it with whether to be careful, and the round."""

    def __init__(
        self, executor: Executor, rows: int, method: Method, operands: Operands, addresses: Addresses, result: Any
    ) -> None:
        self._executor, self._rows, self._method = executor, rows, method
        self._operands, self._addresses, self._result = operands, addresses, result

    def __call__(self, careful: bool, round: int) -> ProbeTotals:
        operands = self._operands
        totals = self._executor.probe(self._rows, operands, self._addresses, self._result, careful, round)
        if not (careful and totals.dropped) or (operands.c is None and operands.bias is None):
            return totals
        # A probe sums along a row, so one infinity hides the whole row. A causal mask has one in nearly all.
        # The product alone is then measured: its error is at least that of the elements which stay finite.
        bare = self._executor.without_addends.probe(self._rows, *self._bare_product, careful, round)
        if bare.dropped >= totals.dropped:
            return totals
        size, rounding = self._finite_size, self._rounding if bare.term_squares else 0.0
        residuals = [residual + rounding * rounding for residual in bare.residuals]
        return bare._replace(residuals=residuals, result_squares=size * size)

    @functools.cached_property
    def _bare_product(self) -> tuple[Operands, Addresses, Any]:
        given, addresses = self._operands, dict(self._addresses)
        operands = Operands(given.a, given.b, alpha=given.alpha, linear=given.linear)
        execute = self._executor.without_addends.bind(self._method, self._rows, ignores_out=True)
        return operands, addresses, execute(operands, addresses)

    @functools.cached_property
    def _finite_size(self) -> float:
        return finite_norm(self._executor.library, self._result, self._executor.problem.out_dtype)

    @property
    def _rounding(self) -> float:
        """The norm of what rounding to the result's type adds, if it is spread evenly up to half a step."""
        dtype, count = self._executor.problem.out_dtype, math.prod(self._result.shape)
        of_subnormals = float(ml_dtypes.finfo(dtype).smallest_subnormal) / 2 * math.sqrt(count)
        return math.hypot(unit_roundoff(dtype) * self._finite_size, of_subnormals) / math.sqrt(3)
