"""What the policies ask about one product in one precision.

Errors are ||result - exact|| / max(||exact||, s), as docs/accuracy.md defines it. Times count conversions and launches;
their form and constants come from timing every precision over the benchmark's sweep on an H100.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeAlias

from ...dtypes import F16, F32, is_double, unit_roundoff
from ...hardware.rates import Rates
from ...precisions import TRAITS, Method, Precision
from ..problem import Problem

# Gives the microseconds for a number of rows. All that does not depend on the rows has been worked out already.
Curve: TypeAlias = Callable[[int], float]

# The root mean square of a rounding's relative error, over its largest.
TYPICAL_SHARE = 0.425
# The host's time for a call of ours and for one of cuBLAS, counted in kernel launches.
CALL_LAUNCHES, GEMM_LAUNCHES = 2.3, 1.7
KERNEL_LATENCY_US = 2.5
CENTRING_KERNELS = 4  # on data without a mean they move next to nothing
# FP32's, and BF16's.
_LEAST_NORMAL = 2.0**-126


class PrecisionModel(ABC):
    """In each method, `piece` is that of a `Method`."""

    # Naming such a precision does not lower float64, as it has FP64's error by default.
    has_fp64_error = False
    # A finer piece gives a proved bound in the end, also for values that are too large or small to be measured.
    can_prove_any_range = False
    piece_counts_moduli = False
    shape_picks_piece = False  # which piece is fastest depends on the shape

    def __init__(self, problem: Problem, precision: Precision) -> None:
        self.problem, self.precision, self.traits = problem, precision, TRAITS[precision]

    def expected_error(self, piece: int | None) -> float:
        """An upper estimate, tested on data of many kinds."""
        return self.working_error(piece) + unit_roundoff(self.problem.out_dtype)

    @abstractmethod
    def working_error(self, piece: int | None) -> float:
        """The part of `expected_error` that comes before the result is rounded to its type."""

    @abstractmethod
    def typical_error(self, piece: int | None) -> float:
        """What normally distributed data gets, where roundings are independent."""

    def proved_error(self, piece: int | None) -> float:
        """A bound for any data whose results do not underflow. It is infinite where range could be lost on the way."""
        # A centred line's error goes with its rest, which can be larger than the line where that has zeros.
        is_unbounded = self.problem.out_dtype == F16 or self.narrows_range or self.problem.is_centred_in(self.precision)
        return math.inf if is_unbounded else self._bound(piece)

    @abstractmethod
    def _bound(self, piece: int | None) -> float: ...

    @property
    def may_underflow(self) -> bool:
        """Whether terms or results can be subnormal at sizes that a check in FP64 still measures."""
        return not (is_double(self.problem.out_dtype) and is_double(self.traits.accumulate_dtype))

    def least_proved_size(self, rows: int, alpha: float) -> float:
        """Above this norm of the result, what underflows is nothing beside `proved_error`."""
        problem = self.problem
        if self.traits.rounds_in_gemm:  # it may lose a subnormal input, however large the result is
            return math.inf
        lost = _LEAST_NORMAL * (alpha * problem.k + 1) * math.sqrt(problem.batch * rows * problem.n)
        return 1000 * lost / unit_roundoff(F32)

    @property
    def narrows_range(self) -> bool:
        """Whether an operand or the result can hold values that the accumulator cannot."""
        dtypes = *self.problem.dtypes, self.problem.out_dtype
        return any(map(is_double, dtypes)) and not is_double(self.traits.accumulate_dtype)

    @property
    def default_piece(self) -> int | None:
        return self.traits.longest_piece

    @abstractmethod
    def pieces(self, first: int | None, needs_fp32_inputs: bool) -> Iterable[int | None]:
        """The ways to run it, fastest first, starting from `first` if that is given."""

    def is_offered(self, fastest: bool) -> bool:
        """Whether a tolerance may lead to it. `fastest` is true where the tolerance alone decides."""
        return True

    @abstractmethod
    def remark(self, method: Method) -> str | None:
        """What a decision's reason should add about the method."""

    def cost_curve(self, method: Method, rates: Rates) -> Curve:
        """It gives the longer of the host's time and the GPU's, as the two overlap."""
        if (tflops := rates.tflops(self.precision)) == 0:
            return lambda _: math.inf
        return self._curve(method, 2 * (4 if self.problem.is_complex else 1) * 1e-6 / tflops, rates)

    @abstractmethod
    def _curve(self, method: Method, per_term: float, rates: Rates) -> Curve:
        """`per_term` is the microseconds of one multiplication and addition."""
