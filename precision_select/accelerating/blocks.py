"""`ps.accelerate`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..errors import BadTypeError, must_be
from ..runtime.ambient import accelerating
from ..runtime.scopes import Block, Entry
from .consents import Consent, origins_in
from .installation import Hooks, Installation

_COMPILER = "torch._dynamo"


def _pytorch() -> Hooks:
    from .torch_hooks import install

    return install()


def _pytorchs_compiler() -> Hooks:
    from .torch_compiled import install

    return install()


def _cupy() -> Hooks:
    from .cupy_hooks import install

    return install()


_installation = Installation({"cupy": _cupy, "torch": _pytorch, _COMPILER: _pytorchs_compiler})


class _Accelerating(Block):
    def __init__(self, model: Any) -> None:
        super().__init__(accelerating, None)
        self._model = model

    def _begin(self) -> Entry:
        return _uncompiled(self._consent)

    def _end(self, entry: Entry) -> None:
        _uncompiled(entry.value.withdraw)

    def _consent(self) -> Entry:
        entry, outer = super()._begin(), accelerating.get().values
        origins = outer[0].origins if outer and outer[0].holds() else {}
        if self._model is not None:
            origins = {**origins, **origins_in(self._model)}
        _installation.hold()
        entry.value = Consent(origins)
        entry.value.held.callback(_installation.release)
        if _COMPILER in sys.modules:
            from .torch_compiled import join_compiled_call

            entry.value.held.callback(join_compiled_call())
        return entry


def _uncompiled(function: Callable[[], Any]) -> Any:
    return _disabling()(function) if _COMPILER in sys.modules else function()


@functools.cache
def _disabling() -> Callable[..., Any]:
    return sys.modules["torch"].compiler.disable(lambda function: function())


def accelerate(model: Any = None) -> Block:
    """Within the block or the decorated function, for this thread and task, CuPy's and PyTorch's products are ours.

    That is the consent to lower float32 in them. With a `model`, its modules' paths name the products, so that
    patterns and built-in floors match them.
    """
    if model is not None and not any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        hint = "; to decorate a function, write @ps.accelerate()" if callable(model) else ""
        raise BadTypeError(must_be("model", "a torch.nn.Module or None", model) + hint)
    return _Accelerating(model)
