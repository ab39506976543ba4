"""Checkpointing runs a function again in the backward pass: on another thread, and perhaps after our blocks ended.

PyTorch carries autocast over, and has no way to add to what it carries. So the first product or block within a
checkpoint wraps the function that will be run again, in what was in force around it.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..arrays.torch_internals import checkpoints_of
from ..runtime.ambient import Ambient
from .callers import called_by, running_modules


class _Recomputation:
    def __init__(self, function: Callable[..., Any], ambient: Ambient, frame: FrameType | None) -> None:
        self._function, self._ambient, self._modules = function, ambient, list(running_modules(frame))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._ambient.restored():
            return called_by(self._modules, self._function, *arguments, **keywords)


def notice_checkpoints() -> None:
    """Worth calling only if `may_be_checkpointed`, which is far cheaper."""
    ambient = None
    for holder, name, frame in checkpoints_of(sys._getframe(1)):
        if not isinstance(function := getattr(holder, name), _Recomputation):
            ambient = ambient or Ambient()
            setattr(holder, name, _Recomputation(function, ambient, frame))
