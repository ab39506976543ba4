"""The overrides in force: nested `override` blocks and the environment."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from ...caches import KIB, cached
from ...device.backends import BACKENDS
from ...errors import BadTypeError, BadValueError, must_be, one_of
from ...hardware.catalogue import parse_gpu
from ...hardware.gpu import Gpu
from ...policies.overrides import Override, parse_override, unquote
from ...policies.requirements import parse_requirement, parse_tolerance
from .policy_files import anchored, inlined
from .scopes import Entry, Scope, Stack, stack_variable

VARIABLES = ("PRECISION_SELECT", "PRECISION_SELECT_GPU", "PRECISION_SELECT_LOG", "PRECISION_SELECT_CACHE")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


class OverrideArguments(NamedTuple):
    """The arguments of one `override`."""

    rules: str
    gpu: Gpu | None
    backend: str | None


Environment: TypeAlias = tuple[Any, ...]  # the values of VARIABLES as text, bytes or None; empty if none is set
# The overrides and variables at one moment. It can key a cache, and be pickled for another process.
# Every call makes one, so it is a plain tuple, to save CPU time (`python -m bench.host_time`), and
# only this module reads.
Snapshot: TypeAlias = tuple[tuple[OverrideArguments, ...], Environment]

_overrides = stack_variable("precision_select_overrides")
# It replaces this process's variables while a snapshot is restored, as in a backward pass or on a worker.
_environment: ContextVar[Environment | None] = ContextVar("precision_select_environment", default=None)
# `os.environ.get` raises and catches for each unset name, which would slow a small product.
_RULES, _GPU, _LOG, _CACHE = map(getattr(os.environ, "encodekey", str), VARIABLES)
_last_rules: tuple[Any, Any] = None, None  # PRECISION_SELECT as it was last seen, and anchored


def snapshot() -> Snapshot:
    overrides, environment = _overrides.get().values, _environment.get()
    if environment is None:
        try:
            names = os.environ._data  # type: ignore[attr-defined]
        except AttributeError:  # someone has put a plain mapping in its place
            rules, *others = map(os.environ.get, VARIABLES)
            return overrides, (_anchored(rules), *others)
        if not (_RULES in names or _GPU in names or _LOG in names or _CACHE in names):
            return overrides, ()
        if (rules := names.get(_RULES)) is not None:
            rules = _anchored(rules)
        environment = rules, names.get(_GPU), names.get(_LOG), names.get(_CACHE)
    return overrides, environment


def _anchored(rules: Any) -> Any:
    """A file's path counts from the folder in which the value was first seen. Setting it anew makes another object."""
    global _last_rules
    if (last := _last_rules)[0] is not rules:
        last = _last_rules = rules, rules and anchored(os.fsdecode(rules))
    return last[1]


# The variable that the process was started with is seen now, before the program can change its folder.
snapshot()


def snapshot_of(overrides: Iterable[OverrideArguments], variables: Mapping[str, str]) -> Snapshot:
    return tuple(overrides), tuple(map(variables.get, VARIABLES))


def is_silent(saved: Snapshot) -> bool:
    """Whether it has no override and no variable, but for the calibration's folder."""
    overrides, environment = saved
    return not overrides and (not environment or environment[:3] == (None, None, None))


def is_silent_now() -> bool:
    """`is_silent(snapshot())`, in half the time."""
    if _overrides.get().values:
        return False
    names = getattr(os.environ, "_data", None)
    if names is None or _environment.get() is not None:
        return is_silent(snapshot())
    return not (_RULES in names or _GPU in names or _LOG in names)


def overrides_in(saved: Snapshot) -> tuple[OverrideArguments, ...]:
    """Innermost first."""
    return saved[0]


def variables_in(saved: Snapshot) -> dict[str, str]:
    """Those that are set."""
    texts = {name: unquote(os.fsdecode(value or "")) for name, value in zip(VARIABLES, saved[1], strict=False)}
    return {name: text for name, text in texts.items() if text}


def put_in_force(saved: Snapshot) -> tuple[Token[Stack], Token[Environment | None]]:
    """In place of what is."""
    overrides, environment = saved
    return _overrides.set(Stack(_overrides.name, tuple(map(Entry, overrides)))), _environment.set(environment)


