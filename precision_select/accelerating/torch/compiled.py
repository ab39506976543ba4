"""`accelerate` for compiled functions. Their tracer does not call our replacements, but it does follow a mode.

As in torch/compiling.py, each product becomes one node. That node enters a block of its own, and calls PyTorch.
"""

import functools
import json
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...arrays import torch_internals as internals
from ...policies.op_names import Site
from ...runtime.saved_contexts import blocks
from ...runtime.settings.options import Keywords, resolve
from ...runtime.settings.scopes import Scope
from ...runtime.settings.snapshots import restored
from ...torch import compiled_settings
from ...torch.compiling import settings_in, site
from ...torch.module_stack import first_of, renamed
from ...torch.recomputation import notice_checkpoints
from ..active_blocks import NOWHERE, ActiveBlock, BlockTerms, Origin, current_block
from ..patches import Patches, owner_of
from ..witnesses import awaiting_first
from . import compiled_names
from .fp32_requests import devices_in_fp32
from .hooks import NATIVE, catcher
from .origins import origin_among, running_in

# These call caught functions, but the tracer does not look inside them.
_OPAQUE = (
    "torch.functional:einsum",
    "torch.functional:tensordot",
    "torch.functional:cdist",
    "torch:Tensor.__rmatmul__",
    "torch.nn.functional:multi_head_attention_forward",
)
# A node gets a function's place and not the function, as it can hold only tensors and constants.
_NAMES = {own: place for place, own in NATIVE.items()} | {getattr(*owner_of(place)): place for place in _OPAQUE}
_NAMES[internals.traced_checkpoint()] = _CHECKPOINT = "checkpoint"
# It stands before the place of another library's wrapper, if the tracer has not looked inside that.
_WRAPPER = "wrapper at "


class _Mode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if not torch.compiler.is_dynamo_compiling():
            return function(*arguments, **keywords)
        if (method := _untraceable_method(function)) and type(arguments[0]) in (torch.Tensor, torch.nn.Parameter):
            return getattr(arguments[0], method)(*arguments[1:], **keywords)
        if keywords.get("out") is not None or (name := _name_of(function)) is None:
            return function(*arguments, **keywords)
        if name == _CHECKPOINT:  # a mode is off within a call that it handles, but must see the checkpointed function
            return function(functools.partial(self._within, arguments[0]), *arguments[1:], **keywords)
        # The graph holds only while these attributes stay as they are.
        origin = _traced_origin(compiled_names.terms, compiled_names.layer)
        return _node(name, origin, compiled_names.terms, site(), compiled_settings.text, *arguments, **keywords)

    def _within(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        _switch_mode(True)
        result = function(*arguments, **keywords)
        _switch_mode(False)
        return result


@torch.compiler.assume_constant_result
def _switch_mode(on: bool) -> None:
    internals.switch_traced_mode(on)


@torch.compiler.assume_constant_result
def _untraceable_method(function: Any) -> str | None:
    """The tracer cannot follow `super()` in a tensor's method, such as `unflatten`. By its name it need not."""
    is_method = isinstance(function, FunctionType) and getattr(torch.Tensor, function.__name__, None) is function
    return function.__name__ if is_method and "super" in function.__code__.co_names else None


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str | None:
    found = {place: getattr(*owner_of(place)) for place in NATIVE}
    wrappers = (_WRAPPER + place for place, x in found.items() if function in (x, getattr(x, "__wrapped__", x)))
    return _NAMES.get(function) or next(wrappers, None)


@torch.compiler.assume_constant_result
def _traced_origin(terms: str, layer: str) -> tuple[Any, ...]:
    """The arguments are about the code around the compiled function."""
    if (block := current_block()) is None:
        return tuple(NOWHERE)
    outer = block.origins.get(id(running := running_in(block)))
    origin = first_of(internals.traced_modules(running=running), block.origins) if block.origins else None
    origin = outer if origin is None or (origin.op is None and outer) else origin
    if origin and outer and outer.op and f"{origin.op}.".startswith(f"{outer.op}."):
        origin = origin._replace(within=str(outer.op))
    if origin is None:
        # A path within the compiled module is the same for each layer that shares its graph.
        origin = origin_among(list(internals.traced_modules(ties=False)))[0] if block.terms.finds_modules else NOWHERE
    # Only the stand-ins of parameters can be seen, so one counts wherever the block has a model.
    has_parameter = any(internals.parameter_behind(x) is not None for x in internals.traced_tensors("arguments"))
    has_weight = has_parameter and bool(block.origins or block.fast)
    return tuple(
        origin._replace(has_weight=has_weight, has_parameter=has_parameter, asks_for_fp32=devices_in_fp32(block))
    )


@torch.compiler.allow_in_graph
def _node(name: str, fields: Any, terms: str, place: Any, text: str, /, *arguments: Any, **keywords: Any) -> Any:
    settings, origin = settings_in(text), Origin(*fields)
    origin = origin._replace(asks_for_fp32=tuple(origin.asks_for_fp32))
    if not internals.is_intercepted():  # a back end that traces no further runs this for each layer
        origin = origin._replace(op=renamed(origin.op, origin.within), within=None)
    if not (origin.op and origin.in_model) and resolve(settings, Keywords()).needs_site:
        origin = origin._replace(op=Site(*place)._replace(path=fields[0]))
    of_block = json.loads(terms)
    block = ActiveBlock(BlockTerms(fast=of_block["fast"], only_watches=of_block["only_watches"]), node=origin)
    with restored(settings), Scope(blocks, block):
        function = catcher.of_native(name) if name in NATIVE else getattr(*owner_of(name.removeprefix(_WRAPPER)))
        return function(*arguments, **keywords)


def _around_call() -> Callable[[], object]:
    for witness in awaiting_first[:]:
        witness.see_first(None)
    if not current_block():
        return lambda: None
    notice_checkpoints()  # the graph may have nothing of ours in it, but a recomputation must find the same one
    return _push_mode()


def join_compiled_call() -> Callable[[], object]:
    """For a block that is entered while a compiled function runs. Call the result when the block ends."""
    return _push_mode() if internals.is_within_compiled_call() else lambda: None


def _push_mode() -> Callable[[], object]:
    mode = _Mode()
    mode.__enter__()
    return functools.partial(mode.__exit__, None, None, None)


def install(patches: Patches, module: str) -> None:
    patches.put(*internals.around_compiled_calls(_around_call))
