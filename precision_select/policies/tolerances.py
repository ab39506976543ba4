"""The choice under a tolerance: the first attempt, and the next after a measured miss."""

import functools
import itertools
from collections.abc import Iterable

from ..algorithms.method import Method
from ..errors import OutOfReachError
from ..precisions import BY_ACCURACY, TRAITS, Precision
from .estimates import Estimates
from .request import Request
from .requirements import Floor

# After a miss, the next attempt's estimated error is lower by a factor between these two. There is an upper limit since
# a miss for lack of range says nothing of the bits needed, and FP64 can be forty times slower than the step before it.
_LEAST_GAIN, _MOST_GAIN = 3, 16


class ToleranceRule:
    def __init__(self, request: Request, floor: Floor | None, estimates: Estimates, stays_accurate: bool) -> None:
        self._request, self._estimates = request, estimates
        self._allowed = [
            precision
            for precision in BY_ACCURACY
            if not request.lack(precision)
            and not (request.skips_coarse and TRAITS[precision].is_coarse)
            and (floor is None or floor.admits(precision))
            and (request.gpu is not None or not TRAITS[precision].tensor_cores)
            and (
                TRAITS[precision].bounds_elements
                if stays_accurate
                else estimates.usual(precision).is_offered(request.problem, request.fastest)
            )
        ]

    def first(self, current: Precision, rows: int) -> Precision:
        return self._fastest(self._within_tolerance, rows, current).precision

    def after(self, missed: Method, error: float, rows: int) -> Method | None:
        """What to try when `missed` was measured at this error. None if nothing is more accurate."""
        assert self._request.tolerance is not None
        wanted = min(max(2 * error / self._request.tolerance, _LEAST_GAIN), _MOST_GAIN)
        for gain in (wanted, _LEAST_GAIN):
            if methods := self._methods(missed, gain):
                return self._fastest(methods, rows, None)
        return None

    def at_least(self, least: Method, rows: int) -> Method:
        """The fastest that is estimated to be as accurate as `least`."""
        return self._fastest(self._methods(least, 1) or [least], rows, None)

    def _methods(self, other: Method, gain: float) -> list[Method]:
        """For each allowed precision, its fastest method that is `gain` times as accurate as the other."""
        estimates = self._estimates
        error, found = estimates.working_error(other), list[Method]()
        for precision in self._allowed:
            methods = estimates.candidates(precision)
            found += itertools.islice((one for one in methods if estimates.working_error(one) * gain <= error), 1)
        return found

    @functools.cached_property
    def _within_tolerance(self) -> list[Method]:
        request, estimates = self._request, self._estimates
        within = [method for method in map(estimates.within_tolerance, self._allowed) if method]
        if not within:
            best = min(self._allowed, key=estimates.least_error)
            raise OutOfReachError(
                f"tolerance must be at least {estimates.least_error(best) * 1.005:.3g}, which {best} reaches "
                f"with a {request.problem.out_dtype.name} result; got {request.tolerance:g}"
                + (f" from {request.rule.label}" if request.rule and request.rule.value == request.tolerance else "")
            )
        return within

    def _fastest(self, by_accuracy: Iterable[Method], rows: int, current: Precision | None) -> Method:
        """Among equals the current choice stays, and otherwise the most accurate wins."""
        if self._request.gpu is None:
            return next(iter(by_accuracy))
        time_us = self._estimates.time_us
        return min(
            (time_us(method, rows), method.precision is not current, -place, method)
            for place, method in enumerate(by_accuracy)
        )[-1]
