"""The order in which a precision is decided: call, requirement, context, environment, shape, calibration, class."""

import functools
from dataclasses import replace

from ..algorithms.f16_sums.method import ShortF16Sums
from ..algorithms.method import Method
from ..algorithms.problem import Fp16Sums
from ..algorithms.registry import algorithm_for
from ..dtypes import F16
from ..precisions import BY_ACCURACY, FUSED_TENSOR_CAPABILITY, LINE_SCALES_CAPABILITY, TRAITS, Guard, Precision
from .accurate import AccurateRule, why_accurate
from .automatic import WORTHWHILE_GAIN, ShapeRule, SumsRule, by_card, class_default
from .decisions import Choice, Decision, Source
from .estimates import Estimates
from .named import by_call, by_preparation
from .overrides import CLASS
from .request import Baseline, Request
from .requirements import Floor, operand_floor, strongest
from .tolerances import ToleranceRule


class Chooser:
    """Decides a request. Deciding it again for another M takes only a few multiplications."""

    def __init__(self, request: Request) -> None:
        if request.gpu is None:  # the host has no fused kernels
            request = replace(request, problem=request.problem._replace(along_blocks=False))
        elif request.gpu.compute_capability < FUSED_TENSOR_CAPABILITY:
            request = replace(request, problem=request.problem._replace(fuses_on_tensor_cores=False))
        elif all(x.compute_capability == LINE_SCALES_CAPABILITY for x in (request.gpu, request.real_gpu) if x):
            request = replace(request, problem=request.problem._replace(cublas_scales_lines=True))
        request = replace(request, problem=request.problem._replace(fp16_sums=request.fp16_sums))
        if request.prepared and request.fp16_sums is Fp16Sums.LONG and isinstance(request.method, ShortF16Sums):
            request = replace(request, method=None)
        if request.rule and request.rule.value == CLASS:
            request = replace(request, any_shape=True)
        # A prepared weight cannot be left to the library.
        if request.method and request.method.waits and request.is_preparing:
            request = replace(request, precision=None, method=None, accurate=True)
        self.request, self.estimates = request, Estimates(request)
        value = request.rule.value if request.rule and not request.fastest else None
        why = why_accurate(request)
        self._accurate = why and AccurateRule(request, self.estimates, *why)
        self._is_named = isinstance(value, Precision) and not why
        self._is_asked_to_be_accurate = why is not None and why[0] != "class"
        has_fp64_error = isinstance(value, Precision) and algorithm_for(value).has_fp64_error
        own = None if request.fastest or has_fp64_error or why else operand_floor(request.problem)
        self._floor = strongest(request.require, request.imposed, own, request.unforced_built_in)
        is_automatic = not (why or self._is_named or request.precision or request.prepared or request.tolerance)
        may_narrow = is_automatic and self._floor is None and SumsRule.applies(request)
        self._sums_rule = SumsRule(request, self.estimates) if may_narrow else None
        self._shape_rules: dict[Precision, ShapeRule] = {}
        self._decisions: dict[Choice, Decision] = {}

    def decide(self, rows: int | None = None) -> tuple[Decision, str | None]:
        """The decision, and a warning if a card lacks what was asked of it.

        `rows` replaces the problem's M. If the two differ, both must be too large for a fused kernel.
        """
        choice, warning = self.choose(rows)
        if choice not in self._decisions:
            self._decisions[choice] = self._first_decision(choice)
        return self._decisions[choice], warning

    def choose(self, rows: int | None = None) -> tuple[Choice, str | None]:
        """As `decide`, before the choice is put into a sentence."""
        request, warning = self.request, None
        rows = request.problem.m if rows is None else rows
        choice = self.fixed
        if choice and request.imposed and not request.imposed.admits(choice.precision):
            warning = f"{request.imposed.origin}, but a weight that was prepared for {choice.precision} stays in it"
        elif choice is None:
            warning = self._overruled
            if self._accurate:
                choice = self._accurate.choose(rows)
            else:
                choice = self._substitute(self._preferred.precision, rows) or self._preferred
                choice = self._sums_rule.measured(choice, rows) if self._sums_rule else choice
            if self._by_class and self._costs_more_than(other := self._by_class.choose(rows)[0], choice, rows):
                choice = other._replace(source="shape", because=f"{choice.precision} would gain no time at this shape")
            if self._floor and not self._floor.admits(choice.precision):
                choice = self._lift(self._floor, rows)
            if missing := request.lack(choice.precision):
                choice = self._nearest_on_offer(choice, missing)
                warning = None if request.fastest else f"{missing}; using {choice.precision} instead"
            if request.tolerance is not None:
                choice = self._by_tolerance(choice, rows)
        return choice, warning

    def admits(self, precision: Precision) -> bool:
        return self._floor is None or self._floor.admits(precision)

    @property
    def is_accurate(self) -> bool:
        return self._accurate is not None

    @functools.cached_property
    def insists(self) -> bool:
        """Whether the precision was asked for: by a rule, a tolerance or a floor above FP32 accumulation."""
        above_16_bits = self._floor is not None and self._floor.needs_fp32_inputs
        is_named = self._is_named or self._is_asked_to_be_accurate
        return is_named or self.request.tolerance is not None or above_16_bits

    def insists_on(self, decision: Decision) -> bool:
        """As `insists`, but not where a rule for FP8 has given way."""
        if self._by_class and not TRAITS[decision.precision].is_coarse:
            return self._by_class.insists
        return self.insists

    def after_miss(self, missed: Method, error: float, rows: int) -> Decision | None:
        """A more accurate decision than one whose result was measured at this error, if there is one."""
        method = self._tolerance_rule.after(missed, error, rows)
        because = f"{missed.precision} was measured at {error:.2g}, over tolerance={self.request.tolerance:g}"
        return self._decision(method, "requirement", because) if method else None

    def after_earlier_miss(self, first: Decision, least: Method, rows: int) -> Decision:
        """The first attempt at a site whose checks have shown before that it needs `least`."""
        if self.estimates.working_error(first._method) <= self.estimates.working_error(least):
            return first
        because = f"less missed tolerance={self.request.tolerance:g} here before"
        return self._decision(self._tolerance_rule.at_least(least, rows), "requirement", because)

    @functools.cached_property
    def _overruled(self) -> str | None:
        request = self.request
        if request.precision and request.imposed and not request.imposed.admits(request.precision):
            return f"{request.imposed.origin}, so a call's precision={request.precision} is lifted to meet it"
        return None

    @functools.cached_property
    def fixed(self) -> Choice | None:
        """The call's or the prepared weight's precision, which a miss cannot change."""
        request = self.request
        if request.prepared:
            return by_preparation(request, request.prepared, self.estimates)
        return (
            by_call(request, request.precision, self.estimates) if request.precision and not self._overruled else None
        )

    @functools.cached_property
    def _preferred(self) -> Choice:
        request, rule = self.request, self.request.rule
        if request.precision:
            return Choice(request.precision, "call", "the call names it")
        if rule and self._is_named:
            return Choice(Precision(str(rule.value)), rule.source, str(rule))
        if request.gpu is None:
            precision = request.problem.own_precision or Precision.F32_F32
            return Choice(precision, "class", "the host computes in the operands' own precision, FP32 at least")
        if request.baseline is Baseline.AUTOCAST and not (rule and rule.value == CLASS):
            precision = class_default(request.problem, request.gpu, f32_accumulate_penalty=False)
            is_f16 = precision is Precision.BF16_F32 and request.problem.out_dtype == F16
            return Choice(Precision.F16_F32 if is_f16 else precision, "class", "a block keeps autocast's FP32 sums")
        return by_card(request.problem, request.gpu, request.measured, request.baseline is Baseline.FAST)

    @functools.cached_property
    def _by_class(self) -> "Chooser | None":
        """What a rule for FP8 gives way to, where converting would cost more than it gains."""
        request, rule = self.request, self.request.rule
        if not (rule and rule.is_coarse and self._is_named and request.gpu) or rule.forced or request.precision:
            return None
        is_kept = request.baseline in (None, Baseline.FAST, Baseline.AUTOCAST)
        return Chooser(replace(request, rule=None, baseline=request.baseline if is_kept else Baseline.CLASS))

    def _costs_more_than(self, other: Choice, choice: Choice, rows: int) -> bool:
        methods = (x.method or self.estimates.usual(x.precision) for x in (choice, other))
        own_us, other_us = (self.estimates.time_us(method, rows) for method in methods)
        return WORTHWHILE_GAIN * own_us >= other_us

    def _substitute(self, default: Precision, rows: int) -> Choice | None:
        request = self.request
        if self._is_named or request.precision or request.gpu is None or request.any_shape:
            return None
        if default not in self._shape_rules:
            self._shape_rules[default] = ShapeRule(request.problem, default, request.gpu, self.estimates)
        return self._shape_rules[default].substitute(rows)

    def _lift(self, floor: Floor, rows: int) -> Choice:
        precision = class_default(self.request.problem, self.request.gpu, f32_accumulate_penalty=False)
        if not floor.admits(precision):
            precision = floor.least
        elif substitute := self._substitute(precision, rows):
            precision = substitute.precision
        return Choice(precision, "requirement", floor.origin)

    def _nearest_on_offer(self, choice: Choice, missing: str) -> Choice:
        wanted = TRAITS[choice.precision].accuracy
        nearest = next(p for p in BY_ACCURACY if TRAITS[p].accuracy >= wanted and not self.request.lack(p))
        return Choice(nearest, choice.source, f"{choice.because}, but {missing}")

    @functools.cached_property
    def _tolerance_rule(self) -> ToleranceRule:
        return ToleranceRule(self.request, self._floor, self.estimates, self.is_accurate)

    def _by_tolerance(self, current: Choice, rows: int) -> Choice:
        """The fastest precision within the tolerance. One that an override names stays if it is within."""
        request, rule = self.request, self.request.rule
        stays = (self._is_named or self.is_accurate or request.any_shape) and not request.fastest
        if stays and (current.method or self.estimates.within_tolerance(current.precision)):
            return current
        fastest = self._tolerance_rule.first(current.precision, rows)
        because = f"it is the fastest within tolerance={request.tolerance:g}"
        if rule and rule.value == request.tolerance:
            return Choice(fastest, rule.source, f"{because}, as {rule.label} asks")
        if fastest is current.precision and not request.fastest:
            return current
        return Choice(fastest, "requirement", because)

    def _first_decision(self, choice: Choice) -> Decision:
        request, method = self.request, choice.method or self.estimates.within_tolerance(choice.precision)
        assert method is not None
        keeps_own = (
            request.tolerance
            and request.problem.own_precision is choice.precision
            and not (request.fastest or self.fixed or self.is_accurate)
        )
        hint = '; precision="fastest" would let the tolerance go under the operands\' own' if keeps_own else ""
        return self._decision(method, choice.source, choice.because + hint, choice.measured_gain)

    def _decision(self, method: Method, source: Source, because: str, gain: float | None = None) -> Decision:
        request, problem = self.request, self.request.problem
        named = request.prepared, request.shown_as or request.precision, request.rule and request.rule.value
        precision = method.precision if method.precision in named else method.chosen_as or method.precision
        traits, remark = TRAITS[method.chosen_as or precision], method.remark(problem)
        return Decision(
            precision=precision,
            out_dtype=problem.out_dtype,
            gpu=self.request.gpu,
            expected_error=method.expected_error(problem),
            needs_guard=any(traits.guard_for(x.dtype) is not Guard.NONE for x in (problem.a, problem.b)),
            source=source,
            reason=f"{precision} because {because}{f'; {remark}' if remark else ''}.",
            _method=method,
            _measured_gain=gain,
        )
