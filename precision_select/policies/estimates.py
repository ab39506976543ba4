"""The error and cost models, applied to one request and remembered."""

import dataclasses
import functools
from collections.abc import Iterable

from ..hardware.catalogue import typical_rates
from ..hardware.rates import Rates
from ..precisions import Method, Precision
from .families import model_of
from .families.base import Curve, PrecisionModel
from .request import Request
from .requirements import strongest

# The rows and columns assumed where the choice must not depend on them.
NOMINAL_SIZE = 8192
# Room above the typical error, for its spread and the margin of the check.
_HEADROOM = 1.3


class Estimates:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._curves: dict[Method, Curve] = {}

    @functools.cached_property
    def rates(self) -> Rates:
        assert self._request.gpu is not None
        measured, typical = self._request.measured, typical_rates(self._request.gpu)
        if not measured:
            return typical
        # An earlier release did not measure these.
        missing = (name for name in ("int8", "f8_f32") if not getattr(measured, name))
        ratio = measured.f16_f32 / typical.f16_f32
        return dataclasses.replace(measured, **{name: getattr(typical, name) * ratio for name in missing})

    def model(self, precision: Precision) -> PrecisionModel:
        return model_of(self._request.problem, precision)

    def working_error(self, method: Method) -> float:
        return self.model(method.precision).working_error(method.piece)

    def time_us(self, method: Method, rows: int) -> float:
        curve, request = self._curves.get(method), self._request
        if curve is None:
            problem = request.problem
            if request.any_shape:
                a, b = problem.a._replace(matrices=1), problem.b._replace(matrices=1)
                problem = problem._replace(a=a, b=b, batch=1, m=NOMINAL_SIZE, n=NOMINAL_SIZE)
            curve = self._curves[method] = model_of(problem, method.precision).cost_curve(method, self.rates)
        return curve(NOMINAL_SIZE if request.any_shape else rows)

    def within_tolerance(self, precision: Precision) -> Method | None:
        """The fastest way to run this precision that is within the tolerance, if there is one."""
        request, first = self._request, self._given_piece(precision)
        is_certified = request.certified and precision is request.precision
        pieces = [first or self.model(precision).default_piece] if request.tolerance is None else self.pieces(precision)
        return next(filter(self.meets_tolerance, (Method(precision, piece, is_certified) for piece in pieces)), None)

    def meets_tolerance(self, method: Method) -> bool:
        return self._request.tolerance is None or self._error(method.precision, method.piece) <= self._request.tolerance

    def by_shape(self, precision: Precision, rows: int) -> Method | None:
        """The fastest method, for a precision whose shortest piece may be that. None for the others."""
        if not self.model(precision).shape_picks_piece or self._request.gpu is None or self._given_piece(precision):
            return None
        within = filter(self.meets_tolerance, (Method(precision, piece) for piece in self.pieces(precision)))
        return min(within, key=lambda method: self.time_us(method, rows), default=None)

    def least_error(self, precision: Precision) -> float:
        return min(self._error(precision, piece) for piece in self.pieces(precision))

    def pieces(self, precision: Precision) -> Iterable[int | None]:
        """The ways to run it, fastest first."""
        request = self._request
        floor = strongest(request.require, request.imposed, request.unforced_built_in)
        return self.model(precision).pieces(self._given_piece(precision), bool(floor and floor.needs_fp32_inputs))

    def _given_piece(self, precision: Precision) -> int | None:
        request = self._request
        return request.piece if precision in (request.precision, request.prepared) else None

    def _error(self, precision: Precision, piece: int | None) -> float:
        request, model = self._request, self.model(precision)
        upper = model.expected_error(piece)
        if request.fastest and request.checked:
            return min(upper, _HEADROOM * model.typical_error(piece))
        return upper
