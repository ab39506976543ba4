"""What stands in for one of PyTorch's functions while a block is open."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ..arrays import torch_internals as internals
from ..runtime.lookup import CACHED_ROUTES, verdicts
from ..runtime.observers import is_observed
from ..runtime.settings import snapshot
from ..torch.callers import innermost
from ..torch.recomputation import notice_checkpoints
from ..torch.sharing import Watched
from .consents import NOWHERE, Origin, current_consent
from .torch_taking import Left, Offer

# Takes the original, where the call comes from, and the call's arguments. It answers with an `Offer`, with `Left`, or
# with the result.
Handler: TypeAlias = Callable[..., Any]

_TENSORS = {torch.Tensor, torch.nn.Parameter, Watched}
_CONSTANTS = {type(None), bool, int, float}

# Set within a node of a compiled graph, which knows its origin and has the consent already.
_given_origin: ContextVar[Origin | None] = ContextVar("precision_select_origin", default=None)


@contextlib.contextmanager
def coming_from(origin: Origin) -> Iterator[None]:
    token = _given_origin.set(origin)
    try:
        yield
    finally:
        _given_origin.reset(token)


class Replacement:
    """It passes for the original in the tables that PyTorch and others keep, and outside a block it is no other."""

    def __init__(self, original: Callable[..., Any], handler: Handler, place: str) -> None:
        self._original, self._handler, self._place = original, handler, place
        functools.update_wrapper(self, original, updated=())
        internals.let_torchscript_see(self, original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._place,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(self._original, "__get__")
        return types.MethodType(self, instance) if binds else self

    @internals.never_compiled
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Between a model's kernels Python runs cold, and several times slower. So a repeated call is one look-up."""
        origin, caller = _given_origin.get(), sys._getframe(1)
        if origin is None:
            if (consent := current_consent()) is None:
                return self._original(*arguments, **keywords)
            origin = innermost(caller, consent.origins) or NOWHERE if consent.origins else NOWHERE
        given, settings = (*arguments, *keywords.values()) if keywords else arguments, snapshot()
        key = _key([self._place, origin, settings, *keywords], given)
        verdict = verdicts.get(key)
        if verdict is Left.ALWAYS and not is_observed():
            return self._original(*arguments, **keywords)
        if internals.is_rewriting(caller, in_our_node=_given_origin.get() is not None):
            return self._original(*arguments, **keywords)
        notice_checkpoints()
        if type(verdict) is tuple:
            offer, places = verdict
            result = offer.repeat([None if place is None else given[place] for place in places], settings)
        elif _is_overridden(given):
            return handle_torch_function(self, given, *arguments, **keywords)
        elif _accepts(self._handler, len(arguments), tuple(keywords)):
            result = _settle(self._handler(self._original, origin, *arguments, **keywords), key, given)
        else:
            result = Left.NOW
        return self._original(*arguments, **keywords) if type(result) is Left else result


def _key(key: list[Any], given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that a verdict rests on. None for a call that has to be looked at each time."""
    if internals.has_function_mode() or internals.is_jit_traced():
        return None
    if internals.has_autocast():
        key += [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")]
    for value in given:
        if type(value) in _TENSORS and not value.is_nested:
            key += value.shape, value.dtype, value.device
        elif type(value) in _CONSTANTS:
            key.append(value)
        else:
            return None
    return tuple(key)


def _is_overridden(given: tuple[Any, ...]) -> bool:
    """Modes and subclasses have the first word, as ever. Most then call the function again."""
    return has_torch_function(given if internals.has_function_mode() else [x for x in given if type(x) is not Watched])


@functools.cache
def _accepts(handler: Handler, positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether it knows this way of calling. All others, with `out=` among them, are the original's."""
    try:
        inspect.signature(handler).bind(*[None] * (2 + positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _settle(answer: Any, key: tuple[Any, ...] | None, given: tuple[Any, ...]) -> Any:
    """The result or `Left`, from a handler's answer. A verdict that will hold again is kept."""
    verdict: Any = answer if answer is Left.ALWAYS else None
    if type(answer) is Offer:
        offer, (answer, is_lasting) = answer, answer.make()
        places = [[place for place, x in enumerate(given) if x is tensor] for tensor in offer.tensors]
        if is_lasting and answer is Left.ALWAYS:
            verdict = answer
        elif is_lasting and all(x is None or len(own) == 1 for x, own in zip(offer.tensors, places, strict=True)):
            order = [None if x is None else own[0] for x, own in zip(offer.tensors, places, strict=True)]
            verdict = offer._replace(tensors=()), order
    if key and verdict:
        if len(verdicts) >= 16 * CACHED_ROUTES:
            verdicts.clear()
        verdicts[key] = verdict
    return answer
