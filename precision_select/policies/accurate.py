"""`accurate`: the accuracy of the operands' own type in each element, by the fastest means on the card."""

from ..algorithms.method import Method
from ..algorithms.registry import ALGORITHMS, librarys_method
from ..dtypes import is_double
from ..precisions import TRAITS, Precision
from .choosing import ESTIMATED_GAIN, fastest
from .contests import LEAST_LAUNCHES, LEAST_US_TO_WAIT, Contest
from .decisions import Choice, Source
from .estimates import Estimates
from .overrides import ACCURATE, AUTO
from .request import Baseline, Request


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
        self._request, self._estimates, self._source, self._because = request, estimates, source, because
        self._doubts_contests: dict[Method, Contest] = {}
        native = request.problem.native_precision
        self._native = librarys_method(Precision.F32_F32 if request.lack(native) else native)
        means = _other_means(request, self._native.precision)
        means = [x for x in means if not request.lack(x.precision)]
        forms = [[form for form in estimates.forms_of(x) if estimates.meets_tolerance(form)] for x in means]
        others = [form for of_one in forms for form in of_one]
        self._contest = Contest(request, estimates, [self._native, *others]) if others and request.timings else None
        # Where FP64 is fast, only a measurement is trusted to say that something else is faster.
        is_fast_fp64 = others and is_double(native.input_dtype) and not estimates.rates.has_slow_fp64
        self._others = [] if is_fast_fp64 else [of_one[0] for of_one in forms if of_one]

    def choose(self, rows: int) -> Choice:
        if self._contest and (outcome := self._contest.outcome(rows)):
            method, timing = outcome
            because, gain = str(timing), timing.gain
        else:
            method, gain = self._by_estimates(rows), None
            is_native = method is self._native
            because = (
                "no other means is estimated to be clearly faster"
                if is_native
                else "this means is estimated to be the fastest"
            )
        named = None if method is self._native else self._for_doubts(method, rows)
        return Choice(method.precision, self._source, f"{self._because}, and {because}", named, gain)

    def _for_doubts(self, method: Method, rows: int) -> Method:
        """The way for doubted data has to beat the library too, and is timed as a kind of its own."""
        request, estimates = self._request, self._estimates
        if (doubted := method.on_doubted_data()) is None:
            return method
        if doubted not in self._doubts_contests:
            self._doubts_contests[doubted] = Contest(request, estimates, [self._native, doubted])
        outcome = self._doubts_contests[doubted].outcome(rows)
        may_wait = not request.is_preparing and estimates.time_us(self._native, rows) >= LEAST_US_TO_WAIT
        return method.for_doubts(outcome[0] is not self._native if outcome else None, may_wait)

    def _by_estimates(self, rows: int) -> Method:
        estimates, winner = self._estimates, self._native
        if (
            not self._others
            or (native_us := estimates.time_us(winner, rows)) < LEAST_LAUNCHES * estimates.rates.launch_us
        ):
            return winner
        # A means that waits for its certificate must also clearly beat the best of those that never wait.
        for waits in (False, True) if native_us >= LEAST_US_TO_WAIT else (False,):
            methods = winner, *(method for method in self._others if method.waits == waits)
            winner = fastest({method: estimates.time_us(method, rows) for method in methods}, ESTIMATED_GAIN)
        return winner


def _other_means(request: Request, native: Precision) -> list[Method]:
    problem, floor = request.problem, request.stated_floor
    wants_ieee = floor is not None and floor.needs_fp32_inputs
    if request.gpu is None or wants_ieee or problem.is_quantized or problem.is_empty or TRAITS[native].tensor_cores:
        return []
    if all(dtype.itemsize == 2 for dtype in problem.dtypes):  # they are promised exact inputs
        return []
    means = [method for algorithm in ALGORITHMS for method in algorithm.accurate_candidates(problem)]
    # A prepared weight cannot be left to the library.
    return [method for method in means if not (method.waits and request.is_preparing)]
