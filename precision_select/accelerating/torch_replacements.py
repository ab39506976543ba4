"""What stands in for one of PyTorch's functions while a block is open."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import PLAIN_TENSORS, TORCH
from ..precisions import Precision
from ..runtime.lookup import verdicts
from ..runtime.observers import is_observed
from ..runtime.recorders import recorders, timed
from ..runtime.settings import snapshot
from ..torch.callers import innermost
from ..torch.recomputation import notice_checkpoints
from ..torch.sharing import Watched
from .consents import NOWHERE, Origin, current_consent
from .leaving import Left, kind_left, remember, run_in
from .patches import StandIn, accepts
from .torch_attention import attention, without_cache
from .torch_offers import Offer, Repeat
from .torch_taking import uses_tf32

# Takes the original, where the call comes from, and the call's arguments. It answers with an `Offer`, with
# `Left`, or with the result.
Handler: TypeAlias = Callable[..., Any]

_CONSTANTS = {type(None), bool, int, float}
_is_cast, _cast_to = torch.is_autocast_enabled, torch.get_autocast_dtype


class Replacement(StandIn):
    def __init__(self, original: Callable[..., Any], handler: Handler, place: str) -> None:
        super().__init__(original, place)
        self._handler = handler
        internals.let_torchscript_see(self, original)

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
        if type(verdict) is Left and not is_observed():
            return (
                self._recorded(verdict, origin, arguments, keywords)
                if recorders
                else self._original(*arguments, **keywords)
            )
        if internals.may_be_checkpointed():
            notice_checkpoints()
        result = None
        if verdict is not None and type(verdict) is not Left and not internals.is_intercepted():
            result = verdict(given, settings)
        if result is None:
            if internals.is_rewriting(caller, in_our_node=consent.node is not None):
                return self._original(*arguments, **keywords)
            if _is_overridden(given):
                return handle_torch_function(self, given, *arguments, **keywords)
            result = self._decide(origin, arguments, keywords, key)
        if type(result) is not Left:
            return result
        return (
            self._recorded(result, origin, arguments, keywords) if recorders else self._original(*arguments, **keywords)
        )

    def _recorded(self, left: Left, origin: Origin, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        call = functools.partial(self._original, *arguments, **keywords)
        given = arguments[1] if self._place == internals.EINSUM else (*arguments, *keywords.values())
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        if not tensors or internals.is_traced() or any(x.is_nested or internals.is_stand_in(x) for x in tensors):
            return call()
        device = tensors[0].get_device() if tensors[0].is_cuda else None
        if device is not None and left.decision and left.decision.precision is Precision.F32_F32 and uses_tf32():
            left = left if self._handler is attention else _in_tf32(left)
        kind = kind_left(left, device, tuple([(x.shape, x.dtype) for x in tensors[:3]]))
        return timed(left.op or origin.op, TORCH, kind, call)

    def _decide(self, origin: Origin, arguments: tuple[Any, ...], keywords: dict[str, Any], key: Any) -> Any:
        """The result, or `Left`."""
        if not accepts(self._handler, 2 + len(arguments), tuple(keywords)):
            return Left.NOW
        result = verdict = self._handler(self._original, origin, *arguments, **keywords)
        if isinstance(result, Offer):
            result, verdict = result.make((*arguments, *keywords.values()))
        if key and (verdict.lasts if type(verdict) is Left else isinstance(verdict, Repeat)):
            remember(key, verdict)
        return result


@functools.lru_cache(maxsize=4096)
def _in_tf32(left: Left) -> Left:
    assert left.decision is not None
    return dataclasses.replace(left, decision=run_in(Precision.TF32_F32, left.decision, "PyTorch's TF32 flag is on"))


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
        elif kind in PLAIN_TENSORS and not value.is_nested:
            key += value.shape, value.dtype, value.device
        else:
            return None
    return tuple(key)


def _is_overridden(given: tuple[Any, ...]) -> bool:
    """Modes and subclasses have the first word, as ever. Most then call the function again."""
    return has_torch_function(given if internals.has_function_mode() else [x for x in given if type(x) is not Watched])
