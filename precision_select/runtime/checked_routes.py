"""A product with a tolerance: run, measure, and redo more accurately until it passes."""

import functools
import math
from contextvars import ContextVar
from typing import Any

from ..errors import BadValueError
from ..policies.accuracy import narrows_range, proved_error
from ..policies.measurement import MOST_ROUNDS, missed_by
from ..policies.op_names import Op
from ..policies.order import Chooser
from ..policies.problem import Decision
from ..precisions import SKETCHED_ROUNDS, TRAITS, Method
from .observers import observe
from .recorded_runs import Recordable
from .recorders import recorders
from .requests import decide
from .routable import Operands, Routable
from .routes import Route
from .sites import calling_site

_REMEMBERED_SITES = 2**16

# What each op or site last needed, for products of one kind.
needed: dict[tuple[Any, ...], Method] = {}
remembered = ContextVar("precision_select_needed", default=needed)


def needs_check(chooser: Chooser, decision: Decision) -> bool:
    request, problem = chooser.request, chooser.request.problem
    if request.tolerance is None or not request.checked or 0 in (problem.batch, problem.m, problem.n, problem.k):
        return False
    return proved_error(problem, *decision._method) > request.tolerance


class CheckedRoute(Recordable):
    def __init__(self, product: Routable, first: Decision, rows: int) -> None:
        super().__init__(product, rows, first)
        self._starts: dict[tuple[bool, Method | None], Route] = {}
        problem = product.chooser.request.problem
        self._family = product.options, problem.a.type, problem.b.type, problem.n, problem.k

    def run(self, operands: tuple[Any, ...], slots: list[int], keywords: tuple[Any, ...]) -> Any:
        if recorders:
            return self.run_recorded(operands, slots, keywords[0])
        return self.attempt(operands, slots, keywords[0])[0]

    @functools.cached_property
    def _without_out(self) -> Recordable:
        return self

    def attempt(self, operands: tuple[Any, ...], slots: list[int], op: Op) -> tuple[Any, Route]:
        product, given = self.product, Operands(*operands)
        needed = remembered.get()
        least = needed.get((op or calling_site(), self._family)) if needed else None
        is_capturing = product.is_capturing()
        route = self._starts.get((is_capturing, least)) or self._start(is_capturing, least)
        if is_capturing:
            return route.attempt(operands, slots, op)
        # `out` is written last: it may be an input that the check must read, and an error must leave it as it was.
        given, out = given if given.out is None else given._replace(out=None), given.out
        result = route.execute(given, slots)
        if (error := self._error(route.decision, given, slots, result)) is not None:
            del result  # the next attempt can have its memory
            route, result = self._redo(route, error, given, slots)
            if len(needed) >= _REMEMBERED_SITES:
                needed.clear()
            needed[op or calling_site(), self._family] = route.decision._method
        observe(op, route.decision, route, product.options.prints)
        if out is None:
            return result, route
        product.store(self.rows, result, out)
        return out, route

    def _redo(self, route: Route, error: float | None, given: Operands, slots: list[int]) -> tuple[Route, Any]:
        """The route that passes after this one has missed, and its result."""
        chooser = self.product.chooser
        while error is not None:
            better = None if chooser.fixed else chooser.after_miss(route.decision._method, error, self.rows)
            if better is None:
                raise BadValueError(self._complaint(route.decision, error))
            route = self.product.route(better, self.rows, ignores_out=True)
            result = route.execute(given, slots)
            error = self._error(better, given, slots, result)
        return route, result

    def _start(self, is_capturing: bool, least: Method | None) -> Route:
        """The first attempt at a site that has needed `least`. A graph is not checked, so it takes the estimate."""
        chooser, decision = self.product.chooser, self.decision
        if is_capturing:
            decision = decide(Chooser(chooser.request._replace(checked=False)), self.rows)
        if least and not chooser.fixed:
            decision = chooser.after_earlier_miss(decision, least, self.rows)
        route = self._starts[is_capturing, least] = self.product.route(decision, self.rows, not is_capturing)
        return route

    def _error(self, decision: Decision, given: Operands, slots: list[int], result: Any) -> float | None:
        product, request = self.product, self.product.chooser.request
        if decision is not self.decision and not needs_check(product.chooser, decision):
            return None
        assert request.tolerance is not None
        # Where the values are too large or small to measure, more moduli lead to a proved bound.
        has_few_moduli = TRAITS[decision.precision].is_modular and not product.chooser.fixed
        return missed_by(
            functools.partial(product.probe, self.rows, given, slots, result),
            request.tolerance,
            rounds=SKETCHED_ROUNDS if product.is_sketched else MOST_ROUNDS,
            has_quick=product.has_quick_check,
            narrows_range=narrows_range(request.problem, decision.precision) or has_few_moduli,
        )

    def _complaint(self, decision: Decision, error: float) -> str:
        request = self.product.chooser.request
        assert request.tolerance is not None
        relation = "over" if error > request.tolerance else "too near to be sure of"
        found = (
            f"the error in {decision.precision} was measured at {error:.3g}, {relation} tolerance={request.tolerance:g}"
        )
        if math.isinf(error):
            found = f"the values are beyond the range in which {decision.precision} can be held to a tolerance"
        if request.prepared:
            return f"{found}; prepare the weight for a more accurate precision, or pass the array itself"
        if self.product.chooser.fixed:
            return f"{found}; name a more accurate precision, or none, so that the product can be redone"
        return f"{found}, and no precision is more accurate; a wider result than {decision.out_dtype.name} may reach it"
