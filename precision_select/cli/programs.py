"""From what a user types after `run` or `trial` to the command that starts the program, and back to their shell."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from ..errors import BadValueError

# Under these, Python would not import the `sitecustomize` through which a program joins the run.
_ISOLATING = ("-I", "-E", "-S")
_OF_PYTHON = (".py", ".pyw", ".pyc", ".pyz", ".zip")


def command_for(program: Sequence[str], subcommand: str) -> list[str]:
    """`program` is a script, `-m` and a module, `python` and its arguments, or a command such as `torchrun`."""
    python = [sys.executable, *_interpreter_options()]
    if list(program) in ([], ["-m"]):
        wanted = "a script, -m and a module, or a command"
        raise BadValueError(f"{subcommand} needs {wanted} (see precision-select {subcommand} --help)")
    first, *arguments = program
    path = Path(first)
    if first.startswith("-m") and not path.exists():
        return [*python, *program]
    if re.fullmatch(r"python[\d.]*t?(\.exe)?", path.name, re.IGNORECASE):
        _refuse_isolation(arguments)
        # The bare name means the Python that has our package, whether or not its environment is activated.
        own = ("python", "python3", "python{}.{}".format(*sys.version_info))
        return [*(python if first.lower().removesuffix(".exe") in own else [_found(first)]), *arguments]
    if path.suffix in _OF_PYTHON or (path / "__main__.py").exists() or (path.exists() and _is_script(path)):
        path.stat()
        return [*python, *["--"] * first.startswith("-"), *program]
    return [_found(first), *arguments]


def _is_script(path: Path) -> bool:
    """Whether it is for Python to run, and not a shell's script, a binary or a folder."""
    if not (path.is_file() and os.access(path, os.X_OK)):
        return not path.is_dir()
    with path.open("rb") as file:
        start = file.readline(256)
    return b"python" in start if start.startswith(b"#!") else not start.startswith((b"\x7fELF", b"MZ"))


def _found(name: str) -> str:
    """Console scripts that are installed beside us come first."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(name, path=folders) or shutil.which(os.path.join(os.curdir, name)):
        return found
    raise BadValueError(f"{name}: No such file, and no such command")


def _refuse_isolation(arguments: Sequence[str]) -> None:
    for word in arguments:
        if not word.startswith("-") or word[:2] in ("-m", "-c"):
            return
        if re.fullmatch(r"-[bBdiOPqRsuvx]*[IES][a-zA-Z]*", word):
            raise BadValueError(f"a Python that is started with {word} cannot join the run; leave that option out")


def _interpreter_options() -> list[str]:
    """This interpreter's, but for the isolating ones."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    options += ["-s", "-P"] * sys.flags.isolated + ["-u"] * getattr(sys.stdout, "write_through", False)
    return [option for option in options if option not in _ISOLATING]


def for_the_shell(words: Sequence[str]) -> str:
    """On Windows it suits cmd and PowerShell, unless the shell is a POSIX one such as Git's."""
    if sys.platform != "win32" or os.environ.get("SHELL"):
        return shlex.join(words)

    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w.:/\\=+-]+", word):
            return word
        return '"' + re.sub(r'(\\*)("|$)', lambda found: found[1] * 2 + found[2] * 2, word) + '"'

    return " ".join(map(quoted, words))
