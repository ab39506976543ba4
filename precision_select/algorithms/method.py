"""What every algorithm supplies: its candidates, its error, its time, its plan and its imitation.

Errors are ||result - exact|| / max(||exact||, s), as docs/accuracy.md defines it. Times are estimates, and count
conversions and launches. Their form and constants come from timing the benchmark's sweep on an H100.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Self, TypeAlias

from ..device.blas.interface import BlasApi, RefusedError
from ..device.plans import Plan
from ..device.resources import DeviceResources
from ..dtypes import F16, F32, DType, is_double, unit_roundoff
from ..hardware.rates import Rates
from ..precisions import TRAITS, Precision, Traits
from ..rounding import Array
from .problem import Problem
from .product import Product, Target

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


@dataclass(frozen=True)
class Method(ABC):
    """One way to run a product. An algorithm is a subclass, and adds the fields that its methods differ in."""

    precision: Precision
    certified: bool = field(default=False, kw_only=True)  # a certificate vouches for each element, or has it redone

    precisions: ClassVar[tuple[Precision, ...]]  # those that the algorithm computes
    # Naming such a precision does not lower float64, as it has FP64's error by default.
    has_fp64_error: ClassVar[bool] = False
    # Its finest method has a proved bound, also for values that are too large or small to be measured.
    can_prove_any_range: ClassVar[bool] = False
    # What a decision shows, unless the user has named the method's own precision.
    chosen_as: ClassVar[Precision | None] = None
    # After its plan has given up on doubted data, so many calls go straight to the library.
    paused_calls: ClassVar[int] = 0

    @property
    def traits(self) -> Traits:
        return TRAITS[self.precision]

    @property
    def name(self) -> str:
        """As timings are stored under it."""
        return f"{self.precision}/{self.stored_number}" if self.stored_number else self.precision.value

    @property
    def waits(self) -> bool:
        """Whether the host waits for its certificate, and may then leave the product to the library."""
        return self.certified

    # Candidates.

    @classmethod
    def usual(cls, problem: Problem, precision: Precision) -> Self:
        """What the precision's name means."""
        return cls(precision)

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> Iterable[Self]:
        """Ever more accurate methods for a tolerance to choose from, from `start` on if that is given."""
        return [cls.usual(problem, precision)]

    @classmethod
    def accurate_candidates(cls, problem: Problem) -> Iterable[Self]:
        """Its methods that keep the promise of `accurate` for these float32, float64 or complex operands."""
        return ()

    def for_card(self, rates: Rates) -> Self:
        """Its form for a card with these rates."""
        return self

    def variants(self) -> list[Self]:
        """Methods with its error, among which only a measurement can choose."""
        return [self]

    def on_doubted_data(self) -> Self | None:
        """A method that takes as long as this one would if its certificate doubted everything, for timing that."""
        return None

    def for_doubts(self, gains: bool | None, may_wait: bool) -> Self:
        """`gains` says whether `on_doubted_data` has beaten the library. It is None if that was not timed."""
        return self

    def is_offered(self, problem: Problem, fastest: bool) -> bool:
        """Whether a tolerance may lead to it. `fastest` is true where the tolerance alone decides."""
        return True

    def remark(self, problem: Problem) -> str | None:
        """What a decision's reason should add about it."""
        return None

    @property
    def stored_number(self) -> int | None:
        """Pickles and exported graphs keep a method as its precision, this number and `certified`."""
        return None

    @classmethod
    def restored(cls, precision: Precision, number: int | None, certified: bool) -> Self:
        return cls(precision, certified=certified)

    # Errors.

    def expected_error(self, problem: Problem) -> float:
        """An upper estimate, tested on data of many kinds."""
        return self.working_error(problem) + unit_roundoff(problem.out_dtype)

    @abstractmethod
    def working_error(self, problem: Problem) -> float:
        """The part of `expected_error` that comes before the result is rounded to its type."""

    @abstractmethod
    def typical_error(self, problem: Problem) -> float:
        """What normally distributed data gets, where roundings are independent."""

    def proved_error(self, problem: Problem) -> float:
        """A bound for any data whose results do not underflow. It is infinite where range could be lost on the way."""
        # A centred line's error goes with its rest, which can be larger than the line where that has zeros.
        is_unbounded = problem.out_dtype == F16 or self.narrows_range(problem) or problem.is_centred_in(self.precision)
        return math.inf if is_unbounded else self._bound(problem)

    def _bound(self, problem: Problem) -> float:
        return math.inf

    def may_underflow(self, problem: Problem) -> bool:
        """Whether terms or results can be subnormal at sizes that a check in FP64 still measures."""
        return not (is_double(problem.out_dtype) and is_double(self.traits.accumulate_dtype))

    def least_proved_size(self, problem: Problem, rows: int, alpha: float) -> float:
        """Above this norm of the result, what underflows is nothing beside `proved_error`."""
        if self.traits.rounds_in_gemm:  # it may lose a subnormal input, however large the result is
            return math.inf
        lost = _LEAST_NORMAL * (alpha * problem.k + 1) * math.sqrt(problem.batch * rows * problem.n)
        return 1000 * lost / unit_roundoff(F32)

    def narrows_range(self, problem: Problem) -> bool:
        """Whether an operand or the result can hold values that the accumulator cannot."""
        dtypes = *problem.dtypes, problem.out_dtype
        return any(map(is_double, dtypes)) and not is_double(self.traits.accumulate_dtype)

    # Time.

    def cost_curve(self, problem: Problem, rates: Rates) -> Curve:
        """It gives the longer of the host's time and the GPU's, as the two overlap."""
        if (tflops := rates.tflops(self.precision)) == 0:
            return lambda _: math.inf
        return self._curve(problem, 2 * (4 if problem.is_complex else 1) * 1e-6 / tflops, rates)

    @abstractmethod
    def _curve(self, problem: Problem, per_term: float, rates: Rates) -> Curve:
        """`per_term` is the microseconds of one multiplication and addition."""

    # Running on a GPU. The product has no empty dimension.

    def kernel_plan(self, product: Product, target: Target) -> Plan | None:
        """A plan that needs no cuBLAS, where that is the faster one."""
        return None

    def cublas_plan(self, product: Product, target: Target) -> Plan:
        raise RefusedError(f"{self.precision} has no plan for cuBLAS")

    def examine(self, device: DeviceResources, api: BlasApi, may_wait: Callable[[], bool]) -> str | None:
        """It raises `RefusedError` if this cuBLAS cannot be trusted, and says why if it would gain no time."""
        return None

    def if_refused(self, problem: Problem) -> Precision | None:
        """What runs in its place if no back end accepts its plan."""
        return None

    # Running on the host.

    @abstractmethod
    def imitate(self, a: Array, b: Array) -> Array:
        """a @ b.T for operands that are scaled and rounded already, with the sums that a GPU would make."""

    def reads_in_place(self, own: DType | None, other: DType | None) -> bool:
        """Whether it takes an operand as it is, neither scaled nor rounded. None is a prepared or quantized weight."""
        return self.certified  # a certificate has to know the operands' own type

    def for_reals(self) -> Self:
        """The same, for the real product that stands for a complex one and has twice as many terms."""
        return self


def overlapped(device_us: float, host_us: float) -> float:
    """A rounded maximum: where the two are near each other, either may turn out the longer."""
    return (device_us**6 + host_us**6) ** (1 / 6)
