"""The modules that are running, read from the call stack. Hooks on them would cost more, and change the model."""

from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from ..arrays.torch_internals import MODULE_CALL


def called_by(modules: Sequence[Any], function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function as if these modules were running, and no others."""
    return function(*arguments, **keywords)


_STAND_IN = called_by.__code__


def module_calls(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame
        frame = frame.f_back


def running_modules(frame: FrameType | None) -> Iterator[Any]:
    """Innermost first."""
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            yield frame.f_locals["self"]
        elif code is _STAND_IN:
            yield from frame.f_locals["modules"]
            return
        frame = frame.f_back
