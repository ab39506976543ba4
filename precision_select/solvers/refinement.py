"""A float64 system from the library's float32 LU factors, refined with FP64 residuals until each equation holds."""

import math
from dataclasses import dataclass
from typing import Any

from ..dtypes import F32, F64, unit_roundoff
from ..precisions import Precision
from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times, probes
from .blocking import strips

_USUAL_STEPS, _MOST_STEPS = 5, 30
_STEP_LAUNCHES, _SCALING_PASSES = 70, 12
# We accept √n roundings. We go on to so many, which is what an FP64 solver leaves, while steps still help.
_WANTED_ROUNDINGS = 4
_MOST_OF_PROBE = 1e-7  # of the random right-hand side, a singular matrix leaves a residual of about 1/√n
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
        ours += step + costs.launches_us(arithmetic, _STEP_LAUNCHES)  # for the last test
        applies = arithmetic.dtype == F64 and rates.has_slow_fp64
        return Times(costs.lu_us(arithmetic, n, n) + waiting + solving, ours if applies else math.inf)

    def run(self, arithmetic: Arithmetic) -> Any:
        routines, a, b, (n, columns) = arithmetic.routines, self.a, self.b, self.b.shape
        # Rows and columns are scaled to a like size, so that they fit FP32.
        of_rows = 1 / routines.largest(a, 1)[:, None]
        narrow = arithmetic.copy(a * of_rows, "F", F32)
        of_columns = 1 / routines.largest(narrow, 0)
        narrow *= of_columns
        size, of_columns = abs(narrow).sum(1).max(), arithmetic.cast(of_columns)[:, None]
        factors = routines.lu_factor(narrow)
        del narrow

        # A singular matrix can solve a consistent right-hand side, but not a random one. So that is solved too.
        probe = probes(arithmetic, n)[:, :1] / of_rows
        x, residual = (routines.empty(b, (n, columns + 1), "F") for _ in range(2))

        def take_right_sides() -> None:
            arithmetic.assign(residual[:, :columns], b)
            residual[:, columns:] = probe

        x[...] = 0
        take_right_sides()
        least = {False: math.inf, True: math.inf}
        for steps in range(1, _MOST_STEPS + 1):
            residual *= of_rows
            residual /= (unit := routines.largest(residual, 0) + _TINY)
            arithmetic.assign(residual, routines.lu_solve(factors, arithmetic.copy(residual, "F", F32)))
            residual *= unit
            residual *= of_columns
            x += residual
            take_right_sides()
            arithmetic.subtract(residual, a, x)
            # The error in norm costs little, and has to be small before the one in each equation can be.
            scaled = routines.largest(residual * of_rows, 0)
            found = _roundings(scaled / (routines.largest(x / of_columns, 0) * size + _TINY))
            if is_near := found <= math.sqrt(n):
                found = self._componentwise(arithmetic, x[:, :columns], residual[:, :columns])
            theirs, ours = self._times(arithmetic, steps + 1)
            is_stuck = not found < least[is_near] / 2 or (steps >= _USUAL_STEPS and ours > theirs)
            if is_stuck or found <= _WANTED_ROUNDINGS:
                break
            least[is_near] = found
        if not found <= math.sqrt(n):
            raise RejectedError("FP32 factors did not lead ours to FP64's accuracy in each equation")
        if not float(scaled[-1]) < _MOST_OF_PROBE:
            raise RejectedError("it may be singular")
        return x[:, :columns]

    def _componentwise(self, arithmetic: Arithmetic, x: Any, residual: Any) -> float:
        """The largest residual beside its own equation's terms, in roundings, as in LAPACK's `dgerfs`."""
        sizes, worst = abs(x), []
        for rows in strips(slice(0, len(x)), len(x), 1):
            terms = arithmetic.product(abs(self.a[rows]), sizes)
            terms += abs(self.b[rows]) + _TINY
            worst.append((abs(residual[rows]) / terms).max())
        return max(map(_roundings, worst))


def _roundings(errors: Any) -> float:
    largest = float(errors.max())
    return largest / unit_roundoff(F64) if math.isfinite(largest) else math.inf
