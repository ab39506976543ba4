"""A traceback of a program under `run` looks as it would without us."""

import sys
from types import TracebackType

from ..errors import PrecisionSelectError

_OURS = (__package__ or "").partition(".")[0]
_PASSING_ON = f"{_OURS}.accelerating.", f"{_OURS}.runtime.recording.recorders", f"{_OURS}.arrays.torch_internals"


def hide_our_frames() -> None:
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, PrecisionSelectError):
            traceback = error.with_traceback(_programs_frames(traceback)).__traceback__
        hook(kind, error, traceback)

    sys.excepthook = show


def _programs_frames(entry: TracebackType | None) -> TracebackType | None:
    """Without our hooks, where they only passed a call on."""
    entries = []
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
            entries.append(entry)
        entry = entry.tb_next
    frames = None
    for entry in reversed(entries):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames
