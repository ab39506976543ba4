"""Waiting for kernels to compile, and telling a terminal and `precision-select trial` of such one-off waits."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from ..text import tell

# It names a file that gets the start and the end of each wait, by the clock that all processes share.
WAITS_VARIABLE = "_PRECISION_SELECT_WAITS"
_LOADING_SECONDS = 0.05  # kernels from CuPy's cache take less than this, and compiling any takes more
_PATIENCE_SECONDS = 0.25


@contextlib.contextmanager
def side_by_side(jobs: Sequence[Callable[[], None]]) -> Iterator[None]:
    """Each job runs in a thread of its own during the block, and the block's end waits for them all."""
    threads, began = [], time.time()
    with contextlib.suppress(RuntimeError):  # Python is ending or has no more threads, so the caller does the rest
        for job in jobs:
            # Started from autograd's thread it would be a daemon, and one that is compiling at exit aborts the process.
            (thread := threading.Thread(target=job, name="precision_select compiler", daemon=False)).start()
            threads.append(thread)
    yield
    idle_from = time.time()
    for thread in threads:
        thread.join(max(0, began + _PATIENCE_SECONDS - time.time()))
        if thread.is_alive():
            tell_a_terminal_once("compiling kernels for this GPU; they are kept for later runs")
            thread.join()
    if time.time() - idle_from > _LOADING_SECONDS:
        note_wait(idle_from)


def note_wait(start: float) -> None:
    """A wait that later runs will not have has just ended."""
    if path := os.environ.get(WAITS_VARIABLE):
        with contextlib.suppress(OSError), open(path, "a", encoding="ascii") as file:
            print(start, time.time(), file=file)


@functools.cache
def tell_a_terminal_once(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # a program may have closed or replaced the stream
        if sys.stderr.isatty():
            tell(text)
