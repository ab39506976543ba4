"""`accelerate` for compiled functions. Their tracer does not call our replacements, but it does follow a mode.

As in torch/compiling.py, each product becomes one node. That node enters a block of its own, and calls PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..policies.op_names import Site
from ..runtime.ambient import accelerating
from ..runtime.options import Keywords, resolve
from ..runtime.scopes import Block
from ..runtime.settings import restored
from ..torch import guarded
from ..torch.callers import first_of
from ..torch.compiler_internals import (
    TRACED_CHECKPOINT,
    around_compiled_calls,
    is_within_compiled_call,
    switch_traced_mode,
    traced_modules,
)
from ..torch.compiling import settings_in, site
from . import torch_guarded
from .consents import NOWHERE, Consent, Origin, current_consent
from .installation import Hooks
from .patches import owner_of
from .torch_hooks import HANDLERS

# By name, as a graph's node takes only tensors and constants. The tracer does not look inside the last three.
_PLACES = [*HANDLERS, "torch:einsum", "torch:Tensor.__rmatmul__", "torch.nn.functional:multi_head_attention_forward"]
_NAMES = {getattr(*owner_of(place)): place for place in _PLACES}
_NAMES[TRACED_CHECKPOINT] = _CHECKPOINT = "checkpoint"


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if not torch.compiler.is_dynamo_compiling() or "out" in keywords or (name := _name_of(function)) is None:
            return function(*arguments, **keywords)
        if name == _CHECKPOINT:  # a mode is off within a call that it handles, and so would be in the whole function
            return function(functools.partial(self._within, arguments[0]), *arguments[1:], **keywords)
        op, in_attention = _traced_origin() if torch_guarded.naming else (None, False)
        if op is None and torch_guarded.naming:
            op, in_attention = torch_guarded.op or None, torch_guarded.in_attention
        return _node(name, op, in_attention, site(), guarded.settings, *arguments, **keywords)

    def _within(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        switch_traced_mode(True)
        result = function(*arguments, **keywords)
        switch_traced_mode(False)
        return result


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str | None:
    return _NAMES.get(function)


@torch.compiler.assume_constant_result
def _traced_origin() -> tuple[Any, bool]:
    consent = current_consent()
    op, in_attention = (consent and first_of(traced_modules(), consent.origins)) or NOWHERE
    return op, in_attention


@torch.compiler.allow_in_graph
def _node(name: str, op: Any, in_attention: bool, place: str, text: str, /, *arguments: Any, **keywords: Any) -> Any:
    settings = settings_in(text)
    op = Site(place) if resolve(settings, Keywords(op)).needs_site else op
    with restored(settings), Block(accelerating, Consent({}, node=Origin(op, in_attention))):
        return getattr(*owner_of(name))(*arguments, **keywords)


def _around_call() -> Callable[[], object]:
    return _push_mode() if current_consent() else lambda: None


def join_compiled_call() -> Callable[[], object]:
    """For a block that is entered while a compiled function runs. The result is for when the block ends."""
    return _push_mode() if is_within_compiled_call() else lambda: None


def _push_mode() -> Callable[[], object]:
    mode = _Mode()
    mode.__enter__()
    return functools.partial(mode.__exit__, None, None, None)


def install() -> Hooks:
    return around_compiled_calls(_around_call)
