"""The four runs of a trial, and its outcome as data."""

import argparse
import contextlib
import json
import math
import re
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from ...accelerating.processes import lack_of_gpu, variables_of_run
from ...accelerating.startup.sampling import STARTING
from ...diagnostics.json_data import gpu_data
from ...errors import BadValueError, must_be
from ...hardware.catalogue import nearest_model
from ...hardware.gpu import Gpu
from ...text import printable, tell
from ..programs import for_the_shell
from ..rendering import show
from ..running import MAIN_VARIABLE, checked_command, write_json
from .answers import Answers, Finding, judged, repeats
from .records import TRIAL_VARIABLE
from .runs import Run, is_faster, place_in_input, run_once
from .summary import LABELS, summary

FORMAT = 2  # of the file that --json writes
_WAYS = {"default": [], "fast": ["--fast"]}
_ORDER = ("control", *_WAYS, "plain")  # the last one's files stay
# A solver may never converge in fewer bits. The seconds are for whatever a first run compiles.
_MOST_TIMES_EARLIER, _SPARE_SECONDS = 10, 120
_INTERRUPTED = 130
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception)\b")
_LEFT_BEHIND = re.compile(r"FileExistsError|already exists|File exists|is not empty", re.IGNORECASE)
# With `-m`, the user's own modules in the current folder could hide those that we need.
_LAUNCH = (
    f"import sys; sys.path[:] = [entry or {str(Path(__file__).parents[3])!r} for entry in sys.path]; "
    "from precision_select.cli import main; sys.exit(main())"
)


