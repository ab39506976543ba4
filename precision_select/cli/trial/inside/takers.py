"""Which call takes a value off the GPU, and from which line of the program."""

import dis
import enum
import os
from types import CodeType, FrameType
from typing import NamedTuple

from ....caches import KIB, Cache
from ....installed_code import is_installed
from ..records import Taker

_OURS = (__package__ or "").partition(".")[0] + "."
_BETWEEN = ("torch.", "cupy.", "cupyx.", "numpy.")
# These read values for their own use, such as counts of steps, shuffled indices and solvers' flags.
_FOR_THEMSELVES = (
    *(f"torch.{name}" for name in ("optim", "utils.data", "amp", "_tensor_str", "_dynamo", "_subclasses", "random")),
    *(f"cupy.{name}" for name in ("linalg", "random", "_manipulation", "_indexing", "_statistics", "_sorting")),
    *(f"cupyx.{name}" for name in ("lapack", "cusolver", "linalg", "scipy.linalg", "scipy.sparse.linalg")),
)


class _Code(enum.Enum):
    PROGRAM = enum.auto()
    INSTALLED = enum.auto()
    BETWEEN = enum.auto()  # an array library's, which only passes a value on
    PRIVATE = enum.auto()  # ours, or an array library's that keeps a value for itself


class _Call(NamedTuple):
    kind: _Code
    taker: Taker
    code: CodeType  # it is kept alive, so that no other code gets its id


_calls = Cache(KIB)


def taker_of(frame: FrameType | None, is_method: bool) -> Taker | None:
    """From the frame that called the array's method. None if the value does not reach the program."""
    innermost, is_direct = None, is_method
    while frame:
        if (call := _call_of(frame)).kind is _Code.PROGRAM:
            own, outer = call.taker, frame.f_back and _call_of(frame.f_back)
            caller = outer.taker if outer and outer.kind is _Code.PROGRAM else None
            place = " ".join(taker.place for taker in (caller, own, innermost) if taker)
            return Taker(own.line, place, 0 if is_direct else own.arguments, caller and caller.line)
        if call.kind is _Code.PRIVATE and innermost is None:
            return None
        if call.kind is _Code.INSTALLED:
            innermost = innermost or call.taker
        frame, is_direct = frame.f_back, False
    return innermost and innermost._replace(arguments=0)


def is_importing(frame: FrameType | None) -> bool:
    """Whether an installed package is being imported. What it computes then is none of the program's data."""
    while frame and not is_programs(frame):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def is_programs(frame: FrameType) -> bool:
    """Whether it runs the program's own code. Then the taker depends only on it and on the frame that called it."""
    return _call_of(frame).kind is _Code.PROGRAM


def _call_of(frame: FrameType) -> _Call:
    return _calls[id(frame.f_code), frame.f_lasti] or _new_call(frame)


def _new_call(frame: FrameType) -> _Call:
    code, module = frame.f_code, f"{frame.f_globals.get('__name__')}."
    if module.startswith((_OURS, *_FOR_THEMSELVES)):
        kind = _Code.PRIVATE
    elif module.startswith(_BETWEEN) or code.co_filename.startswith("<eval_with_key>"):  # the code of an FX graph
        kind = _Code.BETWEEN
    else:
        kind = _Code.INSTALLED if is_installed(code.co_filename) else _Code.PROGRAM
    # The instruction of one call changes as Python specializes it, but its position in the source does not.
    position, arguments = list(code.co_positions())[frame.f_lasti // 2], 0
    if kind is _Code.PROGRAM:
        calls = (x for x in dis.get_instructions(code) if x.opname in ("CALL", "CALL_KW") and x.positions == position)
        arguments = next((x.arg or 0 for x in calls), 0)
    line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
    taker = Taker(line, f"{os.path.basename(code.co_filename)} {code.co_name} {position}", arguments)
    call = _calls[id(code), frame.f_lasti] = _Call(kind, taker, code)
    return call
