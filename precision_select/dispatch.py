"""A call's way to its route. A repeated call costs one look-up here, and then its launches."""

import functools
from collections.abc import Callable
from numbers import Complex, Real
from typing import Any

from .checking import Call, Checked, check_call, encoding_of
from .deciding import Keywords, decide_call
from .dtypes import find_dtype, is_complex
from .errors import BadTypeError, must_be
from .execution.views import Slot
from .hardware.devices import require_gpu
from .libraries import NUMPY, Described, Signature, require_library
from .policies.problem import Decision
from .routes import Circumstances, Route, device_route, host_route
from .settings import Settings, Snapshot, parse_settings, snapshot
from .specs import Spec
from .weights.weight import Weight

CACHED_ROUTES = 4096

_ORDINARY = Circumstances()
_describers: dict[type, Callable[[Any], Described]] = {Weight: Weight._describe}


def multiply(
    a: Any, b: Any, c: Any, bias: Any, out: Any, alpha: complex, beta: complex, linear: bool, keywords: Any
) -> Any:
    """alpha * a @ b + beta * c + bias, with b transposed if `linear`. `keywords` holds a Keywords' fields."""
    try:
        of_a, a_at = _describers[type(a)](a)
        of_b, b_at = _describers[type(b)](b)
    except KeyError:
        (of_a, a_at), (of_b, b_at) = (
            _describe(a, "x" if linear else "a"),
            _describe(b, "w" if linear else "b"),
        )
    slots = [a_at, b_at, 0, 0, 0, 0, 0]
    of_c = of_bias = of_out = None
    circumstances = _ORDINARY
    if c is not None:
        of_c, slots[Slot.C] = _describe(c, "c")
    if bias is not None:
        of_bias, slots[Slot.BIAS] = _describe(bias, "bias")
    if out is not None:
        of_out, slots[Slot.OUT] = _describe(out, "out")
        circumstances = _overlaps((of_a, of_b, of_out, of_c, of_bias), slots)
    if alpha != 1 or type(beta) is complex:
        has_complex_factor = complex in (type(alpha), type(beta))
        circumstances = Circumstances(alpha != 1, alpha == 0, has_complex_factor, *circumstances[3:])
    try:
        route = _route(of_a, of_b, of_c, of_bias, of_out, linear, beta == 0, circumstances, keywords, snapshot())
    except TypeError:
        _reject_unhashable(keywords)
        raise
    return route((a, b, c if beta else None, bias, out), slots, alpha, beta)


def select(a: Any, b: Any, keywords: Keywords) -> Decision:
    of_a, of_b = (x if isinstance(x, Spec) else _describe(x, name, " or a Spec")[0] for name, x in (("a", a), ("b", b)))
    _reject_unhashable(keywords)
    return _selection(of_a, of_b, keywords, snapshot())


def forget_decisions() -> None:
    """For when something that they rest on has changed: a new calibration."""
    _route.cache_clear()
    _selection.cache_clear()


def parse_factor(value: Any, argument: str) -> complex:
    """A Python float, or a complex if it has an imaginary part."""
    if type(value) is float:
        return value
    if getattr(value, "shape", None) == () and type(value).__module__ in ("numpy", "ml_dtypes"):
        value = value.item()
    if not isinstance(value, Complex):
        raise BadTypeError(must_be(argument, "a number on the host", value))
    return float(value.real) if isinstance(value, Real) or value.imag == 0 else complex(value)


def _describe(array: Any, argument: str, also: str = "") -> Described:
    if type(array) not in _describers:
        weights = "" if argument in ("c", "bias", "out") else ", or a Weight"
        _describers[type(array)] = require_library(array, argument, weights + also).describe
    return _describers[type(array)](array)


