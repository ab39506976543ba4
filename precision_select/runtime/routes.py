"""A route: all that is remembered of a call, so that repeating it takes only a look-up and its launches."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from logging import DEBUG
from typing import Any, Protocol, Self

import ml_dtypes

from ..algorithms.checks.verdicts import ProbeTotals, measured_error
from ..algorithms.registry import librarys_method
from ..arrays.norms import finite_norm
from ..device.plans import Plan
from ..device.views import Addresses
from ..dtypes import unit_roundoff
from ..policies.decisions import Decision
from ..policies.op_names import Op
from ..policies.order import Chooser
from ..precisions import TRAITS, Precision
from .operands import Operands
from .recording.observers import is_logged, observe, observers
from .recording.recorders import RecordedCall, is_measured, recorders, start, stop
from .settings.sites import calling_site
from .valid_calls import ValidCall

PAUSED_CALLS = 64  # failures then cost under 2% in all
NO_MEMORY = "there was no memory for its conversions"


class BackOff:
    """After ours has failed, the next calls go straight to the library.

    A failure can be costly: a library empties its pool and collects garbage before it admits a lack of memory.
    """

    def __init__(self, cause: str, calls: int = PAUSED_CALLS) -> None:
        self.cause, self._calls = cause, calls

    def skips(self) -> bool:
        """Whether this call is one of those."""
        self._calls -= 1
        return self._calls >= 0


class Decided:
    """A product and its decision. That is enough to say whether a block would take it from its library."""

    is_unproved = False  # whether only a check can show that it is within its tolerance, underflow aside

    def __init__(self, chooser: Chooser, rows: int, decision: Decision) -> None:
        self.chooser, self.problem, self.rows, self.decision = chooser, chooser.request.problem, rows, decision

    @property
    def insists(self) -> bool:
        """Whether its precision was asked for."""
        return self.chooser.insists_on(self.decision)

    @property
    def has_tolerance(self) -> bool:
        return self.chooser.request.tolerance is not None

    def allows(self, precision: Precision, has_narrow_reductions: bool = False, is_last_resort: bool = True) -> bool:
        """Whether the library's own product in this precision is as accurate as was asked for, with no check.

        With `has_narrow_reductions` it may add the parts of a cut K in 16 bits. Under a tolerance its estimate is
        trusted as a last resort, and otherwise only for IEEE arithmetic in the operands' own type.
        """
        chooser, theirs, is_own = self.chooser, TRAITS[precision], precision is self.problem.native_precision
        if not chooser.admits(precision) or (has_narrow_reductions and chooser.request.imposed):
            return False
        if (tolerance := chooser.request.tolerance) is None:
            is_lower = theirs.accuracy < self.decision._method.traits.accuracy
            return (chooser.is_accurate and is_own) or not (self.insists and is_lower)
        if not is_last_resort:
            # Ours would need no check either. The library's FP16 sums have no guard, though.
            if precision is self.decision._method.precision and not (self.is_unproved or theirs.has_narrow_sums):
                return True
            if theirs.tensor_cores or not is_own:
                return False
        return librarys_method(precision).expected_error(self.problem) <= tolerance


class Check(Protocol):
    """What holds a route's results to a tolerance."""

    def attempt(self, route: "Route", operands: Operands, addresses: Addresses, op: Op) -> tuple[Any, "Route"]:
        """The result, and the route that gave it. After a miss that is another one."""


