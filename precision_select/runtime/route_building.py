"""A call's first time: validate it, decide, plan and bind."""

import functools
from collections.abc import Callable

from ..dtypes import is_complex
from ..errors import BadTypeError
from .checked_routes import CheckedRoute, Routable, needs_check
from .device_products import DeviceProduct
from .host_products import HostProduct
from .options import Options
from .product_views import Circumstances
from .requests import decide
from .routes import HandOver, Runner
from .row_counts import NOMINAL_ROWS, varying_rows, with_rows
from .validation import Arguments, Validated, validate

CACHED_FAMILIES = 1024

# By a library's name, what loads its `step_in`. Front ends stand above this package, so they are told to it.
FRONT_ENDS: dict[str, Callable[[], Callable[..., object]]] = {}


def build_route(arguments: Arguments, circumstances: Circumstances, options: Options) -> Runner:
    if rows := varying_rows(arguments):
        try:
            family = family_of(with_rows(arguments, NOMINAL_ROWS), circumstances, options)
        except (TypeError, ValueError):
            pass  # raised again below, with the caller's own shapes in the message
        else:
            return _decided(family, rows)
    validated = _validate(arguments, circumstances, options)
    if any(signature.detail is True for signature in arguments.named.values()):
        return HandOver(FRONT_ENDS[validated.library.name](), arguments.linear)
    if validated.device is None:
        return _decided(HostProduct(arguments, validated, options), validated.problem.m)
    return _decided(DeviceProduct(arguments, validated, circumstances, options, any_rows=False), validated.problem.m)


@functools.lru_cache(maxsize=CACHED_FAMILIES)
def family_of(arguments: Arguments, circumstances: Circumstances, options: Options) -> DeviceProduct:
    return DeviceProduct(arguments, _validate(arguments, circumstances, options), circumstances, options, any_rows=True)


def _decided(product: Routable, rows: int) -> Runner:
    decision = decide(product.chooser, rows)
    if needs_check(product.chooser, decision):
        return CheckedRoute(product, decision, rows)
    return product.route(decision, rows)


def _validate(arguments: Arguments, circumstances: Circumstances, options: Options) -> Validated:
    validated = validate(arguments, options.out_dtype)
    if circumstances.has_complex_factor and not is_complex(validated.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    return validated
