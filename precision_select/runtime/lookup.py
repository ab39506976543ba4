"""A call's way to its route. A repeated call costs two look-ups here, and then its launches."""

import functools
from collections.abc import Callable
from numbers import Complex, Real
from typing import Any

from ..arrays import require_library
from ..arrays.base import Described, parse_signature
from ..arrays.folded import Folded
from ..cuda.views import Slot
from ..errors import BadTypeError, must_be
from ..hardware.devices import current_device
from ..policies.problem import Decision
from ..specs import Spec
from ..weights.weight import Weight
from .checked_routes import needed
from .observers import observe
from .options import Keywords, Options, checked_options, reject_unhashable, resolve, sited_options, with_site
from .overlaps import NO_OVERLAPS, find_overlaps
from .product_views import Circumstances
from .requests import NO_DEVICE, chooser_for, decide
from .route_building import Prospect, build_prospect, family_of
from .settings import Snapshot, snapshot
from .validation import Arguments, validate

CACHED_ROUTES = 4096

# What `accelerate` has found for a call that it may see again.
verdicts: dict[Any, Any] = {}

_C, _BIAS, _OUT = int(Slot.C), int(Slot.BIAS), int(Slot.OUT)
_describers: dict[type, Callable[[Any], Described]] = {Weight: Weight._describe, Folded: Folded.describe}


def look_up(
    operands: tuple[Any, ...], linear: bool, keywords: tuple[Any, ...], settings: Snapshot
) -> tuple[Prospect, list[int], tuple[Any, ...]]:
    """For an Operands' and a Keywords' fields. It also gives their addresses, and the keywords with their site."""
    a, b, c, bias, out, alpha, beta = operands
    try:
        of_a, a_at = _describers[type(a)](a)
        of_b, b_at = _describers[type(b)](b)
    except KeyError:
        of_a, a_at = _describe(a, "x" if linear else "a")
        of_b, b_at = _describe(b, "w" if linear else "b")
    slots = [a_at, b_at, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    of_c = of_bias = of_out = circumstances = None
    overlaps = NO_OVERLAPS
    if c is not None:
        of_c, slots[_C] = _describe(c, "c")
    if bias is not None:
        of_bias, slots[_BIAS] = _describe(bias, "bias")
    if out is not None:
        of_out, slots[_OUT] = _describe(out, "out")
        overlaps = find_overlaps((of_a, of_b, of_out, of_c, of_bias), slots)
    if alpha != 1 or beta != 1 or overlaps is not NO_OVERLAPS:
        circumstances = (alpha != 1, alpha == 0, beta == 0, complex in (type(alpha), type(beta)), overlaps)
    try:
        options = resolve(settings, keywords)
    except TypeError:
        reject_unhashable(keywords)
        raise
    if options.needs_site:
        keywords = with_site(keywords)
        options = resolve(settings, keywords)
    return prospect_for(of_a, of_b, of_c, of_bias, of_out, linear, circumstances, options), slots, keywords


def foresee(
    operands: tuple[Any, ...], linear: bool, keywords: tuple[Any, ...], settings: Snapshot
) -> tuple[Prospect, tuple[Any, ...]]:
    """As `look_up`, for tensors that may have no values. The prospect is one to read, not to run."""
    a, b, c, bias, out, alpha, beta = operands
    names = ("x", "w") if linear else ("a", "b")
    named = zip((a, b, c, bias, out), (*names, "c", "bias", "out"), strict=True)
    outlines = [None if x is None else outline(x, name) for x, name in named]
    options, keywords = sited_options(settings, keywords)
    circumstances = Circumstances(has_complex_factor=complex in (type(alpha), type(beta)))
    return prospect_for(*outlines, linear, circumstances, options), keywords


def select(a: Any, b: Any, keywords: Keywords) -> Decision:
    of_a, of_b = outline(a, "a"), outline(b, "b")
    options, device = checked_options(snapshot(), keywords), None
    if isinstance(a, Spec) and isinstance(b, Spec):  # they live nowhere, so the current GPU is meant
        device = NO_DEVICE if options.code_gpu or options.env_gpu else current_device()
    decision = _selection(of_a, of_b, device, options)
    observe(keywords.op, decision, None, options.prints)
    return decision


def forget_decisions() -> None:
    """For when something that they rest on has changed: a new calibration."""
    for cached in (prospect_for, _selection, family_of):
        cached.cache_clear()
    needed.clear()
    verdicts.clear()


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
        return operand if isinstance(operand, Spec) else operand._describe()[0]
    return require_library(operand, argument, ", or a Weight or a Spec").outline(operand)


def _describe(array: Any, argument: str) -> Described:
    if type(array) not in _describers:
        weights = "" if argument in ("c", "bias", "out") else ", or a Weight"
        _describers[type(array)] = require_library(array, argument, weights).describer_for(array)
    return _describers[type(array)](array)


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _selection(of_a: Any, of_b: Any, device_of_specs: int | None, options: Options) -> Decision:
    a, b = (x if isinstance(x, Spec) else parse_signature(x) for x in (of_a, of_b))
    validated = validate(Arguments(a, b), options.out_dtype)
    device = validated.device if device_of_specs is None else device_of_specs
    return decide(chooser_for(validated.problem, device, options, validated.encoding))


@functools.lru_cache(maxsize=CACHED_ROUTES)
def prospect_for(
    of_a: Any, of_b: Any, of_c: Any, of_bias: Any, of_out: Any, linear: bool, circumstances: Any, options: Options
) -> Prospect:
    arguments = Arguments(
        a=parse_signature(of_a),
        b=parse_signature(of_b),
        c=of_c and parse_signature(of_c),
        bias=of_bias and parse_signature(of_bias),
        out=of_out and parse_signature(of_out),
        linear=linear,
    )
    return build_prospect(arguments, Circumstances(*circumstances or ()), options)
