"""A call's first time: validate it and decide."""

from typing import Any

from ..arrays.base import SignatureKey, parse_signature
from ..caches import KIB, cached
from ..dtypes import is_complex
from ..errors import BadTypeError
from .checked_routes import CheckedRoute, needs_check
from .device_executor import DeviceExecutor
from .executors import Executor
from .host_executor import HostExecutor
from .operands import NO_FLAGS, Flags
from .requests import decide
from .routes import Route
from .row_counts import nominal_rows, varying_rows, with_rows
from .settings.options import Options
from .validation import Signatures, Validated, validate


@cached(8 * KIB)
def route_for(options: Options, linear: bool, flags: Flags | None, *keys: SignatureKey | None) -> Route:
    """The keys are those of a, b, c, the bias and `out`. `flags` is None for the usual ones, which hashes faster."""
    parsed: Any = [None if key is None else parse_signature(key) for key in keys]
    signatures = Signatures(*parsed, linear=linear)  # type: ignore[misc]
    executor, rows = _executor_for(signatures, flags or NO_FLAGS, options)
    decision = decide(executor.chooser, rows)
    return (CheckedRoute if needs_check(executor.chooser, decision) else Route)(executor, rows, decision)


def _executor_for(signatures: Signatures, flags: Flags, options: Options) -> tuple[Executor, int]:
    """Also the call's M."""
    if not flags.share_start and (rows := varying_rows(signatures)):
        try:
            return executor_for_any_rows(with_rows(signatures, nominal_rows(signatures)), flags, options), rows
        except (TypeError, ValueError):
            pass  # it is raised again below, with the caller's own shapes in the message
    validated = _validate(signatures, flags, options)
    if validated.device is None:
        return HostExecutor(signatures, validated, options), validated.problem.m
    return DeviceExecutor(signatures, validated, flags, options, any_rows=False), validated.problem.m


@cached(8 * KIB)
def executor_for_any_rows(signatures: Signatures, flags: Flags, options: Options) -> DeviceExecutor:
    return DeviceExecutor(signatures, _validate(signatures, flags, options), flags, options, any_rows=True)


def _validate(signatures: Signatures, flags: Flags, options: Options) -> Validated:
    validated = validate(signatures, options.out_dtype)
    if flags.has_complex_factor and not is_complex(validated.problem.out_dtype):
        raise BadTypeError("alpha and beta must be real, as the result is; got a complex number")
    if flags.share_start and signatures.a == signatures.b and not signatures.linear:
        return validated._replace(problem=validated.problem._replace(is_squaring=True))
    return validated
