"""The four runs of a trial, and its outcome as data."""

import argparse
import contextlib
import dataclasses
import math
import shlex
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from ...accelerating.processes import lack_of_gpu
from ...accelerating.startup.sampling import STARTING
from ...diagnostics.json_data import gpu_data
from ...errors import BadValueError, must_be
from ...text import printable, tell
from ..rendering import show
from ..running import checked_command, write_json
from .answers import FLOOR, Answers, compare_outputs
from .runs import Run, place_in_input, run_once
from .summary import summary

FORMAT = 1  # of the file that --json writes
_WAYS = {"default": [], "fast": ["--fast"]}
# Processes that do the same work differ by about this much.
_LEAST_GAIN, _LEAST_SAVED_SECONDS = 1.1, 0.1
# A solver may never converge in fewer bits. The seconds are for whatever a first run compiles.
_MOST_TIMES_PLAIN, _SPARE_SECONDS = 10, 120
_INTERRUPTED = 130
# With `-m`, the user's own modules in the current folder could hide those that we need.
_LAUNCH = (
    f"import sys; sys.path[:] = [entry or {str(Path(__file__).parents[3])!r} for entry in sys.path]; "
    "from precision_select.cli import main; sys.exit(main())"
)


def trial(options: argparse.Namespace, program: list[str]) -> int:
    _, gpu, file = checked_command(options, program, "trial")
    if not 0 <= options.tolerance < math.inf:
        raise BadValueError(must_be("--tolerance", "a relative difference such as 1e-3", options.tolerance))
    no_gpu, card = lack_of_gpu(), ["--gpu", options.gpu] * bool(gpu)
    is_imitated = bool(gpu and no_gpu)
    if program[0].startswith("-") and not program[0].startswith("-m"):  # a script whose name looks like an option
        program = ["--", *program]
    try:
        with contextlib.ExitStack() as stack:
            _end_as_on_ctrl_c(stack)
            runs = _runs(program, card, is_imitated, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            if len(runs) <= 2:
                return _tell_plain_failure(runs[-1])
            outputs = [run.output for run in runs]
            counts, answers = compare_outputs(outputs[:2], outputs[2:], options.tolerance)
    except KeyboardInterrupt:
        tell("interrupted")
        return _INTERRUPTED
    plain, is_compared = min(runs[:2], key=lambda run: run.seconds), counts.compared > counts.under_floor
    ways = [
        _way(name, run, found, None if is_imitated else plain.seconds, is_compared)
        for name, run, found in zip(("plain", *_WAYS), (plain, *runs[2:]), (None, *answers), strict=True)
    ]
    best = None if no_gpu else _best(ways[:2] if counts.has_only_counters else ways)
    data = {
        "version": FORMAT,
        "program": program,
        "tolerance": options.tolerance,
        "floor": FLOOR,
        "gpu": gpu_data(gpu),
        "no_gpu": no_gpu,
        "numbers": dataclasses.asdict(counts),
        "ways": ways,
        "command": best and shlex.join(["precision-select", "run", *_WAYS[best], *card, *program]),
        "places": [] if is_imitated else _largest_places(runs[2]),
    }
    if file:
        write_json(file, data)
    show(map(printable, summary(data)))
    return 0


def _end_as_on_ctrl_c(held: contextlib.ExitStack) -> None:
    """The runs are in sessions of their own, so no signal reaches them but through us."""
    for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            held.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))


def _runs(program: list[str], card: list[str], is_imitated: bool, folder: Path) -> list[Run]:
    """All four, unless a plain one fails."""
    ours = {name: ["-c", _LAUNCH, "run", *flags, *card, *program] for name, flags in _WAYS.items()}
    commands, input_at = {"plain": program, "plain again": program, **ours}, place_in_input()
    how = f"four times{', with no input' * (input_at is None)}: plain twice, by default and with --fast"
    tell(f"running {shlex.join(program)} {how}. Whatever it writes or sends, it will each time.")
    runs: list[Run] = []
    for name, arguments in commands.items():
        tell(f"run {len(runs) + 1} of {len(commands)}: {name}")
        is_limited = name in ours and not is_imitated
        limit = _MOST_TIMES_PLAIN * runs[0].seconds + _SPARE_SECONDS if is_limited else None
        runs.append(run := run_once(arguments, folder / name, input_at, limit))
        if run.failure and name not in ours:
            break
    return runs


def _tell_plain_failure(run: Run) -> int:
    if sys.stderr is not None:
        sys.stderr.writelines(f"{printable(line)}\n" for line in run.last_errors)
    tell(f"the program fails without us ({run.failure}), so there is nothing to compare")
    return 1


def _way(
    name: str, run: Run, answers: Answers | None, plain_seconds: float | None, is_compared: bool
) -> dict[str, Any]:
    failure, largest, at = None, None, None
    if run.failure:
        failure = ": ".join([run.failure, *(line[:200] for line in run.last_errors[-1:])])
    elif answers:
        failure, largest = answers.failure, None if answers.failure else answers.largest
        at = answers.failed_at or (largest and largest.found)
    is_within = not failure and not (largest and largest.excess > 1)
    return {
        "way": name,
        "seconds": plain_seconds and run.seconds,
        "compiling_seconds": plain_seconds and run.compiling,
        "gain": None if run.failure else plain_seconds and plain_seconds / run.seconds,
        "within": None if answers is None or (is_within and not is_compared) else is_within,
        "failure": failure,
        "difference": largest.relative if largest else 0.0 if answers and is_compared and not failure else None,
        "plain_number": largest and largest.plain,
        "line": at and at.line,
        "text": at and at.in_context(),
    }


def _best(ways: list[dict[str, Any]]) -> str | None:
    """`fast` has to have passed. The default keeps the program's accuracy, and so has only not to have failed."""
    best = ways[0]
    for way in ways[1:]:
        is_sound = way["within"] or (way["within"] is None and way["way"] == "default")
        if is_sound and best["seconds"] >= max(_LEAST_GAIN * way["seconds"], way["seconds"] + _LEAST_SAVED_SECONDS):
            best = way
    return None if best is ways[0] else best["way"]


def _largest_places(run: Run) -> list[dict[str, Any]]:
    if not run.places:
        return []
    whole = run.seconds + run.compiling
    seconds = {**run.places, STARTING: run.places.get(STARTING, 0) + max(0, whole - sum(run.places.values()))}
    largest = sorted(seconds.items(), key=lambda item: -item[1])[:5]
    return [{"place": place, "share": part / whole} for place, part in largest if part > 0.03 * whole]
