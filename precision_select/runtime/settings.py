"""The overrides in force: nested `override` blocks and the environment."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from ..backends.choice import BACKENDS
from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..hardware.catalogue import parse_gpu
from ..hardware.gpu import Gpu
from ..policies.overrides import Override, parse_override, unquote
from ..policies.requirements import parse_requirement, parse_tolerance
from .policy_files import inlined
from .scopes import Block, Entry, Stack, stack_variable

VARIABLES = ("PRECISION_SELECT", "PRECISION_SELECT_GPU", "PRECISION_SELECT_LOG", "PRECISION_SELECT_CACHE")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


class Frame(NamedTuple):
    """The arguments of one `override`."""

    rules: str
    gpu: Gpu | None
    backend: str | None


Environment: TypeAlias = tuple[Any, ...]  # the values of VARIABLES, as text, bytes or None
# Hashable and picklable, so that it can key a cache and travel to another thread or worker.
Snapshot: TypeAlias = tuple[tuple[Frame, ...], Environment]

_frames = stack_variable("precision_select_overrides")
# What stands in for this process's variables, as in a backward pass or on a worker.
_environment: ContextVar[Environment | None] = ContextVar("precision_select_environment", default=None)
# `os.environ.get` raises and catches for each unset name, which a small product would feel.
_RULES, _GPU, _LOG, _CACHE = map(getattr(os.environ, "encodekey", str), VARIABLES)


def snapshot() -> Snapshot:
    frames, environment = _frames.get().values, _environment.get()
    if environment is None:
        try:
            get = os.environ._data.get  # type: ignore[attr-defined]
        except AttributeError:  # someone has put a plain mapping in its place
            return frames, tuple(map(os.environ.get, VARIABLES))
        environment = get(_RULES), get(_GPU), get(_LOG), get(_CACHE)
    return frames, environment


def snapshot_if_set() -> Snapshot | None:
    """None where nothing could steer a product or ask about it. That is the cheaper key."""
    try:
        names = os.environ._data  # type: ignore[attr-defined]
    except AttributeError:
        return snapshot()
    is_set = _RULES in names or _GPU in names or _LOG in names or _frames.get().values or _environment.get()
    return snapshot() if is_set else None


@contextlib.contextmanager
def restored(saved: Snapshot) -> Iterator[None]:
    """Put a snapshot in force in place of what is."""
    frames, environment = saved
    tokens = _frames.set(Stack(_frames.name, tuple(map(Entry, frames)))), _environment.set(environment)
    try:
        yield
    finally:
        _frames.reset(tokens[0])
        _environment.reset(tokens[1])


def with_rules(saved: Snapshot, rules: str) -> Snapshot:
    """As within one more `override`."""
    frames, environment = saved
    return (Frame(rules, None, None), *frames), environment


def portable(saved: Snapshot) -> Snapshot:
    """For another machine, which may not have this one's policy file."""
    frames, (rules, *others) = saved
    return frames, (rules and inlined(os.fsdecode(rules), "env"), *others)


def on_worker(sent: Snapshot) -> Snapshot:
    """A caller's settings on another machine, whose own variables fill the gaps and name its cache."""
    return _with_gaps_filled(sent, snapshot()[1])


@functools.lru_cache(maxsize=256)
def _with_gaps_filled(sent: Snapshot, local: Environment) -> Snapshot:
    frames, environment = sent
    theirs, own = environment_text(environment), environment_text(local)
    theirs.pop("PRECISION_SELECT_CACHE", None)
    return frames, tuple(map({**own, **theirs}.get, VARIABLES))


def override(
    precision: str | float | None = None,
    gpu: Gpu | str | None = None,
    backend: str | None = None,
    *,
    tolerance: float | None = None,
    require: str | None = None,
) -> Block:
    """Within the block or the decorated function, for this thread and task: rules, a card to decide for, a driver.

    `precision` is a name, a tolerance, a list of entries or `@file`. `tolerance` means the fastest precision within
    it, and `require` is a floor under every product.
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
    return Block(_frames, Frame(rules, None if gpu is None else parse_gpu(gpu, "gpu"), backend))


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


def environment_text(environment: Environment) -> dict[str, str]:
    """The variables that are set."""
    texts = {name: unquote(os.fsdecode(value or "")) for name, value in zip(VARIABLES, environment, strict=True)}
    return {name: text for name, text in texts.items() if text}


@functools.lru_cache(maxsize=256)
def parse_settings(saved: Snapshot) -> Settings:
    frames, environment = saved
    texts = environment_text(environment)
    rules, gpu, log, cache = (texts.get(name, "") for name in VARIABLES)
    if log.lower() not in _SWITCH:
        raise BadValueError(must_be("PRECISION_SELECT_LOG", "1 or 0", log))
    return Settings(
        context=tuple(parse_override(frame.rules, "context", "ps.override") for frame in frames if frame.rules),
        context_gpu=next((frame.gpu for frame in frames if frame.gpu), None),
        backend=next((frame.backend for frame in frames if frame.backend), "auto"),
        env=parse_override(inlined(rules, "env"), "env", "PRECISION_SELECT"),
        env_gpu=parse_gpu(gpu, "PRECISION_SELECT_GPU") if gpu else None,
        print_decisions=_SWITCH[log.lower()],
        cache_folder=cache or None,
    )
