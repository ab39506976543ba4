"""Where a program's time goes, for `trial`: its main thread's stack, looked at fifty times a second.

It is loaded before our package, and imports none of that.
"""

import _thread
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import FrameType

PLACES_VARIABLE = "_PRECISION_SELECT_PLACES"  # it names the file that gets the seconds of each place
STARTING = "starting, importing and ending"
_PERIOD_SECONDS = 0.02


def start_sampling(path: str, is_installed: Callable[[str], bool]) -> Callable[[], None]:
    """Calling the result ends it, and writes the file."""
    seconds: dict[str, float] = defaultdict(float)
    main, process, running = _thread.get_ident(), os.getpid(), _thread.allocate_lock()

    def sample() -> None:
        last = time.perf_counter()
        while not running.acquire(timeout=_PERIOD_SECONDS):
            now = time.perf_counter()
            seconds[_place_of(sys._current_frames().get(main), is_installed)] += now - last
            last = now

    def finish() -> None:
        if os.getpid() == process:  # and not a forked child
            running.release()
            Path(path).write_text(json.dumps(dict(seconds)), encoding="ascii")

    is_installed("")  # its first call imports, which the thread must not be doing when the program forks
    running.acquire()
    _thread.start_new_thread(sample, ())  # a `threading.Thread` would be among those that the program counts or joins
    return finish


def _place_of(frame: FrameType | None, is_installed: Callable[[str], bool]) -> str:
    """The innermost line of the user's own code, and the function of another package that it has called."""
    line = called = innermost = None
    while frame:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_filename.startswith("<frozen importlib") and (called or not line):
            return STARTING
        if not (line or module.startswith("precision_select.") or module in ("runpy", "site", "sitecustomize")):
            if is_installed(code.co_filename):
                called = f"{module.partition('.')[0]}'s {code.co_name}"
                innermost = innermost or f"in {called}"
            else:
                line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return (f"{line}, in {called}" if called else line) if line else innermost or STARTING
