"""A call's first time: validate it and decide."""

from typing import Any

from ..arrays.base import SignatureKey, parse_signature
from ..caches import KIB, cached
from ..dtypes import is_complex
from ..errors import BadTypeError
from .checking import with_check
from .device_routes import DeviceRoute
from .host_routes import HostRoute
from .operands import NO_FLAGS, Flags
from .requests import decide
from .routes import Route
from .settings.options import Options
from .valid_calls import ValidCall, nominal_rows, varying_rows, with_rows
from .validation import Signatures, Validated, validate


@cached(8 * KIB)
def route_for(options: Options, linear: bool, flags: Flags | None, *keys: SignatureKey | None) -> Route:
    """The keys are those of a, b, c, the bias and `out`. `flags` is None for the usual ones, which hashes faster."""
    parsed: Any = [None if key is None else parse_signature(key) for key in keys]
    signatures = Signatures(*parsed, linear=linear)  # type: ignore[misc]
    call, rows = _valid_call(signatures, flags or NO_FLAGS, options)
    kind = HostRoute if call.validated.device is None else DeviceRoute
    return with_check(kind(call, rows, decide(call.chooser, rows)))


def _valid_call(signatures: Signatures, flags: Flags, options: Options) -> tuple[ValidCall, int]:
    """Also the call's M."""
    if not flags.share_start and (rows := varying_rows(signatures)):
        try:
            return call_for_any_rows(with_rows(signatures, nominal_rows(signatures)), flags, options), rows
        except (TypeError, ValueError):
            pass  # it is raised again below, with the caller's own shapes in the message
    validated = _validate(signatures, flags, options)
    return ValidCall(signatures, validated, flags, options), validated.problem.m


@cached(8 * KIB)
def call_for_any_rows(signatures: Signatures, flags: Flags, options: Options) -> ValidCall:
    return ValidCall(signatures, _validate(signatures, flags, options), flags, options, any_rows=True)


def _validate(signatures: Signatures, flags: Flags, options: Options) -> Validated:
    validated = validate(signatures, options.out_dtype)
    if flags.has_complex_factor and not is_complex(validated.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    return validated
