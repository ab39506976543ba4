"""The error and cost models, applied to one request and remembered."""

import functools

from ..hardware.catalogue import typical_rates
from ..hardware.rates import Rates
from ..precisions import Method, Precision
from .accuracy import expected_error, piece_lengths, typical_error
from .cost import Curve, cost_curve
from .request import Request

# The rows and columns assumed where the choice must not depend on them.
NOMINAL_SIZE = 8192
# Room above the typical error, for its spread and the margin of the check.
_HEADROOM = 1.3


class Estimates:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._curves: dict[tuple[Precision, int | None], Curve] = {}

    @functools.cached_property
    def rates(self) -> Rates:
        assert self._request.gpu is not None
        return self._request.measured or typical_rates(self._request.gpu)

    def time_us(self, precision: Precision, piece: int | None, rows: int) -> float:
        curve, request = self._curves.get((precision, piece)), self._request
        if curve is None:
            problem = request.problem
            if request.any_shape:
                a, b = problem.a._replace(matrices=1), problem.b._replace(matrices=1)
                problem = problem._replace(a=a, b=b, batch=1, m=NOMINAL_SIZE, n=NOMINAL_SIZE)
            curve = self._curves[precision, piece] = cost_curve(problem, precision, piece, self.rates)
        return curve(NOMINAL_SIZE if request.any_shape else rows)

    def within_tolerance(self, precision: Precision) -> Method | None:
        """The fastest way to run this precision that is within the tolerance, if there is one."""
        problem, tolerance = self._request.problem, self._request.tolerance
        for piece in piece_lengths(problem, precision, self._request.piece):
            if tolerance is None or self._error(precision, piece) <= tolerance:
                return Method(precision, piece)
        return None

    def least_error(self, precision: Precision) -> float:
        pieces = piece_lengths(self._request.problem, precision, self._request.piece)
        return min(self._error(precision, piece) for piece in pieces)

    def _error(self, precision: Precision, piece: int | None) -> float:
        request = self._request
        upper = expected_error(request.problem, precision, piece)
        if request.fastest and request.checked:
            return min(upper, _HEADROOM * typical_error(request.problem, precision, piece))
        return upper