def trial(options: argparse.Namespace, program: list[str]) -> int:
    command, gpu, file = checked_command(options, program, "trial")
    if not 0 <= options.tolerance < math.inf:
        raise BadValueError(must_be("--tolerance", "a relative difference such as 1e-3", options.tolerance))
    no_gpu, card = lack_of_gpu(), ["--gpu", options.gpu] * bool(gpu)
    if program[0].startswith("-") and not program[0].startswith("-m"):  # a script whose name looks like an option
        program = ["--", *program]
    runs, is_imitated = dict[str, Run](), bool(gpu and no_gpu)
    tell(f"running {for_the_shell(program)} four times. Whatever it writes or sends, it will each time.")
    try:
        with contextlib.ExitStack() as stack:
            _end_as_on_ctrl_c(stack)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            _run_all(runs, command, [*card, *program], gpu, is_imitated, folder)
    except KeyboardInterrupt:
        tell(f"interrupted. {_whose_files(runs)}")
        return _INTERRUPTED
    if "plain" not in runs or runs["plain"].failure:
        return _tell_plain_failure(runs)
    control, plain = runs["control"], runs["plain"]
    is_repeated = repeats([run.watched for run in runs.values() if not run.failure])
    ways = [_way("plain", plain, Answers(None), None if is_imitated else plain.seconds)]
    for name in _WAYS:
        answers = _answers(runs[name], plain, control, is_repeated, options.tolerance)
        ways.append(_way(name, runs[name], answers, ways[0]["seconds"]))
    best = None if no_gpu else _best(ways)
    data = {
        "version": FORMAT,
        "program": program,
        "tolerance": options.tolerance,
        "gpu": gpu_data(gpu),
        "rates_from": gpu and nearest_model(gpu),
        "no_gpu": no_gpu,
        "repeats": is_repeated,
        "control_failure": _failure(control),
        "ways": ways,
        "command": best and for_the_shell(["precision-select", "run", *_WAYS[best], *card, *program]),
        "places": [] if is_imitated else _largest_places(runs["default"]),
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


def _run_all(
    runs: dict[str, Run], command: list[str], of_run: list[str], gpu: Gpu | None, is_imitated: bool, folder: Path
) -> None:
    """Each is added to `runs` as it ends. `of_run` is what `run` gets after its flags."""
    if (input_at := place_in_input()) is None:
        tell("it gets no input, as only a file can be read more than once")
    for number, name in enumerate(_ORDER, 1):
        tell(f"run {number} of {len(_ORDER)}: {LABELS[name]}")
        terms = {"way": name, "folder": str(folder / name), "is_imitated": is_imitated}
        variables, limit, started = {TRIAL_VARIABLE: json.dumps(terms)}, None, command
        if name in _WAYS:  # through `run` itself, so that its start is counted
            started = [sys.executable, "-c", _LAUNCH, "run", *_WAYS[name], *of_run]
            if not is_imitated and (earlier := [run.seconds for run in runs.values() if not run.failure]):
                limit = _MOST_TIMES_EARLIER * max(earlier) + _SPARE_SECONDS
        else:
            variables |= variables_of_run(gpu, True) if name == "control" else variables_of_run(None, False)
            variables[MAIN_VARIABLE] = "{}"
        runs[name] = run = run_once(started, variables, folder / name, input_at, limit)
        if name == "control" and run.failure and math.isinf(run.watched.changed_at):
            return  # nothing was shaken yet, so it was a plain run


def _whose_files(runs: dict[str, Run]) -> str:
    if len(runs) == len(_ORDER):
        return "The files that the program wrote are the plain run's."
    stopped, before = LABELS[_ORDER[len(runs)]], f", or the {LABELS[list(runs)[-1]]} run's" if runs else ""
    return f"The files that the program wrote are the unfinished {stopped} run's{before}, so don't rely on them."


def _tell_plain_failure(runs: dict[str, Run]) -> int:
    *earlier, (_, last) = runs.items()
    if sys.stderr is not None:
        sys.stderr.writelines(f"{printable(line)}\n" for line in last.last_errors)
    worked = [LABELS[name] for name, run in earlier if not run.failure]
    if earlier and _met_leftovers(last) and not _met_leftovers(runs["control"]):
        tell(
            "a later run failed only because an earlier one left that folder or file behind; the program is not at "
            "fault. For a trial it has to run again in the same place, as with exist_ok=True or a new name each time."
        )
    elif worked:
        tell(f"the plain run failed ({last.failure}) after others worked, so one may have left something in its way.")
    else:
        tell(f"the program fails without us ({last.failure}), so there is nothing to compare")
    if earlier:
        tell(f"the files that it wrote may be the {worked[-1] if worked else 'control'} run's, so don't rely on them.")
    return 1


def _met_leftovers(run: Run) -> bool:
    return bool(run.failure) and any(map(_LEFT_BEHIND.search, run.last_errors))


def _failure(run: Run) -> str | None:
    lines = [line for line in run.last_errors if _EXCEPTION.match(line)] or run.last_errors
    return run.failure and ": ".join([run.failure, *(line[:200] for line in lines[-1:])])


def _answers(run: Run, plain: Run, control: Run, is_repeated: bool | None, tolerance: float) -> Answers:
    if _met_leftovers(run):
        return Answers(None, "it failed only because an earlier run left a folder or a file behind")
    if run.failure:
        return Answers(False)
    if is_repeated is False:
        return Answers(None, "the program does not repeat")
    return judged(run.watched, plain.watched, None if control.failure else control.watched, tolerance)


def _way(name: str, run: Run, answers: Answers, plain_seconds: float | None) -> dict[str, Any]:
    noise = answers.worst_noise
    return {
        "way": name,
        "seconds": plain_seconds and run.seconds,
        "compiling_seconds": plain_seconds and run.compiling,
        "gain": None if run.failure else plain_seconds and plain_seconds / run.seconds,
        "within": answers.within,
        "failure": _failure(run),
        "doubt": answers.doubt,
        **_finding(answers.worst),
        "noise": noise and {**_finding(noise), "times_control": _plain_number(noise.times_control)},
        "pools": {"compared": answers.compared, "noise": answers.noise},
        "notes": list(run.watched.notes),
    }


def _finding(finding: Finding | None) -> dict[str, Any]:
    if finding is None:
        return dict.fromkeys(("difference", "line", "value", "plain_value"))
    difference, value, plain = map(_plain_number, finding.move[:3])
    return {"difference": difference, "line": finding.line, "value": value, "plain_value": plain}


def _plain_number(value: Any) -> Any:
    """What JSON has no number for becomes text."""
    if isinstance(value, complex):
        return f"{value:.9g}"
    return value if isinstance(value, str) or math.isfinite(value) else str(value)


def _best(ways: list[dict[str, Any]]) -> str | None:
    """`fast` has to have passed. The default keeps the program's accuracy, and so has only not to have failed."""
    best = ways[0]
    for way in ways[1:]:
        is_sound = way["within"] or (way["within"] is None and way["way"] == "default" and not way["failure"])
        if is_sound and is_faster(way["seconds"], best["seconds"]):
            best = way
    return None if best is ways[0] else best["way"]


def _largest_places(run: Run) -> list[dict[str, Any]]:
    if not run.places:
        return []
    whole = run.seconds + run.compiling
    seconds = {**run.places, STARTING: run.places.get(STARTING, 0) + max(0, whole - sum(run.places.values()))}
    largest = sorted(seconds.items(), key=lambda item: -item[1])[:5]
    return [{"place": place, "share": part / whole} for place, part in largest if part > 0.03 * whole]
