"""A call's first time: validate it, decide, plan and bind."""

import functools
from collections.abc import Callable

from ..backends.choice import Backend, first_accepted, product_program
from ..backends.resources import resources_of
from ..cuda.views import Slot
from ..dtypes import is_complex
from ..errors import BadTypeError
from ..hardware.devices import require_gpu
from ..planning.plan import Plan, Refusal
from ..planning.product import Product
from ..planning.symbolic import ForAnySize
from ..policies.problem import Decision
from ..precisions import Method
from ..specs import Shape
from ..weights.weight import values_signature
from .options import Options
from .product_views import Circumstances, product_of
from .requests import chooser_for, decide
from .routes import DeviceRoute, ExpandingRoute, HandOver, HostRoute, Route, Runner
from .row_counts import NOMINAL_ROWS, varying_rows, with_rows
from .validation import Arguments, Validated, encoding_of, validate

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
            return family.route(rows)
    return _single_route(arguments, _validate(arguments, circumstances, options), circumstances, options)


def _validate(arguments: Arguments, circumstances: Circumstances, options: Options) -> Validated:
    validated = validate(arguments, options.out_dtype)
    if circumstances.has_complex_factor and not is_complex(validated.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    return validated


def _single_route(arguments: Arguments, validated: Validated, circumstances: Circumstances, options: Options) -> Runner:
    if any(signature.detail is True for signature in arguments.named.values()):
        return HandOver(FRONT_ENDS[validated.library.name](), arguments.linear)
    if validated.device is not None:
        require_gpu("a product of GPU arrays")
    decision = decide(chooser_for(validated.problem, validated.device, options, validated.encoding))
    if validated.device is None:
        return HostRoute(decision, validated, arguments.linear, options.prints)
    return _device_route(decision, arguments, validated, circumstances, options)


def _device_route(
    decision: Decision, arguments: Arguments, validated: Validated, circumstances: Circumstances, options: Options
) -> Route:
    assert validated.device is not None
    if (slot := _weight_to_expand(arguments, validated)) is not None:
        name = slot.name.lower()
        values = values_signature(getattr(arguments, name), validated.library)
        arguments = arguments._replace(a=values) if slot is Slot.A else arguments._replace(b=values)
        inner = _device_route(decision, arguments, validate(arguments, decision.out_dtype), circumstances, options)
        return ExpandingRoute(inner, slot, validated.library, options.prints)
    product = product_of(arguments, validated, circumstances)
    program = product_program(product, decision._method, options.backend, resources_of(validated.device))
    return DeviceRoute(decision, program, validated, validated.geometry.result, options.prints)


def _weight_to_expand(arguments: Arguments, validated: Validated) -> Slot | None:
    """The left of two weights, or a prepared one whose scales would run along K."""
    left = encoding_of(arguments.a)
    if left and not validated.swapped and (left.prepared or left.is_quantized):
        return Slot.A
    if validated.encoding and validated.encoding.prepared and not validated.problem.along_blocks:
        return Slot.A if validated.swapped else Slot.B
    return None


class _Family:
    """Calls that differ only in M. They share their validation, and all but the arithmetic of deciding and planning."""

    def __init__(self, arguments: Arguments, circumstances: Circumstances, options: Options) -> None:
        self._arguments, self._circumstances, self._options = arguments, circumstances, options
        self._validated = validated = _validate(arguments, circumstances, options)
        assert validated.device is not None
        require_gpu("a product of GPU arrays")
        self._device = resources_of(validated.device)
        self._chooser = chooser_for(validated.problem, validated.device, options, validated.encoding)
        self._plans: dict[tuple[Backend, Method], ForAnySize[Plan | Refusal]] = {}

    def route(self, rows: int) -> Route:
        decision, options = decide(self._chooser, rows), self._options
        method = decision._method
        program = first_accepted(
            lambda backend: self._plan(backend, method)(rows), method, options.backend, self._device
        )
        return DeviceRoute(decision, program, self._validated, self._result(rows), options.prints)

    def _plan(self, backend: Backend, method: Method) -> ForAnySize[Plan | Refusal]:
        if (plans := self._plans.get((backend, method))) is None:
            plans = ForAnySize(lambda rows: backend.plan(self._product(rows), method, self._device.capability))
            self._plans[backend, method] = plans
        return plans

    def _product(self, rows: int) -> Product:
        geometry = self._validated.geometry._replace(m=rows, result=self._result(rows))
        arguments = with_rows(self._arguments, rows)
        return product_of(arguments, self._validated._replace(geometry=geometry), self._circumstances)

    def _result(self, rows: int) -> Shape:
        *batch, _, n = self._validated.geometry.result
        return (*batch, rows, n)


family_of = functools.lru_cache(maxsize=CACHED_FAMILIES)(_Family)
