"""The modules that are running, read from the call stack. Hooks on them would cost more, and change the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from ..arrays.torch_internals import MODULE_CALL

Value = TypeVar("Value")


def called_by(modules: Sequence[Any], function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function as if these modules were running, and no others."""
    return function(*arguments, **keywords)


_CALLED_BY = called_by.__code__


def innermost(frame: FrameType | None, by_id: Mapping[int, Value]) -> Value | None:
    """`first_of(running_modules(frame), by_id)` without the generators, as every product of a model asks."""
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            if (value := by_id.get(id(frame.f_locals["self"]))) is not None:
                return value
        elif code is _CALLED_BY:
            return first_of(frame.f_locals["modules"], by_id)
        frame = frame.f_back
    return None


def first_of(modules: Iterable[Any], by_id: Mapping[int, Value]) -> Value | None:
    return next((by_id[id(module)] for module in modules if id(module) in by_id), None)


def running_modules(frame: FrameType | None) -> Iterator[Any]:
    """Innermost first."""
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            yield frame.f_locals["self"]
        elif code is _CALLED_BY:
            yield from frame.f_locals["modules"]
            return
        frame = frame.f_back


# Gives the path of the running module in a block's model, if there is one. The hooks put the real one here.
running_path: Callable[[], str | None] = lambda: None  # noqa: E731


def renamed(op: Any, within: str | None) -> Any:
    """Layers share a graph, whose ops are those of the layer at `within`. This is the running layer's."""
    return path + op.removeprefix(within) if within and isinstance(op, str) and (path := running_path()) else op
