"""The libraries whose calls a block catches. No other module here names one, and none is imported early."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..errors import BadTypeError, must_be
from ..versions import lack_of, require_version
from .active_blocks import ActiveBlock, Origin
from .installation import Installation
from .patches import Patches

_COMPILER = "torch._dynamo"
# For each module that a program may import, ours that puts hooks into it.
_HOOKS = {
    **dict.fromkeys(("cupy", "cupyx.scipy.linalg", "cupyx.lapack"), ".cupy.hooks"),
    "torch": ".torch.hooks",
    _COMPILER: ".torch.compiled",
}


def _hooks(library: str) -> Any:
    return importlib.import_module(_HOOKS[library], __package__)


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
    _installation.hold(block.held)
    if _is_supported(_COMPILER):
        block.held.callback(_hooks(_COMPILER).join_compiled_call())


def check_model(model: Any) -> None:
    if not any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        hint = "; to decorate a function, write @ps.accelerate()" if callable(model) else ""
        raise BadTypeError(must_be("model", "a torch.nn.Module or None", model) + hint)


def origins_in(model: Any) -> dict[int, Origin]:
    require_version("torch")
    return importlib.import_module(".torch.origins", __package__).origins_in(model, in_model=True)


def is_within_disabled_autocast() -> bool:
    # PyTorch lacks that attribute while it is still being imported.
    if not (hasattr(sys.modules.get("torch"), "compiler") and _is_supported("torch")):
        return False
    return importlib.import_module(".torch.fp32_requests", __package__).is_within_disabled_autocast()


def uncompiled(function: Callable[[], Any]) -> Any:
    """Call it, and keep PyTorch's compiler from tracing it."""
    return _calling_uncompiled()(function) if _COMPILER in sys.modules else function()


@functools.cache
def _calling_uncompiled() -> Callable[..., Any]:
    return sys.modules[_COMPILER].disable(lambda function: function())
