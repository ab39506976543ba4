"""A product with a tolerance: run, measure, and redo more accurately until it passes."""

import math
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ..algorithms.checks.verdicts import MOST_ROUNDS, missed_by
from ..algorithms.method import Method
from ..caches import KIB, Cache
from ..device.views import Addresses
from ..errors import BadValueError
from ..policies.decisions import Decision
from ..policies.op_names import Op
from ..policies.order import Chooser
from ..precisions import SKETCHED_ROUNDS
from .executors import Executor
from .operands import Operands
from .probes import Probe
from .recording.observers import observe
from .recording.recorders import recorders
from .requests import decide
from .routes import Route
from .settings.sites import calling_site

# The method that each op or site needed after its last miss, by the types, N and K of its product.
needed_methods: ContextVar[dict[Hashable, Any]] = ContextVar("precision_select_needed", default=Cache(KIB))  # noqa: B039


def needs_check(chooser: Chooser, decision: Decision) -> bool:
    request = chooser.request
    if request.tolerance is None or not request.check or request.problem.is_empty:
        return False
    return decision._method.may_underflow(request.problem) or not _is_proved(chooser, decision)


def _is_proved(chooser: Chooser, decision: Decision) -> bool:
    assert chooser.request.tolerance is not None
    return decision._method.proved_error(chooser.request.problem) <= chooser.request.tolerance


class CheckedRoute(Route):
    """Its decision is only the first attempt. Each attempt is a plain route."""

    def __init__(self, executor: Executor, rows: int, decision: Decision, ignores_out: bool = False) -> None:
        super().__init__(executor, rows, decision)
        self.is_unproved = not _is_proved(executor.chooser, decision)
        self._first_attempts: dict[tuple[bool, Method | None], Route] = {}
        problem = executor.problem
        self._key = executor.options, problem.a.type, problem.b.type, problem.n, problem.k

    def run(self, operands: Operands, addresses: Addresses, op: Op) -> Any:
        if recorders:
            return self._run_recorded(operands, addresses, op)
        return self._attempt(operands, addresses, op)[0]

    def _attempt(self, operands: Operands, addresses: Addresses, op: Op) -> tuple[Any, Route]:
        needed, is_capturing = needed_methods.get(), self.executor.is_capturing()
        least = needed[op or calling_site(), self._key] if needed else None
        route = self._first_attempts.get((is_capturing, least)) or self._first_attempt(is_capturing, least)
        if is_capturing:
            return route._attempt(operands, addresses, op)
        # `out` is written last: it may be an input that the check must read, and an error must leave it as it was.
        operands, out = operands if operands.out is None else operands.without_out(), operands.out
        result = route.execute(operands, addresses)
        if (error := self._error(route.decision, operands, addresses, result)) is not None:
            del result  # the next attempt can have its memory
            route, result = self._redo(route, error, operands, addresses)
            needed[op or calling_site(), self._key] = route.decision._method
        observe(op, route.decision, route, self.prints)
        if out is None:
            return result, route
        self.executor.store(self.rows, result, out)
        return out, route

    def _redo(self, route: Route, error: float | None, operands: Operands, addresses: Addresses) -> tuple[Route, Any]:
        """The route that passes after this one has missed, and its result."""
        chooser = self.chooser
        while error is not None:
            better = None if chooser.fixed else chooser.after_miss(route.decision._method, error, self.rows)
            if better is None:
                raise BadValueError(self._complaint(route.decision, error))
            route = Route(self.executor, self.rows, better, ignores_out=True)
            result = route.execute(operands, addresses)
            error = self._error(better, operands, addresses, result)
        return route, result

    def _first_attempt(self, is_capturing: bool, least: Method | None) -> Route:
        """For a site that has needed `least` before. A graph cannot be checked, so it goes by the upper estimate."""
        chooser, decision = self.chooser, self.decision
        if is_capturing:
            decision = decide(Chooser(replace(chooser.request, check=False)), self.rows)
        if least and not chooser.fixed:
            decision = chooser.after_earlier_miss(decision, least, self.rows)
        route = Route(self.executor, self.rows, decision, ignores_out=not is_capturing)
        if not is_capturing:
            with self.executor.compiling_check(self.rows):
                _ = route.execute  # this compiles the product's own kernels
        self._first_attempts[is_capturing, least] = route
        return route

    def _error(self, decision: Decision, operands: Operands, addresses: Addresses, result: Any) -> float | None:
        """None if the result is within the tolerance."""
        executor, chooser = self.executor, self.chooser
        if decision is not self.decision and not needs_check(chooser, decision):
            return None
        assert chooser.request.tolerance is not None
        method = decision._method
        probe = Probe(executor, self.rows, method, operands, addresses, result)
        is_unproved = self.is_unproved if decision is self.decision else not _is_proved(chooser, decision)
        if not is_unproved:
            # The proof holds unless the result is tiny. A statistical test could refuse what it allows.
            totals = probe(not executor.has_quick_check, 0)
            least = method.least_proved_size(self.problem, self.rows, abs(executor.validated.whole_alpha(operands)))
            if max(totals.result_squares, totals.term_squares) > least * least:
                return None
        return missed_by(
            probe,
            chooser.request.tolerance,
            rounds=SKETCHED_ROUNDS if executor.validated.is_sketched else MOST_ROUNDS,
            has_quick=executor.has_quick_check,
            narrows_range=method.narrows_range(self.problem) or (method.can_prove_any_range and not chooser.fixed),
        )

    def _complaint(self, decision: Decision, error: float) -> str:
        request = self.chooser.request
        assert request.tolerance is not None
        relation = "over" if error > request.tolerance else "too near to be sure of"
        found = (
            f"the error in {decision.precision} was measured at {error:.3g}, {relation} tolerance={request.tolerance:g}"
        )
        if math.isinf(error):
            found = f"the values are beyond the range in which {decision.precision} can be held to a tolerance"
        if request.prepared:
            return f"{found}; prepare the weight for a more accurate precision, or pass the array itself"
        if self.chooser.fixed:
            return f"{found}; name a more accurate precision, or none, so that the product can be redone"
        return f"{found}, and no precision is more accurate; a wider result than {decision.out_dtype.name} may reach it"
