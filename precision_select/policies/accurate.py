"""`accurate`: the accuracy of the operands' own type in each element, by the fastest means on the card."""

import math

from ..algorithms.method import Method
from ..algorithms.registry import ALGORITHMS, librarys_method
from ..dtypes import is_double
from ..precisions import TRAITS, Precision
from .decisions import Choice, Source
from .estimates import Estimates
from .overrides import ACCURATE, AUTO
from .request import Baseline, Request

# Another means than the library's must be estimated this much faster, as the cost model can be off.
_CLEAR_GAIN = 1.2
# The certificate waits for the GPU, which only a product that takes the library this long can afford.
_LEAST_US_TO_WAIT = 1000
_LEAST_LAUNCHES = 5  # a shorter product is bound by the host


def why_accurate(request: Request) -> tuple[Source, str] | None:
    """Who asks for it, if anyone does."""
    rule, baseline = request.rule, request.baseline
    if request.precision or request.prepared:
        return None
    if request.accurate:
        return "call", "the call asks for accurate"
    if request.fastest:
        return None
    value = rule.value if rule else AUTO
    if rule and value == ACCURATE:
        return rule.source, str(rule)
    if baseline is Baseline.FP32 and (value == AUTO or isinstance(value, float)):
        return "requirement", "the program asks for FP32"
    if baseline and request.problem.own_precision:
        # No override lowers these, but one that names an arithmetic as exact as theirs is obeyed.
        is_obeyed = isinstance(value, Precision) and "f32" in TRAITS[value].provides
        return None if is_obeyed else ("class", "a block keeps float64 and complex products accurate")
    return ("class", "a block keeps products accurate") if baseline is Baseline.ACCURATE and value == AUTO else None


class AccurateRule:
    def __init__(self, request: Request, estimates: Estimates, source: Source, because: str) -> None:
        self._estimates, native = estimates, request.problem.native_precision
        native = Precision.F32_F32 if request.lack(native) else native
        self._native = librarys_method(native)
        self._by_library = Choice(native, source, f"{because}, and no other means is clearly faster")
        self._others = {
            method: Choice(method.precision, source, f"{because}, and this is the fastest means", method)
            for method in _other_means(request, estimates, native)
            if not request.lack(method.precision) and estimates.meets_tolerance(method)
        }

    def choose(self, rows: int) -> Choice:
        if not self._others:
            return self._by_library
        native_us = self._estimates.time_us(self._native, rows)
        if native_us < _LEAST_LAUNCHES * self._estimates.rates.launch_us:
            return self._by_library
        choice, to_beat = self._by_library, native_us / _CLEAR_GAIN
        for method, other in self._others.items():
            time_us = self._estimates.time_us(method, rows)
            if method.certified:  # it must clearly beat a means that never waits, too
                time_us = math.inf if native_us < _LEAST_US_TO_WAIT else time_us * (_CLEAR_GAIN if choice.method else 1)
            if time_us < to_beat:
                choice, to_beat = other, time_us
        return choice


def _other_means(request: Request, estimates: Estimates, native: Precision) -> list[Method]:
    problem, floor = request.problem, request.stated_floor
    wants_ieee = floor is not None and floor.needs_fp32_inputs
    if request.gpu is None or wants_ieee or problem.is_quantized or problem.is_empty or TRAITS[native].tensor_cores:
        return []
    if all(dtype.itemsize == 2 for dtype in problem.dtypes):  # they are promised exact inputs
        return []
    if is_double(native.input_dtype) and not estimates.rates.has_slow_fp64:
        return []
    means = [method for algorithm in ALGORITHMS for method in algorithm.accurate_candidates(problem)]
    # A prepared weight has no room for a certificate.
    return [method for method in means if not (method.certified and request.is_preparing)]
