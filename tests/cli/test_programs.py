"""What people type after `run`."""

import os
import sys

import pytest

from precision_select.cli import main, programs

JOB = """
import sys, precision_select
from precision_select.accelerating.active_blocks import current_block
print(bool(current_block()), sys.argv[1:])
"""


@pytest.mark.parametrize(
    "typed",
    [
        ["python", "job.py"],
        ["python3", "-u", "-W", "error", "job.py"],
        [sys.executable, "-m", "job"],
        ["python", "-c", JOB],
        ["--", "python", "job.py"],
    ],
)
def test_python_and_its_arguments(python, typed):
    python.write("job.py", JOB)
    assert python("-m", "precision_select", "run", *typed, "--fast", PATH="").stdout == "True ['--fast']\n"


@pytest.mark.skipif(os.name != "posix", reason="it has a shell's script")
def test_commands_and_scripts_of_a_shell(python, tmp_path):
    python.write("job.py", JOB)
    python.write("bin/launch", f'#!/bin/sh\nexec "{sys.executable}" job.py "$@"')
    python.write("launch/notes.txt", "A folder of that name is no program.")
    python.write("bare", "#!/no/such/python" + JOB)
    for name in ("bin/launch", "bare"):
        (tmp_path / name).chmod(0o755)
    for typed in ("launch", "bin/launch", "bare"):
        assert python("-m", "precision_select", "run", typed, "x", PATH=str(tmp_path / "bin")).stdout == "True ['x']\n"


def test_a_console_script_with_its_status_and_report(python):
    python.write(
        "test_job.py",
        "def test():\n    import precision_select as ps, numpy\n    assert not ps.matmul(*numpy.ones((2, 1, 1)))",
    )
    done = python("-m", "precision_select", "run", "--report", "pytest", "-q", "test_job.py")
    assert done.returncode == 1 and "1 failed" in done.stdout and "1 product on the host" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["torchrun", "--standalone", "--local-addr=127.0.0.1"], ["accelerate", "launch"]])
def test_the_launchers_of_pytorch(python, launcher):
    pytest.importorskip("accelerate")
    python.write("job.py", JOB)
    assert "True ['x']" in python("-m", "precision_select", "run", *launcher, "job.py", "x").stdout


@pytest.mark.parametrize(
    ("typed", "message"), [(["no-such-command"], "no such command"), (["python", "-uI", "job.py"], "-uI cannot join")]
)
def test_what_cannot_run(capsys, typed, message):
    assert main(["run", *typed]) == 2 and message in capsys.readouterr().err


def test_a_command_is_quoted_for_the_users_shell(monkeypatch):
    words = ["run", r"C:\jobs\a.py", "RTX 4090", "a&b", 'say "x"', "C:\\my folder\\", ""]
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delenv("SHELL", raising=False)
    assert programs.for_the_shell(words) == r'''run C:\jobs\a.py "RTX 4090" "a&b" "say ""x""" "C:\my folder\\" ""'''
    monkeypatch.setenv("SHELL", "/usr/bin/bash")
    assert programs.for_the_shell(words[2:4]) == "'RTX 4090' 'a&b'"
