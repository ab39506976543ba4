"""`precision-select run`."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..accelerating.processes import say_if_no_gpu, variables_of_run
from ..diagnostics.record import Recording
from ..errors import BadValueError, must_be
from ..files import write_atomically
from ..hardware.catalogue import parse_gpu
from ..hardware.gpu import Gpu
from ..runtime.settings.snapshots import parse_settings, snapshot, variables_in
from ..text import tell
from .programs import command_for
from .tracebacks import hide_our_frames

MAIN_VARIABLE = "_PRECISION_SELECT_MAIN"  # startup/sitecustomize.py reads it
_WITH_VALUES = ("--json", "--gpu", "--scheduler", "--tolerance")


def split_off_program(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and those from the program on, which argparse must not see."""
    is_run, words = False, enumerate(arguments)
    for place, word in words:
        if is_run and word == "--":
            return arguments[:place], arguments[place + 1 :]
        if is_run and (word.startswith("-m") or not word.startswith("-")):
            return arguments[:place], arguments[place:]
        if word in _WITH_VALUES and (is_run or word != "--json"):
            next(words, None)
        elif not word.startswith("-") and not (is_run := word in ("run", "trial")):
            break
    return arguments, []


def run(options: argparse.Namespace, program: list[str], is_whole_process: bool) -> int:
    """The program gets a fresh interpreter, as this one has loaded NumPy, which reads its variables only once."""
    command, gpu, file = checked_command(options, program, "run")
    say_if_no_gpu()
    prints = options.report or (options.measure and not file)
    recording = {"measures": options.measure, "prints": prints, "file": file and str(file)} if prints or file else {}
    environment = {**os.environ, **variables_of_run(gpu, options.fast), MAIN_VARIABLE: json.dumps(recording)}
    if (rules := variables_in(snapshot()).get("PRECISION_SELECT", "")).startswith("@"):
        environment["PRECISION_SELECT"] = rules  # the path is absolute now, so it is found from any folder
    if is_whole_process and os.name == "posix":
        os.execve(command[0], command, environment)
    with subprocess.Popen(command, env=environment) as child:
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the program gets Ctrl-C too, and decides
                child.wait()
    return child.returncode


def watch_program(text: str, started: float) -> Callable[[], None]:
    """For startup/sitecustomize.py, in the program's own process. Calling the result hands over any recording."""
    hide_our_frames()
    if not (wanted := json.loads(text)):
        return lambda: None
    recording, stack = Recording(wanted["measures"]), contextlib.ExitStack()
    stack.callback(_hand_over, recording, wanted["prints"], wanted["file"] and Path(wanted["file"]))
    stack.enter_context(recording)
    recording._opened_at = started  # its share of the time counts from the program's start
    return stack.close


def checked_command(
    options: argparse.Namespace, program: list[str], command: str
) -> tuple[list[str], Gpu | None, Path | None]:
    """What `run` and `trial` share: the program's command, the card, and the file for JSON."""
    target = command_for(program, command)
    if options.json is True:
        raise BadValueError(f"--json goes after {command}, with the name of a file")
    gpu = None if options.gpu is None else parse_gpu(options.gpu, "--gpu")
    file = None if options.json_file is None else _writable(options.json_file)
    parse_settings(snapshot())
    return target, gpu, file


def _writable(name: str) -> Path:
    """The path is made absolute, as the program may change its folder."""
    path = Path(os.path.expanduser(name)).absolute()
    if path.suffix == ".py" or path.is_dir():
        raise BadValueError(must_be("the file after --json", "one to write, such as report.json", name))
    if path.exists() and not path.is_file():  # a pipe or a device
        return path
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from error
    return path.resolve()


def _hand_over(recording: Recording, prints: bool, file: Path | None) -> None:
    if prints and sys.stderr is not None and not sys.stderr.closed:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the program's own output comes first
            sys.stdout.flush()
        print(recording, file=sys.stderr, flush=True)
    if file:
        write_json(file, recording._data())


def write_json(file: Path, data: object) -> None:
    """A failure is told and not raised, as the program has run by now."""
    content = json.dumps(data, indent=2).encode() + b"\n"
    try:
        file.write_bytes(content) if file.exists() and not file.is_file() else write_atomically(file, content)
    except OSError as error:
        tell(f"{file} was not written: {error.strerror}")
