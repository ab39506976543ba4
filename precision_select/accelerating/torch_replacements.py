"""What stands in for one of PyTorch's functions while a block is open."""

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ..arrays import torch_internals as internals
from ..runtime.lookup import verdicts
from ..runtime.observers import is_observed
from ..runtime.settings import snapshot
from ..torch.callers import innermost
from ..torch.recomputation import notice_checkpoints
from ..torch.sharing import Watched
from .consents import NOWHERE, Origin, current_consent
from .torch_attention import attention, without_cache
from .torch_offers import Left, Offer, Repeat

# Takes the original, where the call comes from, and the call's arguments. It answers with an `Offer`, with
# `Left`, or with the result.
Handler: TypeAlias = Callable[..., Any]

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_CONSTANTS = {type(None), bool, int, float}
_KEPT_VERDICTS = 2**16
_ALWAYS_LEFT, _is_cast, _cast_to = Left.ALWAYS, torch.is_autocast_enabled, torch.get_autocast_dtype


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
        if (consent := current_consent()) is None:
            return self._original(*arguments, **keywords)
        caller = sys._getframe(1)
        origin = innermost(caller, consent.origins) or NOWHERE if consent.origins else consent.node or NOWHERE
        given, settings = (*arguments, *keywords.values()) if keywords else arguments, snapshot()
        key = _key([self._place, origin, settings, *keywords], given, self._handler is attention)
        verdict = verdicts.get(key)
        if verdict is _ALWAYS_LEFT and not is_observed():
            return self._original(*arguments, **keywords)
        if internals.may_be_checkpointed():
            notice_checkpoints()
        result = None
        if verdict is not None and verdict is not _ALWAYS_LEFT and not internals.is_intercepted():
            result = verdict(given, settings)
        if result is None:
            if internals.is_rewriting(caller, in_our_node=consent.node is not None):
                result = Left.NOW
            elif _is_overridden(given):
                return handle_torch_function(self, given, *arguments, **keywords)
            else:
                result = self._decide(origin, arguments, keywords, key)
        return self._original(*arguments, **keywords) if type(result) is Left else result

    def _decide(self, origin: Origin, arguments: tuple[Any, ...], keywords: dict[str, Any], key: Any) -> Any:
        """The result, or `Left`."""
        if not _accepts(self._handler, len(arguments), tuple(keywords)):
            return Left.NOW
        result = verdict = self._handler(self._original, origin, *arguments, **keywords)
        if isinstance(result, Offer):
            result, verdict = result.make((*arguments, *keywords.values()))
        if key and (verdict is Left.ALWAYS or isinstance(verdict, Repeat)):
            if len(verdicts) >= _KEPT_VERDICTS:
                verdicts.clear()
            verdicts[key] = verdict
        return result


def _key(key: list[Any], given: tuple[Any, ...], is_attention: bool) -> tuple[Any, ...] | None:
    """All that a verdict rests on. None for a call that has to be looked at each time."""
    if internals.has_function_mode() or internals.is_jit_traced():
        return None
    if internals.has_autocast():
        key += _is_cast("cuda") and _cast_to("cuda"), _is_cast("cpu") and _cast_to("cpu")
    for value in without_cache(given) if is_attention else given:
        kind = type(value)
        if kind in _CONSTANTS:
            key.append(value)
        elif kind is Watched:
            with internals.without_subclasses():
                key += value.shape, value.dtype, value.device
        elif kind in _TENSORS and not value.is_nested:
            key += value.shape, value.dtype, value.device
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
