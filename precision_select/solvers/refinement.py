"""A float64 system from the library's float32 LU factors, refined with FP64 residuals, as in LAPACK's `dsgesv`."""

import math
from dataclasses import dataclass
from typing import Any

from ..dtypes import F32, F64, unit_roundoff
from ..precisions import Precision
from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times

_USUAL_STEPS, _MOST_STEPS = 5, 30
_STEP_LAUNCHES, _SCALING_PASSES = 70, 12
# LAPACK's test allows √n roundings. We go on to so many, which is what its FP64 solver leaves, while steps still help.
_WANTED_ROUNDINGS = 4
_TINY = 1e-300  # it keeps a right-hand side of zeros from giving 0 / 0


@dataclass
class RefinedSolve(Factorization):
    """x, in Fortran's order, for a @ x = b."""

    a: Any
    b: Any

    def times(self, arithmetic: Arithmetic) -> Times:
        return self._times(arithmetic, _USUAL_STEPS)

    def _times(self, arithmetic: Arithmetic, steps: int) -> Times:
        (n, columns), rates = self.b.shape, arithmetic.rates
        lu, solving = costs.arithmetic_us(arithmetic, n**3 / 3), costs.arithmetic_us(arithmetic, n * n * columns)
        waiting, speed = 2 * costs.solving_us(arithmetic, n, 0), rates.tflops(Precision.F32_F32) / rates.f64_f64 / 2
        step = (
            waiting
            + solving / speed
            + arithmetic.time_us(n, columns, n)
            + costs.launches_us(arithmetic, _STEP_LAUNCHES)
        )
        step += costs.reading_us(arithmetic, 2 * _SCALING_PASSES * n * columns)
        ours = (
            costs.lu_latency_us(n) + lu / speed + costs.reading_us(arithmetic, _SCALING_PASSES * n * n) + steps * step
        )
        return Times(costs.lu_latency_us(n) + lu + waiting + solving, ours if rates.has_slow_fp64 else math.inf)

    def run(self, arithmetic: Arithmetic) -> Any:
        routines, a, b, n = arithmetic.routines, self.a, self.b, len(self.a)
        # Rows and columns are scaled to a like size. So they fit FP32, and the test also sees those in small units.
        size, of_rows = abs(a).sum(1).max(), 1 / routines.largest(a, 1)[:, None]
        narrow = arithmetic.copy(a * of_rows, "F", F32)
        of_columns = 1 / routines.largest(narrow, 0)
        narrow *= of_columns
        scaled_size, of_columns = abs(narrow).sum(1).max(), routines.arrays.cast(of_columns, F64)[:, None]
        factors = routines.lu_factor(narrow)
        del narrow

        def roundings(residual: Any, x: Any, size: Any) -> Any:
            return (routines.largest(residual, 0) / (routines.largest(x, 0) * size + _TINY)).max() / unit_roundoff(F64)

        x, residual, least = routines.empty(b, b.shape, "F"), arithmetic.copy(b, "F"), math.inf
        x[...] = 0
        residual *= of_rows
        for steps in range(1, _MOST_STEPS + 1):
            residual /= (unit := routines.largest(residual, 0) + _TINY)
            arithmetic.assign(residual, routines.lu_solve(factors, arithmetic.copy(residual, "F", F32)))
            residual *= unit
            residual *= of_columns
            x += residual
            arithmetic.assign(residual, b)
            arithmetic.subtract(residual, a, x)
            plain = roundings(residual, x, size)
            residual *= of_rows
            scaled = roundings(residual, x / of_columns, scaled_size)
            plain, scaled = float(plain), float(scaled)
            found = max(plain, scaled) if math.isfinite(plain + scaled) else math.inf
            theirs, ours = self._times(arithmetic, steps + 1)
            if found <= _WANTED_ROUNDINGS or not found < least / 2 or (steps >= _USUAL_STEPS and ours > theirs):
                break
            least = found
        if not found <= math.sqrt(n):
            raise RejectedError("FP32 factors did not lead ours to FP64's accuracy")
        return x