class Route(Decided, ABC):
    """A call that is validated and decided. It is planned when it first runs, which a caught call may never do."""

    check: Check | None = None
    has_quick_check = False  # whether it can measure an error in FP32, which is faster than in FP64
    back_off: BackOff | None = None  # once it has lacked memory beneath autograd
    _recorded: RecordedCall | None = None
    _has_run = False

    def __init__(self, call: ValidCall, rows: int, decision: Decision, ignores_out: bool = False) -> None:
        """With `ignores_out` it is for the same call without `out`."""
        super().__init__(call.chooser, rows, decision)
        self.call, self.options, self._ignores_out, self.prints = call, call.options, ignores_out, call.options.prints
        self.library, self.device = call.validated.library, call.validated.device

    @abstractmethod
    def execute(self, operands: Operands, addresses: Addresses) -> Any:
        """Run the product, with no check, and tell nobody."""

    @abstractmethod
    def probe(self, operands: Operands, addresses: Addresses, result: Any, careful: bool, round: int) -> ProbeTotals:
        """One round of measuring the result's error. `addresses` are as the product left them."""

    @abstractmethod
    def store(self, result: Any, out: Any) -> None:
        """Copy a result to `out`."""

    @property
    def plan(self) -> Plan | None:
        """Its steps, if it has any to show."""
        return None

    def compile_with_check(self) -> None:
        """Compile its kernels and those of a first check side by side, if it has any."""

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, in which nothing can wait for the GPU."""
        return False

    def deciding(self, decision: Decision, ignores_out: bool = True) -> Self:
        """A route for the same call, with another decision and no check."""
        return type(self)(self.call, self.rows, decision, ignores_out)

    def run(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        if recorders:
            return self._run_recorded(operands, addresses, op)
        if self.check or self.prints or observers or is_logged(DEBUG):
            return self.attempt(operands, addresses, op)[0]
        return self.execute(operands, addresses)

    def attempt(self, operands: Operands, addresses: Addresses, op: Op) -> tuple[Any, "Route"]:
        """See `Check.attempt`."""
        if self.check:
            return self.check.attempt(self, operands, addresses, op)
        observe(op, self.decision, self, self.prints)
        return self.execute(operands, addresses), self

    def recorded_call(self, operands: Operands | None = None) -> RecordedCall:
        """What a recording says of it. Without `operands`, the shapes and types are left to the caller."""
        if operands and self._recorded:
            return self._recorded
        dtypes = [self.problem.a.type.name, self.problem.b.type.name]
        call = RecordedCall(
            shapes=[tuple(operands.a.shape), tuple(operands.b.shape)] if operands else None,
            dtypes=dtypes[::-1] if self.call.validated.swapped else dtypes,
            device=self.device,
            decision=self.decision,
            problem=self.problem._replace(m=self.rows),
            options=self.options,
            is_fixed=self.chooser.fixed is not None or self.options.accurate,
        )
        self._recorded = call if operands else self._recorded
        return call

    def _run_recorded(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        if is_measured() and not self.is_capturing():
            return self._run_measured(operands, addresses, op)
        name, started = op or calling_site(3), start(self.library, self.device)
        result, route = self.attempt(operands, addresses, op)
        stop(started, name, route.recorded_call(operands))
        return result

    @functools.cached_property
    def _without_out(self) -> "Route":
        route = self.deciding(self.decision)
        route.check, route.is_unproved = self.check, self.is_unproved
        return route

    def _run_measured(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        # `out` is written last, as it may be an input that the probes must read.
        out, operands = operands.out, operands.without_out()
        first = self if out is None else self._without_out
        if not first._has_run:  # loading its kernels must not count, so that even a single call gets its true time
            first._has_run = first.attempt(operands, addresses, op) is not None
        name, started = op or calling_site(), start(self.library, self.device)
        result, route = first.attempt(operands, addresses, op)
        tallies = stop(started, name, route.recorded_call(operands))
        if not self.problem.is_empty:
            narrows_range = route.decision._method.narrows_range(self.problem)
            error = measured_error(Probe(route, operands, addresses, result), self.has_quick_check, narrows_range)
            for tally in tallies:
                tally.error = max(tally.error or 0.0, error)
        if out is None:
            return result
        self.store(result, out)
        return out


class Probe:
    """Measures one result's error, also where infinities in `c` or the bias hide it. Call it for each round."""

    def __init__(self, route: Route, operands: Operands, addresses: Addresses, result: Any) -> None:
        self._route, self._operands, self._addresses, self._result = route, operands, addresses, result

    def __call__(self, careful: bool, round: int) -> ProbeTotals:
        operands = self._operands
        totals = self._route.probe(operands, self._addresses, self._result, careful, round)
        if not (careful and totals.dropped) or (operands.c is None and operands.bias is None):
            return totals
        # A probe sums along a row, so one infinity hides the whole row. A causal mask has one in nearly all.
        # The product alone is then measured: its error is at least that of the elements which stay finite.
        bare = self._bare_probe(careful, round)
        if bare.dropped >= totals.dropped:
            return totals
        size, rounding = self._finite_size, self._rounding if bare.term_squares else 0.0
        residuals = [residual + rounding * rounding for residual in bare.residuals]
        return bare._replace(residuals=residuals, result_squares=size * size)

    @functools.cached_property
    def _bare_probe(self) -> Callable[[bool, int], ProbeTotals]:
        given, addresses = self._operands, dict(self._addresses)
        operands = Operands(given.a, given.b, alpha=given.alpha, linear=given.linear)
        route = type(self._route)(self._route.call.without_addends, self._route.rows, self._route.decision, True)
        return functools.partial(route.probe, operands, addresses, route.execute(operands, addresses))

    @functools.cached_property
    def _finite_size(self) -> float:
        return finite_norm(self._route.library, self._result, self._route.problem.out_dtype)

    @property
    def _rounding(self) -> float:
        """The norm of what rounding to the result's type adds, if it is spread evenly up to half a step."""
        dtype, count = self._route.problem.out_dtype, math.prod(self._result.shape)
        of_subnormals = float(ml_dtypes.finfo(dtype).smallest_subnormal) / 2 * math.sqrt(count)
        return math.hypot(unit_roundoff(dtype) * self._finite_size, of_subnormals) / math.sqrt(3)
