"""The error and cost models, applied to one request and remembered."""

import dataclasses
import functools
from collections.abc import Iterable

from ..algorithms.method import Curve, Method
from ..algorithms.registry import algorithm_for
from ..hardware.catalogue import typical_rates
from ..hardware.rates import Rates
from ..precisions import Precision
from .request import Request, Situation

# The rows and columns assumed where the choice must not depend on them.
NOMINAL_SIZE = 8192
# Room above the typical error, for its spread and the margin of the check.
_HEADROOM = 1.3


def rates_in(situation: Situation) -> Rates:
    """The card's calibrated rates, or else the catalogue's."""
    assert situation.gpu is not None
    measured, typical = situation.measured, typical_rates(situation.gpu)
    if not measured:
        return typical
    # An earlier release did not measure these.
    missing = (name for name in ("int8", "f8_f32") if not getattr(measured, name))
    ratio = measured.f16_f32 / typical.f16_f32
    return dataclasses.replace(measured, **{name: getattr(typical, name) * ratio for name in missing})


class Estimates:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._curves: dict[Method, Curve] = {}

    @functools.cached_property
    def rates(self) -> Rates:
        return rates_in(self._request)

    def usual(self, precision: Precision) -> Method:
        return self.for_card(algorithm_for(precision).usual(self._request.problem, precision))

    def for_card(self, method: Method) -> Method:
        return method.for_card(self.rates) if self._request.gpu else method

    def forms_of(self, method: Method) -> list[Method]:
        """By the card's own rates, and then by the catalogue's if that gives another."""
        by_catalogue = self._by_catalogue if self._request.measured else self
        return list(dict.fromkeys([self.for_card(method), by_catalogue.for_card(method)]))

    def working_error(self, method: Method) -> float:
        return method.working_error(self._request.problem)

    def time_us(self, method: Method, rows: int) -> float:
        curve, request = self._curves.get(method), self._request
        if curve is None:
            problem = request.problem
            if request.any_shape:
                a, b = problem.a._replace(matrices=1), problem.b._replace(matrices=1)
                problem = problem._replace(a=a, b=b, batch=1, m=NOMINAL_SIZE, n=NOMINAL_SIZE)
            curve = self._curves[method] = method.cost_curve(problem, self.rates)
        return curve(NOMINAL_SIZE if request.any_shape else rows)

    def range_us(self, method: Method, rows: int) -> tuple[float, float]:
        """By the card's own rates, and by the catalogue's. Either may be wrong, so a proposal takes the kinder."""
        own = self.time_us(method, rows)
        return own, self._by_catalogue.time_us(method, rows) if self._request.measured else own

    @functools.cached_property
    def _by_catalogue(self) -> "Estimates":
        return Estimates(dataclasses.replace(self._request, measured=None))

    def within_tolerance(self, precision: Precision) -> Method | None:
        """The fastest way to run this precision that is within the tolerance, if there is one."""
        if self._request.tolerance is None:
            return self._given(precision) or self.usual(precision)
        return next(filter(self.meets_tolerance, self.candidates(precision)), None)

    def meets_tolerance(self, method: Method) -> bool:
        return self._request.tolerance is None or self._error(method) <= self._request.tolerance

    def least_error(self, precision: Precision) -> float:
        return min(map(self._error, self.candidates(precision)))

    def candidates(self, precision: Precision) -> Iterable[Method]:
        """The ways to run it, fastest first."""
        problem, floor = self._request.problem, self._request.stated_floor
        needs_fp32_inputs = bool(floor and floor.needs_fp32_inputs)
        given = self._given(precision)
        methods = algorithm_for(precision).candidates(problem, precision, given, needs_fp32_inputs)
        return methods if given else map(self.for_card, methods)

    def _given(self, precision: Precision) -> Method | None:
        method = self._request.method
        return method if method and method.precision is precision else None

    def _error(self, method: Method) -> float:
        request = self._request
        upper = method.expected_error(request.problem)
        if request.fastest and request.check:
            return min(upper, _HEADROOM * method.typical_error(request.problem))
        return upper
