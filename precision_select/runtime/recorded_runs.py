"""A product of ours while a recording is open: timed, and perhaps measured."""

import functools
from typing import Any

from ..policies.accuracy import narrows_range
from ..policies.measurement import measured_error
from ..policies.op_names import Op
from ..policies.problem import Decision
from .recorders import Basis, Kind, is_measured, start, stop
from .routable import Operands, Routable
from .sites import calling_site


def basis_of(product: Routable, rows: int) -> Basis:
    return Basis(product.chooser.request.problem, product.options, rows, is_fixed=product.chooser.fixed is not None)


def kind_of(product: Routable, rows: int, decision: Decision, operands: tuple[Any, ...]) -> Kind:
    problem = product.chooser.request.problem
    types = [operand.type.name for operand in (problem.a, problem.b)]
    shapes = [tuple(operand.shape) for operand in operands[:2]]
    return Kind(shapes, types[::-1] if product.is_swapped else types, product.device, decision, basis_of(product, rows))


class Recordable:
    """A route, plain or checked."""

    def __init__(self, product: Routable, rows: int, decision: Decision) -> None:
        self.product, self.rows, self.decision = product, rows, decision
        self._kind: Kind | None = None
        self._is_loaded = False

    def attempt(self, operands: tuple[Any, ...], slots: list[int], op: Op) -> tuple[Any, "Recordable"]:
        """The result, and the route that gave it."""
        raise NotImplementedError

    @functools.cached_property
    def _without_out(self) -> "Recordable":
        return self.product.route(self.decision, self.rows, ignores_out=True)

    def run_recorded(self, operands: tuple[Any, ...], slots: list[int], op: Op) -> Any:
        product = self.product
        if is_measured() and not product.is_capturing():
            return self._run_measured(Operands(*operands), slots, op)
        name, started = op or calling_site(3), start(product.library, product.device)
        result, route = self.attempt(operands, slots, op)
        stop(started, name, route._kind or route._new_kind(operands))
        return result

    def _new_kind(self, operands: tuple[Any, ...]) -> Kind:
        self._kind = kind_of(self.product, self.rows, self.decision, operands)
        return self._kind

    def _run_measured(self, given: Operands, slots: list[int], op: Op) -> Any:
        # `out` is written last, as it may be an input that the probes must read.
        product, out, given = self.product, given.out, given._replace(out=None)
        first = self if out is None else self._without_out
        if not first._is_loaded:  # so that even a single call gets its true time
            first._is_loaded = first.attempt(given, slots, op) is not None
        name, started = op or calling_site(), start(product.library, product.device)
        result, route = first.attempt(given, slots, op)
        tallies = stop(started, name, route._kind or route._new_kind(given))
        problem = product.chooser.request.problem
        if 0 not in (problem.batch, problem.m, problem.n, problem.k):
            probe = functools.partial(product.probe, self.rows, given, slots, result)
            error = measured_error(probe, product.has_quick_check, narrows_range(problem, route.decision.precision))
            for tally in tallies:
                tally.error = max(tally.error or 0.0, error)
        if out is None:
            return result
        product.store(self.rows, result, out)
        return out