@contextlib.contextmanager
def restored(saved: Snapshot) -> Iterator[None]:
    tokens = put_in_force(saved)
    try:
        yield
    finally:
        _overrides.reset(tokens[0])
        _environment.reset(tokens[1])


def with_rules(saved: Snapshot, rules: str) -> Snapshot:
    """The snapshot as it would be within one more `override`."""
    overrides, environment = saved
    return (OverrideArguments(rules, None, None), *overrides), environment


def without_rules(saved: Snapshot) -> Snapshot:
    """Only its card, back end and calibration."""
    variables = {name: text for name, text in variables_in(saved).items() if name.endswith(("_GPU", "_CACHE"))}
    return snapshot_of((override._replace(rules="") for override in overrides_in(saved)), variables)


def portable(saved: Snapshot) -> Snapshot:
    """With a policy file's contents in place of its name, as another machine may not have the file."""
    variables = variables_in(saved)
    rules = inlined(variables.get("PRECISION_SELECT", ""), "env")
    return snapshot_of(overrides_in(saved), {**variables, "PRECISION_SELECT": rules})


def on_worker(sent: Snapshot) -> Snapshot:
    """A caller's settings on another machine. That one's own variables fill the gaps, and say where its cache is."""
    return _with_gaps_filled(sent, snapshot())


@cached()
def _with_gaps_filled(sent: Snapshot, local: Snapshot) -> Snapshot:
    theirs = variables_in(sent)
    theirs.pop("PRECISION_SELECT_CACHE", None)
    return snapshot_of(overrides_in(sent), {**variables_in(local), **theirs})


def override(
    precision: str | float | None = None,
    gpu: Gpu | str | None = None,
    backend: str | None = None,
    *,
    tolerance: float | None = None,
    require: str | None = None,
) -> Scope:
    """Change how precisions are chosen within a `with` block or a decorated function, in this thread or task.

    `precision` is a name, a tolerance, a list of entries or `@file`. `tolerance` asks for the fastest precision within
    that error, and `require` sets a minimum for every product. `gpu` decides as if on that card.
    """
    entries = []
    if isinstance(precision, str):
        entries.append(inlined(str(precision), "context"))
    elif isinstance(precision, Real) and not isinstance(precision, bool):
        entries.append(repr(parse_tolerance(precision)))
    elif precision is not None:
        raise BadTypeError(must_be("precision", "a name, a tolerance or a list such as 'bf16,*attn.*=f32'", precision))
    if tolerance is not None:
        entries.append(f"tolerance={parse_tolerance(tolerance)!r}")
    if require is not None:
        entries.append(f"require={parse_requirement(require).requirement}")
    parse_override(rules := ",".join(entries), "context", "ps.override")
    if backend is not None:
        if not isinstance(backend, str) or backend.strip().lower() not in BACKENDS:
            raise BadValueError(must_be("backend", one_of(BACKENDS), backend))
        backend = backend.strip().lower()
    return Scope(_overrides, OverrideArguments(rules, None if gpu is None else parse_gpu(gpu, "gpu"), backend))


@dataclass(frozen=True)
class Settings:
    """A snapshot, checked and parsed."""

    context: tuple[Override, ...]
    context_gpu: Gpu | None
    backend: str
    env: Override
    env_gpu: Gpu | None
    print_decisions: bool
    cache_folder: str | None


@cached(4 * KIB)
def parse_settings(saved: Snapshot) -> Settings:
    overrides, texts = overrides_in(saved), variables_in(saved)
    rules, gpu, log, cache = (texts.get(name, "") for name in VARIABLES)
    if log.lower() not in _SWITCH:
        raise BadValueError(must_be("PRECISION_SELECT_LOG", "1 or 0", log))
    return Settings(
        context=tuple(parse_override(x.rules, "context", "ps.override") for x in overrides if x.rules),
        context_gpu=next((x.gpu for x in overrides if x.gpu), None),
        backend=next((x.backend for x in overrides if x.backend), "auto"),
        env=parse_override(inlined(rules, "env"), "env", "PRECISION_SELECT"),
        env_gpu=parse_gpu(gpu, "PRECISION_SELECT_GPU") if gpu else None,
        print_decisions=_SWITCH[log.lower()],
        cache_folder=cache or None,
    )
