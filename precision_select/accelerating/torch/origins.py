"""Which module asks for a product, and whether one of its operands is a weight."""

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

from ...arrays.torch_internals import outline_of_modules, parameter_behind
from ...caches import KIB, Cache, charge
from ...torch.module_stack import innermost, running_modules
from ..active_blocks import NOWHERE, ActiveBlock, Origin, current_block
from ..measuring import flattened
from .fp32_requests import devices_in_fp32

# The modules that `run` has seen running, by their ids.
_found: dict[int, Origin] = {}
_of_models = Cache(KIB)


def origins_in(model: Any, in_model: bool, component: str | None = None) -> dict[int, Origin]:
    return {
        id(module): Origin(path or None, "Attention" in type(module).__name__, in_model, component=component)
        for path, module in model.named_modules(prefix=component or "")
    }


def origins_of(models: Sequence[tuple[str | None, Any]]) -> Mapping[int, Origin]:
    """Naming a model's modules takes milliseconds, and a program may enter a block for each step."""
    key = tuple([(component, outline_of_modules(model)) for component, model in models])
    if (origins := _of_models[key]) is None:
        origins = {}
        for component, model in models:
            origins |= origins_in(model, True, component)
        charge(KIB // 2 * len(origins))
        _of_models[key] = origins
    return origins


def origin_of(block: ActiveBlock, frame: FrameType, operands: Sequence[Any]) -> Origin:
    if block.node:
        return block.node
    origin = innermost(frame, block.origins) if block.origins else None
    if origin is None:
        origin = _running(frame) if block.terms.finds_modules else NOWHERE
    if operands and (parameters := [x for x in map(parameter_behind, flattened(operands)) if x is not None]):
        origin = origin._replace(has_weight=_is_weight(block, origin, parameters), has_parameter=True)
    return origin._replace(asks_for_fp32=devices) if (devices := devices_in_fp32(block)) else origin


def running_in(block: ActiveBlock) -> Any:
    """The innermost module of the block's models that is running, if there is one."""
    modules = running_modules(sys._getframe()) if block.origins else ()
    return next((module for module in modules if id(module) in block.origins), None)


def running_path() -> str | None:
    origin = (block := current_block()) and innermost(sys._getframe(), block.origins)
    return str(origin.op) if origin and origin.op else None


def _is_weight(block: ActiveBlock, origin: Origin, parameters: Iterable[Any]) -> bool:
    """Within the model any parameter counts, as sharding and offloading put new ones in its modules."""
    return block.fast or origin.in_model or any(id(parameter) in block.parameter_ids for parameter in parameters)


def origin_among(modules: Sequence[Any]) -> tuple[Origin, Any]:
    """Of the first module, in the outermost of the others that holds it; and that one."""
    for root in reversed(modules):
        if origin := origins_in(root, in_model=False).get(id(modules[0])):
            return origin, root
    return NOWHERE, None


def _running(frame: FrameType) -> Origin:
    modules = running_modules(frame)
    if (module := next(modules, None)) is None:
        return NOWHERE
    if (origin := _found.get(id(module))) is None:
        origin, root = origin_among([module, *modules])
        for member in root.modules():
            if id(member) not in _found:
                weakref.finalize(member, _found.pop, id(member), None).atexit = False
        _found.update(origins_in(root, in_model=False))
    return origin
