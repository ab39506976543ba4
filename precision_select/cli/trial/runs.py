"""One run of the program in a fresh process."""

import contextlib
import json
import math
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...accelerating.startup.sampling import PLACES_VARIABLE
from ...device.waiting import WAITS_VARIABLE
from .pools import Watched, read_run

_GRACE_SECONDS = 2
_TAIL_BYTES = 4096
# Processes that do the same work differ by about this much.
_LEAST_GAIN, _LEAST_SAVED_SECONDS = 1.1, 0.1


class Run(NamedTuple):
    watched: Watched
    seconds: float  # without `compiling`, and without what only the trial made it do
    compiling: float
    failure: str | None
    last_errors: list[str]  # the end of its standard error
    places: dict[str, float]  # where its time went, in seconds


def is_faster(seconds: float, other_seconds: float) -> bool:
    return other_seconds >= max(_LEAST_GAIN * seconds, seconds + _LEAST_SAVED_SECONDS)


def place_in_input() -> int | None:
    """Where standard input stands, if it is a file. Only a file can be read once for each run."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(0).st_mode):
            return os.lseek(0, 0, os.SEEK_CUR)
    return None


def run_once(
    command: list[str], variables: dict[str, str], folder: Path, input_at: int | None, most_seconds: float | None
) -> Run:
    """`folder` is made for this run. The program's standard output is dropped."""
    folder.mkdir()
    errors, waits, places = (folder / name for name in ("errors", "waits", "places"))
    # One seed for hashes, so that sets have one order.
    variables = {"PYTHONHASHSEED": "0", **os.environ, **variables, "PYTHONIOENCODING": "utf-8:backslashreplace"}
    variables |= {WAITS_VARIABLE: str(waits), PLACES_VARIABLE: str(places)}
    if input_at is not None:
        os.lseek(0, input_at, os.SEEK_SET)
    with errors.open("wb") as file:
        start, given = time.perf_counter(), subprocess.DEVNULL if input_at is None else None
        # In a session of its own, it can be ended together with all that it has started.
        child = subprocess.Popen(
            command, stdin=given, stdout=subprocess.DEVNULL, stderr=file, env=variables, start_new_session=True
        )
        failure = _failure_of(child, most_seconds)
        seconds = time.perf_counter() - start
    watched, waited = read_run(folder), [tuple(map(float, line.split())) for line in _text(waits).splitlines()]
    seconds -= _seconds_covered([*waited, *watched.asides])
    return Run(watched, seconds, _seconds_covered(waited), failure, _last_lines(errors), _places(places))


def _failure_of(child: subprocess.Popen[bytes], most_seconds: float | None) -> str | None:
    # `wait` with a timeout would poll, and so add up to 50 ms to the time.
    (waiter := threading.Thread(target=child.wait, daemon=True)).start()
    try:
        waiter.join(most_seconds)
    finally:
        if is_stopped := child.returncode is None:
            _end(child)
    if is_stopped:
        return f"stopped after {most_seconds:.0f} s"
    if child.returncode < 0:
        return f"killed by signal {-child.returncode} ({signal.strsignal(-child.returncode)})"
    return f"exit status {child.returncode}" if child.returncode else None


def _end(child: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C would, and then by force."""
    if sys.platform == "win32":
        return child.kill()
    with contextlib.suppress(ProcessLookupError):
        try:
            os.killpg(child.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
        finally:
            os.killpg(child.pid, signal.SIGKILL)


def _seconds_covered(spans: Sequence[tuple[float, ...]]) -> float:
    """Each has a start and an end. Those of a program's workers may overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total


def _places(path: Path) -> dict[str, float]:
    return json.loads(_text(path) or "{}")


def _text(path: Path) -> str:
    return path.read_text(encoding="ascii") if path.exists() else ""


def _last_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return [line for line in file.read().decode(errors="backslashreplace").splitlines() if line.strip()]
