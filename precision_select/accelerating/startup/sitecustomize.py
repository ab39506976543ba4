"""`precision-select run` puts this folder on PYTHONPATH, so the program and each Python that it starts run this file.

Nothing of ours is imported before the process imports CuPy, PyTorch or our package. So a program can still set NumPy's
variables, and a process that never uses a GPU is left as it would have been. A child may be another Python, with
another release of ours or with none.
"""

import atexit
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_OURS = "precision_select"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


class _Run:
    """It waits in `sys.meta_path` for one of those imports."""

    def __init__(self) -> None:
        # They are read now, as the process may clear its environment. Only the program itself gets the second.
        self._terms, self._of_main = os.environ["_PRECISION_SELECT_RUN"], os.environ.pop("_PRECISION_SELECT_MAIN", "")
        self._trial, self._prefix = map(os.environ.get, ("_PRECISION_SELECT_TRIAL", "_PRECISION_SELECT_PREFIX"))
        self._is_searching = False
        self._process, self._started = os.getpid(), time.perf_counter()
        self._hand_over: Callable[[], None] = lambda: None

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        if self._of_main:
            atexit.register(self._end)  # so it runs after the program's threads and exit handlers
        if self._trial:
            notices = _module_at(os.path.dirname(_FOLDER), "import_notices.py").ImportNotices
            _module_at(_FOLDER, "seeding.py").seed_generators(self._trial, bool(self._of_main), notices)
        if path := os.environ.pop("_PRECISION_SELECT_PLACES", None):
            sampling, installed = _module_at(_FOLDER, "sampling.py"), _module_at(_PACKAGE, "installed_code.py")
            atexit.register(sampling.start_sampling(path, installed.is_installed))

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        """Python holds a lock on all imports meanwhile. So this imports nothing, and leaves that to the loader."""
        if name not in ("cupy", "torch", _OURS) or self._is_searching or self not in sys.meta_path:
            return None
        self._is_searching = True
        try:
            spec = self._find_this_release() if name == _OURS else importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:  # a program may look for a package, and not import it
            load, execute = self._load if name == _OURS else self._load_library, spec.loader.exec_module
            spec.loader.exec_module = lambda module: load(execute, module)  # type: ignore[method-assign]
        elif name == _OURS:
            self._stop_waiting()
        return spec

    def _stop_waiting(self) -> None:
        # It is a new list, as the import that is under way would skip a finder if this one got shorter.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _find_this_release(self) -> "ModuleSpec | None":
        """Another release counts as this one if it is started in the same way."""
        is_same_python = self._prefix == sys.prefix
        found = None if self._of_main and is_same_python else importlib.util.find_spec(_OURS)
        if found is None or found.origin is None:  # it may have been run from a clone
            if self._of_main and not is_same_python:
                _tell(f"{sys.executable!r} does not have our package")
            return PathFinder.find_spec(_OURS, [os.path.dirname(_PACKAGE)]) if is_same_python else None
        theirs = os.path.join(os.path.dirname(found.origin), os.path.relpath(__file__, _PACKAGE))
        if os.path.isfile(theirs) and _content(theirs) == _content(__file__):
            return found
        _tell(f"{found.origin!r} is another release")
        return None

    def _load_library(self, execute: "Callable[[ModuleType], None]", module: ModuleType) -> None:
        execute(module)
        self._join()

    def _join(self) -> None:
        if not self.find_spec(_OURS):
            return
        try:
            importlib.import_module(_OURS)
        except ImportError as error:
            _tell(f"ours cannot be imported ({error!r})")

    def _load(self, execute: "Callable[[ModuleType], None]", module: ModuleType) -> None:
        del module.__spec__.loader.exec_module  # type: ignore[union-attr]
        self._stop_waiting()
        importlib.import_module("numpy")  # the program needs it anyway, so its time is not ours
        began = time.time()
        execute(module)
        if self._trial:
            joining = importlib.import_module(f"{_OURS}.cli.trial.inside.joining")
            joining.join_trial(self._trial, self._terms, bool(self._of_main), began)
        else:
            importlib.import_module(f"{_OURS}.accelerating.processes").join_run(self._terms)
        if self._of_main:
            running = importlib.import_module(f"{_OURS}.cli.running")
            self._hand_over = running.watch_program(self._of_main, self._started)

    def _end(self) -> None:
        if os.getpid() != self._process:  # a forked child
            return
        if self._of_main != "{}":  # a recording is wanted, even if it is empty
            self._join()
        self._hand_over()


def _tell(cause: str) -> None:
    if sys.stderr is not None:
        print(f"precision-select: process {os.getpid()} is not accelerated, as {cause}", file=sys.stderr)


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _module_at(folder: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{_OURS}.{file[:-3]}", os.path.join(folder, file))
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _run_hidden_one() -> None:
    """The installation may have a `sitecustomize` of its own."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    if "_PRECISION_SELECT_RUN" in os.environ:
        _Run().start()
    _run_hidden_one()
