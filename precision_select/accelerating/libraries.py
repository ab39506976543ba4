"""The libraries whose calls a block catches. No other module here names one, and none is imported early."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import BadTypeError, must_be
from ..versions import lack_of, require_version
from .active_blocks import ActiveBlock
from .installation import Installation
from .patches import Patches

COMPILER = "torch._dynamo"
# For each module that a program may import, ours that puts hooks into it.
_HOOKS = {
    **dict.fromkeys(("cupy", "cupyx.scipy.linalg", "cupyx.lapack"), ".cupy.hooks"),
    "torch": ".torch.hooks",
    COMPILER: ".torch.compiled",
}


def _hooks(library: str) -> Any:
    return _module(_HOOKS[library])


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(name, __package__)


def _is_supported(library: str) -> bool:
    package = "cupy" if library.startswith("cupyx.") else library.partition(".")[0]
    return library in sys.modules and not lack_of(package)


def _install(library: str, patches: Patches) -> None:
    if _is_supported(library):
        _hooks(library).install(patches, library)
    elif "." not in library:
        warnings.warn(f"{lack_of(library)}, so its products run as they are", stacklevel=1)


_installation = Installation({library: functools.partial(_install, library) for library in _HOOKS})


def hold_hooks(block: ActiveBlock) -> None:
    """Keep the hooks in place until the block ends."""
    if block.terms.models:
        require_version("torch")
    _installation.hold(block.held)
    if _is_supported(COMPILER):
        block.held.callback(_hooks(COMPILER).join_compiled_call())


def models_in(model: Any) -> tuple[tuple[str | None, Any], ...]:
    """A module itself, or those of a diffusers or transformers pipeline. Each comes after its name there."""
    if _is_module(model):
        found: dict[Any, Any] = {None: model}
    elif isinstance(components := getattr(model, "components", None), Mapping):
        found = dict(components)
    else:
        found = {"model": getattr(model, "model", None)}
    if not (models := tuple((name and str(name), x) for name, x in found.items() if _is_module(x))):
        accepted = "a torch.nn.Module or None, or a pipeline that has a module among its components or as its model"
        hint = "; to decorate a function, write @ps.accelerate()" if callable(model) else ""
        raise BadTypeError(must_be("model", accepted, model) + hint)
    return models


def _is_module(value: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def is_within_disabled_autocast() -> bool:
    # PyTorch lacks that attribute while it is still being imported.
    if not (hasattr(sys.modules.get("torch"), "compiler") and _is_supported("torch")):
        return False
    return _module(".torch.fp32_requests").is_within_disabled_autocast()


def uncompiled(function: Callable[[], Any]) -> Any:
    """Call it, and keep PyTorch's compiler from tracing it. The compiler may be half imported."""
    return _calling_uncompiled()(function) if hasattr(sys.modules.get(COMPILER), "disable") else function()


@functools.cache
def _calling_uncompiled() -> Callable[..., Any]:
    return sys.modules[COMPILER].disable(lambda function: function())
