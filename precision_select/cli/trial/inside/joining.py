"""A process joins one run of a trial.

All four runs watch the values that leave the GPU, and take a fingerprint of the first caught call. The default and
`--fast` run in `run`'s block. The control's block only shakes what `--fast` would take, and the plain run's is there
only until it has the fingerprint.
"""

import contextlib
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ....accelerating.installation import Installation
from ....accelerating.libraries import COMPILER
from ....accelerating.patches import Patches
from ....accelerating.processes import join_run, leave_run
from ....accelerating.witnesses import awaiting_first, witnesses
from ....versions import lack_of
from ..records import Aside, Changed, Fingerprint, Note
from .shaking import run_shaken
from .takers import is_importing
from .watcher import Watcher

# For each module that a program may import, ours that knows its arrays.
_LIBRARIES = {"cupy": ".cupy_values", **dict.fromkeys(("torch", COMPILER, "safetensors.torch"), ".torch_values")}
_FINGERPRINT_VALUES = 4096
_MOST_CALLS_ON_THE_HOST = 1000  # the plain run's block costs each of them a little time
_held = contextlib.ExitStack()


def join_trial(trial: str, run: str, is_main: bool, began: float) -> None:
    """For startup/sitecustomize.py, with what its variables hold, and the time at which it began to import us."""
    terms = json.loads(trial)
    way, watcher = terms["way"], Watcher(Path(terms["folder"]), is_main, terms["is_imitated"])
    witness = _Witness(way, watcher)
    witnesses.append(witness)
    awaiting_first.append(witness)

    def start_clock(patches: Patches) -> None:
        nonlocal began
        began = time.time()

    def set_aside() -> None:
        """The other ways have to load our package and its hooks anyway."""
        if way == "plain":
            watcher.write(Aside(began, time.time()))

    def install(name: str, patches: Patches) -> None:
        if not lack_of("cupy" if name == "cupy" else "torch"):
            importlib.import_module(_LIBRARIES[name], __package__).install(patches, name, watcher)
        set_aside()

    set_aside()
    # When a library is imported, these three hear of it in this order.
    Installation(dict.fromkeys(_LIBRARIES, start_clock)).hold(_held)
    join_run(run, only_watches=way in ("control", "plain"))
    Installation({name: functools.partial(install, name) for name in _LIBRARIES}).hold(_held)
    set_aside()


class _Witness:
    def __init__(self, way: str, watcher: Watcher) -> None:
        self._way, self._watcher, self._calls, self._has_changed = way, watcher, 0, False

    def see_first(self, operands: Sequence[Any] | None) -> None:
        if is_importing(sys._getframe()):
            return
        self._calls += 1
        watched = [(library, x) for x in operands or () if (library := _library_of(x)).is_watched(x, self._watcher)]
        if operands is not None and not watched and self._calls < _MOST_CALLS_ON_THE_HOST:
            return
        try:
            awaiting_first.remove(self)
        except ValueError:  # another thread came first
            return
        if samples := list(filter(None, (library.sample(x, _FINGERPRINT_VALUES) for library, x in watched))):
            self._watcher.write(Fingerprint(samples))
        if self._way == "plain":
            began = time.time()
            leave_run()
            self._watcher.write(Aside(began, time.time()))

    def see_taken(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            self._watcher.write_last_takes()
            self._watcher.write(Changed(time.time()))

    def instead(self, original: Callable[..., Any], call: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        if self._way == "plain":
            return original(*arguments, **keywords)
        self.see_taken()
        return run_shaken(original, call, arguments, keywords, _library_of)

    def note(self, text: str) -> None:
        self._watcher.write(Note(text))


def _library_of(value: Any) -> Any:
    """Our module for the library that it is an array of. None if it is no array."""
    for name, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(name), kind, ())):
            return importlib.import_module(_LIBRARIES[name], __package__)
    return None
