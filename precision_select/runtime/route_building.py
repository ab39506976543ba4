"""A call's first time: validate it and decide, then plan and bind."""

import functools

from ..dtypes import is_complex
from ..errors import BadTypeError
from ..planning.product import Keeping
from .checked_routes import CheckedRoute, needs_check
from .device_products import DeviceProduct
from .host_products import HostProduct
from .options import Options
from .product_views import Circumstances
from .requests import decide
from .routable import Routable
from .routes import DeviceRoute, Runner
from .row_counts import nominal_rows, varying_rows, with_rows
from .validation import Arguments, Validated, validate

CACHED_FAMILIES = 1024


class Prospect:
    """A call that is validated and decided. It is planned only once it runs, which a front end may not want."""

    def __init__(self, product: Routable, rows: int, is_tall: bool = False) -> None:
        """`is_tall`: it has `varying_rows`."""
        self.product, self.rows, request = product, rows, product.chooser.request
        self.decision = decide(product.chooser, rows)
        self.has_tolerance = request.tolerance is not None
        self.is_checked = needs_check(product.chooser, self.decision)
        self.notes: dict[object, bool] = {}  # what a front end has worked out about it
        # Of `a`, where a later product could reuse their conversion.
        self.converted_elements = 0
        if is_tall and not self.is_checked and self.decision.precision.input_dtype.itemsize == 2:
            self.converted_elements = request.problem.batch * rows * request.problem.k

    @functools.cached_property
    def route(self) -> Runner:
        if self.is_checked:
            return CheckedRoute(self.product, self.decision, self.rows)
        return self.product.route(self.decision, self.rows)

    @functools.cached_property
    def keeping_route(self) -> DeviceRoute:
        return self._route_that(Keeping.KEEPS)

    @functools.cached_property
    def reusing_route(self) -> DeviceRoute:
        return self._route_that(Keeping.REUSES)

    def _route_that(self, keeping: Keeping) -> DeviceRoute:
        assert isinstance(self.product, DeviceProduct)
        return self.product.route(self.decision, self.rows, keeping=keeping)


def build_prospect(arguments: Arguments, circumstances: Circumstances, options: Options) -> Prospect:
    if rows := varying_rows(arguments):
        try:
            family = family_of(with_rows(arguments, nominal_rows(arguments)), circumstances, options)
        except (TypeError, ValueError):
            pass  # raised again below, with the caller's own shapes in the message
        else:
            return Prospect(family, rows, is_tall=True)
    validated = _validate(arguments, circumstances, options)
    if validated.device is None:
        return Prospect(HostProduct(arguments, validated, options), validated.problem.m)
    product = DeviceProduct(arguments, validated, circumstances, options, any_rows=False)
    return Prospect(product, validated.problem.m)


@functools.lru_cache(maxsize=CACHED_FAMILIES)
def family_of(arguments: Arguments, circumstances: Circumstances, options: Options) -> DeviceProduct:
    return DeviceProduct(arguments, _validate(arguments, circumstances, options), circumstances, options, any_rows=True)


def _validate(arguments: Arguments, circumstances: Circumstances, options: Options) -> Validated:
    validated = validate(arguments, options.out_dtype)
    if circumstances.has_complex_factor and not is_complex(validated.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    return validated
