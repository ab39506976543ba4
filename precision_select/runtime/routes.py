"""A route: all that is remembered of a call, so that repeating it takes only a look-up and its launches."""

import functools
from logging import DEBUG
from typing import Any

from ..algorithms.checks.verdicts import measured_error
from ..algorithms.registry import librarys_method
from ..device.plans import Plan
from ..device.views import Addresses
from ..policies.decisions import Decision
from ..policies.op_names import Op
from ..policies.order import Chooser
from ..precisions import TRAITS, Precision
from .executors import Execute, Executor
from .operands import Operands
from .probes import Probe
from .recording.observers import is_logged, observe, observers
from .recording.recorders import RecordedCall, is_measured, recorders, start, stop
from .settings.sites import calling_site

PAUSED_CALLS = 64  # failures then cost under 2% in all
NO_MEMORY = "there was no memory for its conversions"


class BackOff:
    """After ours has failed, the next calls go straight to the library.

    A failure can be costly: a library empties its pool and collects garbage before it admits a lack of memory.
    """

    def __init__(self, cause: str) -> None:
        self.cause, self._calls = cause, PAUSED_CALLS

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
            is_lower = theirs.accuracy < TRAITS[self.decision.precision].accuracy
            return (chooser.is_accurate and is_own) or not (self.insists and is_lower)
        if not is_last_resort:
            # Ours would need no check either. The library's FP16 sums have no guard, though.
            if precision is self.decision.precision and not (self.is_unproved or theirs.has_narrow_sums):
                return True
            if theirs.tensor_cores or not is_own:
                return False
        return librarys_method(precision).expected_error(self.problem) <= tolerance


class Route(Decided):
    """A call that is validated and decided. It is planned when it first runs, which a caught call may never do."""

    back_off: BackOff | None = None  # once it has lacked memory beneath autograd
    _recorded: RecordedCall | None = None
    _has_run = False

    def __init__(self, executor: Executor, rows: int, decision: Decision, ignores_out: bool = False) -> None:
        super().__init__(executor.chooser, rows, decision)
        self.executor, self._ignores_out, self.prints = executor, ignores_out, executor.options.prints

    @functools.cached_property
    def execute(self) -> Execute:
        """Runs the product, and tells nobody."""
        return self.executor.bind(self.decision._method, self.rows, self._ignores_out)

    @functools.cached_property
    def plan(self) -> Plan | None:
        return self.executor.plan(self.decision._method, self.rows, self._ignores_out)

    def run(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        if recorders:
            return self._run_recorded(operands, addresses, op)
        if self.prints or observers or is_logged(DEBUG):
            observe(op, self.decision, self, self.prints)
        return self.execute(operands, addresses)

    def recorded_call(self, operands: Operands | None = None) -> RecordedCall:
        """What a recording says of it. Without `operands`, the shapes and types are left to the caller."""
        if operands and self._recorded:
            return self._recorded
        executor, problem = self.executor, self.problem
        dtypes = [problem.a.type.name, problem.b.type.name]
        call = RecordedCall(
            shapes=[tuple(operands.a.shape), tuple(operands.b.shape)] if operands else None,
            dtypes=dtypes[::-1] if executor.validated.swapped else dtypes,
            device=executor.device,
            decision=self.decision,
            problem=problem._replace(m=self.rows),
            options=executor.options,
            is_fixed=executor.chooser.fixed is not None or executor.options.accurate,
        )
        self._recorded = call if operands else self._recorded
        return call

    def _attempt(self, operands: Operands, addresses: Addresses, op: Op) -> tuple[Any, "Route"]:
        """The result, and the route that gave it. After a failed check that is another one."""
        observe(op, self.decision, self, self.prints)
        return self.execute(operands, addresses), self

    def _run_recorded(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        executor = self.executor
        if is_measured() and not executor.is_capturing():
            return self._run_measured(operands, addresses, op)
        name, started = op or calling_site(3), start(executor.library, executor.device)
        result, route = self._attempt(operands, addresses, op)
        stop(started, name, route.recorded_call(operands))
        return result

    @functools.cached_property
    def _without_out(self) -> "Route":
        return type(self)(self.executor, self.rows, self.decision, ignores_out=True)

    def _run_measured(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        # `out` is written last, as it may be an input that the probes must read.
        executor, problem, out, operands = self.executor, self.problem, operands.out, operands.without_out()
        first = self if out is None else self._without_out
        if not first._has_run:  # loading its kernels must not count, so that even a single call gets its true time
            first._has_run = first._attempt(operands, addresses, op) is not None
        name, started = op or calling_site(), start(executor.library, executor.device)
        result, route = first._attempt(operands, addresses, op)
        tallies = stop(started, name, route.recorded_call(operands))
        if not problem.is_empty:
            probe = Probe(executor, self.rows, route.decision._method, operands, addresses, result)
            narrows_range = route.decision._method.narrows_range(problem)
            error = measured_error(probe, executor.has_quick_check, narrows_range)
            for tally in tallies:
                tally.error = max(tally.error or 0.0, error)
        if out is None:
            return result
        executor.store(self.rows, result, out)
        return out
