"""A call's way to its route. A repeated call costs two look-ups here: one for its options, and one for the route."""

from collections.abc import Callable, Sequence
from numbers import Complex, Real
from typing import Any

from ..arrays import is_deterministic, require_library
from ..arrays.base import Described, Library, SignatureKey, parse_signature
from ..arrays.folded import Folded
from ..caches import KIB, cached
from ..device.views import Addresses
from ..errors import BadTypeError, must_be
from ..hardware.devices import current_device
from ..policies.decisions import Decision
from ..policies.timings import Timings
from ..specs import Shape, Spec
from ..weights.weight import Weight
from .operands import NO_FLAGS, NO_OVERLAPS, Flags, Operands, find_overlaps, flags_of
from .recording.observers import observe
from .requests import NO_DEVICE, chooser_for, decide
from .route_building import route_for
from .routes import Decided, Route
from .settings.options import Keywords, Options, checked_options, reject_unhashable, resolve, with_site
from .settings.snapshots import Snapshot, snapshot
from .validation import Signatures, validate

_describers: dict[type, Callable[[Any], Described]] = {Weight: Weight._describe, Folded: Folded.describe}


def look_up(
    operands: Operands, keywords: Keywords, settings: Snapshot, are_apart: bool = False
) -> tuple[Route, Addresses, Keywords]:
    """The route, the arrays' addresses, and the keywords with the call's site as the op where a pattern may name it.

    `are_apart` says that `out` has no element of `a` or `b`, though their memory may be interleaved.
    """
    a, b, out, linear = operands.a, operands.b, operands.out, operands.linear
    try:
        of_a, a_at = _describers[type(a)](a)
        of_b, b_at = _describers[type(b)](b)
    except KeyError:
        of_a, a_at = _describe(a, "x" if linear else "a")
        of_b, b_at = _describe(b, "w" if linear else "b")
    addresses, overlaps = {"a": a_at, "b": b_at}, NO_OVERLAPS
    of_c = of_bias = of_out = None
    if operands.c is not None:
        of_c, addresses["c"] = _describe(operands.c, "c")
    if operands.bias is not None:
        of_bias, addresses["bias"] = _describe(operands.bias, "bias")
    if out is not None:
        of_out, addresses["out"] = _describe(out, "out")
        inputs = {"c": of_c, "bias": of_bias} if are_apart else {"a": of_a, "b": of_b, "c": of_c, "bias": of_bias}
        overlaps = find_overlaps(inputs, of_out, addresses)
    is_usual = operands.alpha == 1.0 == operands.beta and overlaps is NO_OVERLAPS and (a_at != b_at or not a_at)
    is_usual = is_usual and not is_deterministic()
    flags = None if is_usual else flags_of(operands.alpha, operands.beta, overlaps, a_at == b_at != 0)
    try:
        options = resolve(settings, keywords)
    except TypeError:
        reject_unhashable(keywords)
        raise
    if options.needs_site:
        keywords = with_site(keywords)
        options = resolve(settings, keywords)
    return route_for(options, linear, flags, of_a, of_b, of_c, of_bias, of_out), addresses, keywords


def multiply_quietly(operands: Operands, keywords: Keywords, settings: Snapshot, are_apart: bool = False) -> Any:
    """A product that is part of other work. No recording or log sees it, and it has no check and no gradient."""
    route, addresses, _ = look_up(operands, keywords, settings, are_apart)
    return route.execute(operands, addresses)


def route_by_outline(operands: Operands, keywords: Keywords, settings: Snapshot) -> Route:
    """A route with the decision that `look_up` would find, also for tensors without values. It is not to be run."""
    alpha, beta, linear = operands.alpha, operands.beta, operands.linear
    named = zip((*operands.inputs, operands.out), (*("xw" if linear else "ab"), "c", "bias", "out"), strict=True)
    outlines = [None if x is None else outline(x, name) for x, name in named]
    return route_for(checked_options(settings, keywords), linear, _unless_usual(flags_of(alpha, beta)), *outlines)


def route_by_shapes(library: Library, like: Sequence[Any], shapes: Sequence[Shape], options: Options) -> Route:
    """The same for two operands that are yet to be made, each with the type and device of an array in `like`."""
    return route_for(
        options, False, _unless_usual(flags_of(1, 1)), *map(library.outline_like, like, shapes), None, None, None
    )


def _unless_usual(flags: Flags) -> Flags | None:
    return None if flags == NO_FLAGS else flags


def select(a: Any, b: Any, keywords: Keywords) -> Decision:
    of_a, of_b = outline(a, "a"), outline(b, "b")
    options = checked_options(snapshot(), keywords)
    device = _device_of_specs(options) if isinstance(a, Spec) and isinstance(b, Spec) else None
    decision = _selection(of_a, of_b, device, options, (Timings.count, is_deterministic()))
    observe(keywords.op, decision, None, options.prints)
    return decision


def decided(a: Spec, b: Spec, keywords: Keywords) -> Decided:
    """As `select`, with all that the decision rests on. Nobody is told of it."""
    options = checked_options(snapshot(), keywords)
    problem = validate(Signatures(a, b), options.out_dtype).problem
    chooser = chooser_for(problem, _device_of_specs(options), options)
    return Decided(chooser, problem.m, decide(chooser))


def _device_of_specs(options: Options) -> int | None:
    """They live nowhere, so the current GPU is meant."""
    return NO_DEVICE if options.code_gpu or options.env_gpu else current_device()


def parse_factor(value: Any, argument: str) -> complex:
    """A Python float, or a complex if it has an imaginary part."""
    if type(value) is float:
        return value
    if getattr(value, "shape", None) == () and type(value).__module__ in ("numpy", "ml_dtypes"):
        value = value.item()
    if not isinstance(value, Complex):
        raise BadTypeError(must_be(argument, "a number on the host", value))
    return float(value.real) if isinstance(value, Real) or value.imag == 0 else complex(value)


def outline(operand: Any, argument: str) -> Any:
    """Enough of a signature to validate and decide by, also for a tensor that has no values."""
    if isinstance(operand, Spec | Weight):
        return operand if isinstance(operand, Spec) else operand._signature
    return require_library(operand, argument, ", or a Weight or a Spec").outline(operand)


def _describe(array: Any, argument: str) -> Described:
    if (describe := _describers.get(type(array))) is None:
        weights = "" if argument in ("c", "bias", "out") else ", or a Weight"
        describe = _describers[type(array)] = require_library(array, argument, weights).describer_for(array)
    return describe(array)


@cached(2 * KIB)
def _selection(
    of_a: Spec | SignatureKey, of_b: Spec | SignatureKey, device_of_specs: int | None, options: Options, moment: object
) -> Decision:
    """`moment` changes when an earlier answer may no longer hold."""
    a, b = (x if isinstance(x, Spec) else parse_signature(x) for x in (of_a, of_b))
    validated = validate(Signatures(a, b), options.out_dtype)
    device = validated.device if device_of_specs is None else device_of_specs
    return decide(chooser_for(validated.problem, device, options, validated.encoding))
