"""A product with a tolerance: run, measure, and redo more accurately until it passes."""

import math
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from ..algorithms.checks.verdicts import MOST_ROUNDS, missed_by
from ..algorithms.method import Method
from ..caches import KIB, Cache
from ..device.views import Addresses
from ..errors import BadValueError
from ..policies.decisions import Decision
from ..policies.op_names import Op
from ..policies.order import Chooser
from ..precisions import SKETCHED_ROUNDS
from .operands import Operands
from .recording.observers import observe
from .requests import decide
from .routes import Probe, Route
from .settings.sites import calling_site

# The method that each op or site needed after its last miss, by the types, N and K of its product.
needed_methods: ContextVar[dict[Hashable, Any]] = ContextVar("precision_select_needed", default=Cache(KIB))  # noqa: B039


def with_check(route: Route) -> Route:
    """The route, which gets a check if its tolerance needs one. Its decision is then only the first attempt."""
    if _needs_check(route):
        route.check, route.is_unproved = ToleranceCheck(route), not _is_proved(route)
    return route


def _needs_check(route: Route) -> bool:
    request = route.chooser.request
    if request.tolerance is None or not request.check or route.problem.is_empty:
        return False
    return route.decision._method.may_underflow(route.problem) or not _is_proved(route)


def _is_proved(route: Route) -> bool:
    assert route.chooser.request.tolerance is not None
    return route.decision._method.proved_error(route.problem) <= route.chooser.request.tolerance


class _Attempt(NamedTuple):
    route: Route  # it has no check of its own
    needs_check: bool
    is_proved: bool

    @classmethod
    def of(cls, route: Route) -> "_Attempt":
        return cls(route, _needs_check(route), _is_proved(route))


class ToleranceCheck:
    def __init__(self, route: Route) -> None:
        self.chooser, problem = route.chooser, route.problem
        self._first_attempts: dict[tuple[bool, Method | None], _Attempt] = {}
        self._key = route.options, problem.a.type, problem.b.type, problem.n, problem.k

    def attempt(self, route: Route, operands: Operands, addresses: Addresses, op: Op) -> tuple[Any, Route]:
        needed, is_capturing = needed_methods.get(), route.is_capturing()
        least = needed[op or calling_site(), self._key] if needed else None
        first = self._first_attempts.get((is_capturing, least)) or self._first_attempt(route, is_capturing, least)
        current, route = first, first.route
        if is_capturing:
            return route.attempt(operands, addresses, op)
        # `out` is written last: it may be an input that the check must read, and an error must leave it as it was.
        operands, out = operands if operands.out is None else operands.without_out(), operands.out
        result = route.execute(operands, addresses)
        while (error := self._error(current, operands, addresses, result)) is not None:
            del result  # the next attempt can have its memory
            better = None if self.chooser.fixed else self.chooser.after_miss(route.decision._method, error, route.rows)
            if better is None:
                raise BadValueError(self._complaint(route.decision, error))
            current = _Attempt.of(route := route.deciding(better))
            result = route.execute(operands, addresses)
        if current is not first:
            needed[op or calling_site(), self._key] = route.decision._method
        observe(op, route.decision, route, route.prints)
        if out is None:
            return result, route
        route.store(result, out)
        return out, route

    def _first_attempt(self, route: Route, is_capturing: bool, least: Method | None) -> _Attempt:
        """For a site that has needed `least` before. A graph cannot be checked, so it goes by the upper estimate."""
        chooser, decision = self.chooser, route.decision
        if is_capturing:
            decision = decide(Chooser(replace(chooser.request, check=False, library=None)), route.rows)
        if least and not chooser.fixed:
            decision = chooser.after_earlier_miss(decision, least, route.rows)
        first = self._first_attempts[is_capturing, least] = _Attempt.of(route.deciding(decision, not is_capturing))
        if not is_capturing:
            first.route.compile_with_check()
        return first

    def _error(self, attempt: _Attempt, operands: Operands, addresses: Addresses, result: Any) -> float | None:
        """None if the result is within the tolerance."""
        route, tolerance = attempt.route, self.chooser.request.tolerance
        if not attempt.needs_check or tolerance is None:
            return None
        method, validated, probe = (
            route.decision._method,
            route.call.validated,
            Probe(route, operands, addresses, result),
        )
        if attempt.is_proved:
            # The proof holds unless the result is tiny. A statistical test could refuse what it allows.
            totals = probe(not route.has_quick_check, 0)
            least = method.least_proved_size(route.problem, route.rows, abs(validated.whole_alpha(operands)))
            if max(totals.result_squares, totals.term_squares) > least * least:
                return None
        return missed_by(
            probe,
            tolerance,
            rounds=SKETCHED_ROUNDS if validated.is_sketched else MOST_ROUNDS,
            has_quick=route.has_quick_check,
            narrows_range=method.narrows_range(route.problem)
            or (method.can_prove_any_range and not self.chooser.fixed),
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
