"""The overrides in force: nested `override` blocks and the environment."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ..backends.choice import BACKENDS
from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..hardware.catalogue import parse_gpu
from ..hardware.gpu import Gpu
from ..policies.overrides import Override, parse_override, unquote

VARIABLES = ("PRECISION_SELECT", "PRECISION_SELECT_GPU", "PRECISION_SELECT_LOG", "PRECISION_SELECT_CACHE")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


class Frame(NamedTuple):
    """The arguments of one `override`."""

    rules: str | None
    gpu: Gpu | None
    backend: str | None


Environment: TypeAlias = tuple[Any, ...]  # the values of VARIABLES, as text, bytes or None
# Hashable and picklable, so that it can key a cache and travel to another thread or worker.
Snapshot: TypeAlias = tuple[tuple[Frame, ...], Environment]

# The frames, innermost first, and perhaps an environment that replaces this process's.
_Scope: TypeAlias = tuple[tuple[Frame, ...], Environment | None]
_scope: ContextVar[_Scope] = ContextVar("precision_select", default=((), None))
# `os.environ.get` raises and catches for each unset name, which a small product would feel.
_RULES, _GPU, _LOG, _CACHE = map(getattr(os.environ, "encodekey", str), VARIABLES)


def snapshot() -> Snapshot:
    frames, environment = _scope.get()
    if environment is None:
        try:
            get = os.environ._data.get  # type: ignore[attr-defined]
        except AttributeError:  # someone has put a plain mapping in its place
            return frames, tuple(map(os.environ.get, VARIABLES))
        environment = get(_RULES), get(_GPU), get(_LOG), get(_CACHE)
    return frames, environment


@contextlib.contextmanager
def restored(saved: _Scope) -> Iterator[None]:
    """Put a snapshot in force in place of what is."""
    token = _scope.set(saved)
    try:
        yield
    finally:
        _scope.reset(token)


def on_worker(sent: Snapshot) -> Snapshot:
    """A caller's settings on another machine, whose own variables fill the gaps and name its cache."""
    frames, environment = sent
    theirs, own = environment_text(environment), environment_text(snapshot()[1])
    theirs.pop("PRECISION_SELECT_CACHE", None)
    return frames, tuple(map({**own, **theirs}.get, VARIABLES))


def override(
    precision: str | None = None, gpu: Gpu | str | None = None, backend: str | None = None
) -> contextlib._GeneratorContextManager[None]:
    """Within the block, for this thread and task: a precision or rule list, a card to decide for, a driver."""
    if precision is not None:
        if not isinstance(precision, str):
            raise BadTypeError(must_be("precision", "a name or a list such as 'bf16,*attn.*=f32'", precision))
        parse_override(precision, "context", "ps.override")
    if backend is not None:
        if not isinstance(backend, str) or backend.strip().lower() not in BACKENDS:
            raise BadValueError(must_be("backend", one_of(BACKENDS), backend))
        backend = backend.strip().lower()
    return _nested(Frame(precision and str(precision), None if gpu is None else parse_gpu(gpu, "gpu"), backend))


@contextlib.contextmanager
def _nested(frame: Frame) -> Iterator[None]:
    frames, environment = _scope.get()
    with restored(((frame, *frames), environment)):
        yield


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
        env=parse_override(rules, "env", "PRECISION_SELECT"),
        env_gpu=parse_gpu(gpu, "PRECISION_SELECT_GPU") if gpu else None,
        print_decisions=_SWITCH[log.lower()],
        cache_folder=cache or None,
    )
