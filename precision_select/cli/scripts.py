"""Running a script or a module as `python` would."""

import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType

from ..errors import PrecisionSelectError

OURS = (__package__ or "").partition(".")[0] + "."
_PASSING_ON = f"{OURS}accelerating.", f"{OURS}runtime.recording.recorders", f"{OURS}arrays.torch_internals"


def as_main(target: str, is_module: bool, arguments: list[str], held: contextlib.ExitStack) -> Callable[[], None]:
    """Until `held` is closed the process looks as `python` would have made it. Calling the result runs the program."""
    # A generator would not do: a forked worker drops its parent's exit handlers, and that would close it.
    held.callback(_restore, sys.argv, sys.path[:], sys.modules["__main__"])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, **{"__annotations__": {}} if sys.version_info < (3, 14) else {})
    path = os.path.join(os.getcwd(), target)
    is_folder = not is_module and pkgutil.get_importer(path) is not None  # or an archive
    first = os.getcwd() if is_module else path if is_folder else os.path.dirname(os.path.realpath(path))
    sys.argv = ["-m" if is_module else target, *arguments]
    if is_folder or not sys.flags.safe_path:
        sys.path[: not sys.flags.safe_path] = [first]
        _forget_modules_hidden_by(first)

    def run() -> None:
        try:
            if is_module or is_folder:
                # The interpreter's own way. `run_module` would take `__main__` away before threads and atexit ran.
                runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
            else:
                _run_file(path, main)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                _hide_our_frames(error)
            raise

    return run


def _restore(arguments: list[str], path: list[str], main: ModuleType) -> None:
    sys.argv, sys.path[:], sys.modules["__main__"] = arguments, path, main


def _run_file(path: str, main: ModuleType) -> None:
    machinery, is_compiled = importlib.machinery, path.endswith(".pyc")
    loader = (machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if is_compiled else compile(Path(path).read_bytes(), path, "exec")
    assert code is not None
    exec(code, vars(main))


def _forget_modules_hidden_by(folder: str) -> None:
    """The program's own `secrets.py` must be found, though we have imported the standard library's."""
    for _, name, _ in pkgutil.iter_modules([folder]):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.has_location and f"{name}." != OURS and not Path(spec.origin).is_relative_to(folder):
            for loaded in [other for other in sys.modules if other.partition(".")[0] == name]:
                del sys.modules[loaded]


def _hide_our_frames(error: BaseException) -> None:
    """The interpreter goes on to print it, and gives the exit status, as it would have."""
    frames, hook = _programs_frames(error), sys.excepthook

    def show(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, value, value.with_traceback(frames).__traceback__) if value is error else hook(
            kind, value, traceback
        )

    sys.excepthook = show


def _programs_frames(error: BaseException) -> TracebackType | None:
    """Without ours that started it, and without our hooks where they only passed a call on."""
    hidden = (__name__,) if isinstance(error, PrecisionSelectError) else (__name__, *_PASSING_ON)
    entries, entry = [], error.__traceback__
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(hidden):
            entries.append(entry)
        entry = entry.tb_next
    frames = None
    for entry in reversed(entries):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames
