"""The converted copy of an input, kept for the next layer that reads it, such as attention's k after its q.

A version counter proves nothing: it misses a write through `.data`, and inference mode has none. So a copy is kept
only for a tensor that is the one way to its memory, and that tensor is watched. Whatever else PyTorch is asked to do
with it drops the copy first, and so does the end of the module that it is in. Extensions in C++ get past that watch,
but not past the tripwire on its memory.
"""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..arrays import torch_internals as internals
from .callers import module_calls

# With fewer elements, converting again takes no longer than watching.
WORTH_SHARING = 2**21

_KEPT, _SCOPE = "_precision_select_copy", "_precision_select_scope"
_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")),
    *(getattr(torch.Tensor, name).__get__ for name in ("device", "is_cuda", "is_nested")),
    *(torch.Tensor.size, torch.Tensor.dim),
}

_REMEMBERED_PRODUCTS = 2**16

# Products whose copies no other has used. Watching costs time, so they keep none again.
unfollowed: set[object] = set()


class Copy(NamedTuple):
    values: Any
    layout: object  # equal for products that can share it
    maker: object  # the product that kept it, told by its weight; a weak reference would stop `swap_tensors`


class Watched(torch.Tensor):  # type: ignore[misc]
    """The class of a tensor while it has a copy."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function not in _DESCRIPTIONS and _release_all((arguments, keywords)):
            return function(*arguments, **keywords)
        with internals.without_subclasses():
            return function(*arguments, **keywords)


def _release_all(value: Any) -> bool:
    """Whether there was any to release."""
    if type(value) is Watched:
        claim(value)
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any([_release_all(item) for item in items])  # noqa: C419  (all of them)


def claim(tensor: Any) -> Copy | None:
    """End the watch. Its copy is the caller's, if it is still good."""
    tensor.__class__ = torch.Tensor
    stream, copy = vars(tensor).pop(_KEPT, (None, None))
    return copy if internals.remove_tripwire(tensor) and stream == _stream(tensor) else None


def reused(copy: Copy | None, layout: object) -> Any:
    """Its values if they have this layout, or None."""
    if copy is None or copy.layout != layout:
        return None
    unfollowed.discard(copy.maker)
    return copy.values


def _stream(tensor: Any) -> int:
    return internals.current_stream(tensor.device.index) if tensor.is_cuda else 0


class Scope:
    """It lives among a running module's variables, and so ends with that call. It keeps one tensor's copy."""

    _watched: Callable[[], Any] = staticmethod(lambda: None)

    def keep(self, tensor: Any, copy: Copy) -> None:
        self._drop()
        if len(unfollowed) >= _REMEMBERED_PRODUCTS:
            unfollowed.clear()
        unfollowed.add(copy.maker)
        if internals.set_tripwire(tensor):
            vars(tensor)[_KEPT] = _stream(tensor), copy
            tensor.__class__, self._watched = Watched, weakref.ref(tensor)

    def _drop(self) -> None:
        _release_all(self._watched())

    __del__ = _drop


def scope_for(tensor: Any, maker: object) -> Scope | None:
    """Where its copy may be kept, if it may be: in the module that called the running one."""
    if maker in unfollowed or type(tensor) is not torch.Tensor or tensor.numel() < WORTH_SHARING:
        return None
    if not internals.is_sole_owner(tensor):
        return None
    frames = list(itertools.islice(module_calls(sys._getframe(1)), 2))
    return frames[-1].f_locals.setdefault(_SCOPE, Scope()) if frames else None