def _reject_unhashable(keywords: Any) -> None:
    for name, value in zip(Keywords._fields, keywords, strict=True):
        try:
            hash(value)
        except TypeError:
            raise BadTypeError(must_be(name, "a single value", value)) from None


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _span(fields: tuple[Any, ...]) -> tuple[int, int]:
    """The bytes that a device array reaches, from its address. Empty for anything else."""
    signature = Signature(*fields)
    dtype = find_dtype(signature.dtype)
    if signature.device is None or encoding_of(signature) or dtype is None or 0 in signature.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(signature.shape, signature.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + dtype.itemsize


def _overlaps(signatures: tuple[Any, ...], slots: list[int]) -> Circumstances:
    """`signatures` is in the order of the slots."""
    of_out, out_at = signatures[Slot.OUT], slots[Slot.OUT]
    of_c = signatures[Slot.C]
    c_is_out = of_c is not None and slots[Slot.C] == out_at != 0 and of_c[:-1] == of_out[:-1]
    out_start, out_end = _span(of_out)
    overlapped = []
    for slot in (Slot.A, Slot.B, Slot.BIAS) if c_is_out else (Slot.A, Slot.B, Slot.BIAS, Slot.C):
        if signatures[slot] is not None:
            start, end = _span(signatures[slot])
            if max(slots[slot] + start, out_at + out_start) < min(slots[slot] + end, out_at + out_end):
                overlapped.append(slot)
    return Circumstances(overlapped=frozenset(overlapped), c_is_out=c_is_out) if overlapped or c_is_out else _ORDINARY


def _decide(checked: Checked, keywords: Keywords, settings: Settings) -> Decision:
    prepared, piece = (checked.encoding.prepared, checked.encoding.piece) if checked.encoding else (None, None)
    return decide_call(checked.problem, checked.device, keywords, settings, prepared, piece)


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _selection(of_a: Any, of_b: Any, keywords: Keywords, saved: Snapshot) -> Decision:
    a, b = (x if isinstance(x, Spec) else Signature(*x) for x in (of_a, of_b))
    return _decide(check_call(Call(a, b), keywords), keywords, parse_settings(saved))


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _route(
    of_a: Any,
    of_b: Any,
    of_c: Any,
    of_bias: Any,
    of_out: Any,
    linear: bool,
    ignores_c: bool,
    circumstances: Circumstances,
    given: Any,
    saved: Snapshot,
) -> Route:
    keywords, settings = Keywords(*given), parse_settings(saved)
    c, bias, out = (x and Signature(*x) for x in (of_c, of_bias, of_out))
    call = Call(Signature(*of_a), Signature(*of_b), c, bias, out, linear)
    checked = check_call(call, keywords)
    if circumstances.has_complex_factor and not is_complex(checked.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    library = checked.library or (call.a.library if isinstance(call.a, Signature) else NUMPY)
    if any(signature.detail is True for signature in call.named.values()):
        return lambda operands, _, alpha, beta: library.step_in(operands, alpha, beta, linear, keywords)
    if checked.device is not None:
        require_gpu("a product of GPU arrays")
    decision = _decide(checked, keywords, settings)
    if ignores_c:  # as in BLAS: with beta = 0, c may hold anything
        call = Call(call.a, call.b, None, bias, out, linear)
        circumstances = circumstances._replace(c_is_out=False)
    if checked.device is None:
        return host_route(call, checked, decision, library)
    unusable = _weight_to_dequantize(call, checked)
    if unusable is None:
        return device_route(call, checked, decision, circumstances, library, settings.backend)
    decided = Keywords(precision=decision, out_dtype=decision.out_dtype)

    def through_values(operands: tuple[Any, ...], _: list[int], alpha: complex, beta: complex) -> Any:
        a, b, *others = (x._values(library) if i == unusable else x for i, x in enumerate(operands))
        return multiply(a, b, *others, alpha, beta, linear, decided)  # type: ignore[call-arg]

    return through_values


def _weight_to_dequantize(call: Call, checked: Checked) -> int | None:
    """The left of two weights, or a prepared one whose scales would run along K."""
    left = encoding_of(call.a)
    if left and not checked.swapped and (left.prepared or left.is_quantized):
        return 0
    if checked.encoding and checked.encoding.prepared and not checked.problem.along_blocks:
        return 0 if checked.swapped else 1
    return None
