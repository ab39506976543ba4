"""Who decides: call, requirement, context, environment, shape, calibration, class."""

import functools

from ..errors import BadValueError
from ..precisions import BY_ACCURACY, TRAITS, Guard, Method, Precision
from .accuracy import expected_error
from .automatic import ShapeRule, by_card
from .defaults import class_default
from .estimates import Estimates
from .named import by_call, by_preparation
from .overrides import CLASS
from .problem import Choice, Decision
from .request import Request
from .requirements import Floor, operand_floor, strongest


class Chooser:
    """Decides a request, and then the same with another M at the cost of a few multiplications."""

    def __init__(self, request: Request) -> None:
        if request.gpu is None:  # the host has no fused kernels
            request = request._replace(problem=request.problem._replace(along_blocks=False))
        if request.rule and request.rule.value == CLASS:
            request = request._replace(any_shape=True, measured=None)
        self._request, self._estimates = request, Estimates(request)
        self._is_named = request.rule is not None and isinstance(request.rule.value, Precision)
        self._floor = strongest(request.require, operand_floor(request.problem), request.unforced_built_in)
        self._shape_rules: dict[Precision, ShapeRule] = {}
        self._decisions: dict[Choice, Decision] = {}

    def decide(self, rows: int | None = None) -> tuple[Decision, str | None]:
        """The decision, and a warning if a card lacks what was asked of it.

        `rows` stands in for the problem's M. Both must then be more than FEW_ROWS.
        """
        request, warning = self._request, None
        rows = request.problem.m if rows is None else rows
        choice = self._fixed
        if choice is None:
            choice = self._substitute(self._preferred.precision, rows) or self._preferred
            if self._floor and not self._floor.admits(choice.precision):
                choice = self._lift(self._floor, rows)
            if missing := request.lack(choice.precision):
                choice = self._nearest_on_offer(choice, missing)
                warning = f"{missing}; using {choice.precision} instead"
            if request.tolerance is not None:
                choice = self._by_tolerance(choice, rows)
        if choice not in self._decisions:
            self._decisions[choice] = self._decision(choice)
        return self._decisions[choice], warning

    @functools.cached_property
    def _fixed(self) -> Choice | None:
        request = self._request
        if request.prepared:
            return by_preparation(request, request.prepared, self._estimates)
        return by_call(request, request.precision, self._estimates) if request.precision else None

    @functools.cached_property
    def _preferred(self) -> Choice:
        request, rule = self._request, self._request.rule
        if rule and self._is_named:
            return Choice(Precision(rule.value), rule.source, str(rule))
        if request.gpu is None:
            precision = request.problem.own_precision or Precision.F32_F32
            return Choice(precision, "class", "the host computes in the operands' own precision, FP32 at least")
        return by_card(request.problem, request.gpu, request.measured)

    def _substitute(self, default: Precision, rows: int) -> Choice | None:
        request = self._request
        if self._is_named or request.gpu is None or request.any_shape:
            return None
        if default not in self._shape_rules:
            self._shape_rules[default] = ShapeRule(request.problem, default, request.gpu, self._estimates)
        return self._shape_rules[default].substitute(rows)

    def _lift(self, floor: Floor, rows: int) -> Choice:
        precision = class_default(self._request.problem, self._request.gpu, f32_accumulate_penalty=False)
        if not floor.admits(precision):
            precision = floor.least
        elif substitute := self._substitute(precision, rows):
            precision = substitute.precision
        return Choice(precision, "requirement", floor.origin)

    def _nearest_on_offer(self, choice: Choice, missing: str) -> Choice:
        wanted = TRAITS[choice.precision].accuracy
        nearest = next(p for p in BY_ACCURACY if TRAITS[p].accuracy >= wanted and not self._request.lack(p))
        return Choice(nearest, choice.source, f"{choice.because}, but {missing}")

    @functools.cached_property
    def _within_tolerance(self) -> dict[Precision, Method]:
        """From the least accurate to the most."""
        request, estimates = self._request, self._estimates
        allowed = [
            precision
            for precision in BY_ACCURACY
            if not request.lack(precision)
            and (self._floor is None or self._floor.admits(precision))
            and (request.gpu is not None or not TRAITS[precision].tensor_cores)
        ]
        within = {method.precision: method for method in map(estimates.within_tolerance, allowed) if method}
        if not within:
            best = min(allowed, key=estimates.least_error)
            raise BadValueError(
                f"tolerance must be at least {estimates.least_error(best) * 1.005:.3g}, which {best} reaches "
                f"with a {request.problem.out_dtype.name} result; got {request.tolerance:g}"
            )
        return within

    def _by_tolerance(self, current: Choice, rows: int) -> Choice:
        """The fastest precision within the tolerance. One that an override names stays if it is within."""
        request, time_us = self._request, self._estimates.time_us
        if (self._is_named or request.any_shape) and self._estimates.within_tolerance(current.precision):
            return current
        if request.gpu is None:
            fastest = next(iter(self._within_tolerance))
        else:
            # Among equals the current choice stays, and otherwise the most accurate wins.
            *_, fastest = min(
                (time_us(precision, piece, rows), precision is not current.precision, -place, precision)
                for place, (precision, piece) in enumerate(self._within_tolerance.values())
            )
        if fastest is current.precision:
            return current
        return Choice(fastest, "requirement", f"it is the fastest within tolerance={request.tolerance:g}")

    def _decision(self, choice: Choice) -> Decision:
        problem, precision, traits = self._request.problem, choice.precision, TRAITS[choice.precision]
        method = self._estimates.within_tolerance(precision)
        assert method is not None
        reason = f"{precision} because {choice.because}"
        if problem.is_fused_in(precision) and method.piece is None:
            reason += "; a fused kernel reads the quantized blocks and accumulates in FP32"
        elif method.piece != traits.longest_piece:
            reason += f"; K is summed in pieces of {method.piece}"
        return Decision(
            precision=precision,
            out_dtype=problem.out_dtype,
            gpu=self._request.gpu,
            expected_error=expected_error(problem, *method),
            needs_guard=any(traits.guard_for(x.dtype) is not Guard.NONE for x in (problem.a, problem.b)),
            source=choice.source,
            reason=reason + ".",
            _piece=method.piece,
        )
