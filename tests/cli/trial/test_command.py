"""The runs and the advice, with programs that use no GPU. test_programs.py has the verdicts."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from precision_select.cli import main
from precision_select.cli.trial import command, runs, summary
from precision_select.cli.trial.runs import _seconds_covered

from ...support import ROOT

# It stands in for a program that we speed up or spoil.
WAY = """
import json, os, sys, time
way = json.loads(os.environ["_PRECISION_SELECT_TRIAL"])["way"]
"""


@pytest.fixture
def any_time_will_do(monkeypatch):
    monkeypatch.setattr(runs, "_LEAST_GAIN", 0)
    monkeypatch.setattr(runs, "_LEAST_SAVED_SECONDS", -600)


def test_the_plain_run_is_last_and_fast_needs_a_verdict(trial, tmp_path, any_time_will_do):
    (tmp_path / "secrets.py").write_text("answer = 2.5")
    data = trial(WAY + 'import secrets\nprint(way, sys.argv[1:], file=open("runs", "a"))', arguments=["--json", "a b"])
    assert (tmp_path / "runs").read_text().splitlines() == [
        f"{way} ['--json', 'a b']" for way in ("control", "default", "fast", "plain")
    ]
    assert "four times" in trial.err.splitlines()[0] and "run 4 of 4: plain" in trial.err
    assert [way["within"] for way in data["ways"]] == [None] * 3 and "does NOT vouch" in trial.out
    assert trial.out.splitlines()[-1] == "Use: precision-select run script.py --json 'a b'"


@pytest.mark.parametrize(
    ("seconds", "within", "best"),
    [
        ((10, 5, 2), (True, True), "fast"),
        ((10, 5, 4.9), (True, True), "default"),
        ((10, 9.5, 2), (True, False), None),
        ((10, 5, 2), (False, True), "fast"),
        ((10, 5, 2), (None, None), "default"),
        ((0.2, 0.15, 0.15), (True, True), None),
    ],
)
def test_which_way_is_recommended(seconds, within, best):
    rows = zip(("plain", "default", "fast"), seconds, (None, *within), strict=True)
    ways = [{"way": way, "seconds": time, "within": passes, "failure": None} for way, time, passes in rows]
    assert command._best(ways) == best


@pytest.mark.parametrize(
    ("plain", "fast", "failure", "is_blamed"),
    [(10, 2, None, True), (10, 10, "exit status 1", True), (10, 9.5, None, False), (0.2, 0.15, None, False)],
)
def test_the_answers_are_blamed_only_where_they_cost_a_gain(plain, fast, failure, is_blamed):
    ways = [{"seconds": plain, "failure": None}] * 2 + [{"seconds": fast, "failure": failure}]
    data = {"gpu": None, "no_gpu": None, "command": None, "places": [], "program": ["job.py"], "ways": ways}
    assert ("answers that are known to hold" in next(summary._advice(data))) == is_blamed


def test_without_a_gain_it_says_where_the_time_went(trial, monkeypatch):
    monkeypatch.setattr(runs, "_LEAST_GAIN", 100)
    data = trial("import threading\nthreading.Event().wait(1)\nassert threading.active_count() == 1")
    assert "no gain" in trial.out and "not compared" in trial.out and data["command"] is None
    assert "script.py:2, in threading's wait" in [place["place"] for place in data["places"]]


def test_a_crash_is_a_row_and_is_shown_as_text(trial, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as on Windows
    data = trial(
        WAY + 'open("result", "w").write(way)\nprint("\u03bb")\nif way == "fast": sys.exit("no \\x1b[2J \u03bb")'
    )
    assert [way["failure"] for way in data["ways"]] == [None, None, "exit status 1: no \x1b[2J \u03bb"]
    assert trial.out.count("FAILS") == 1 and "\x1b" not in trial.out and (tmp_path / "result").read_text() == "plain"


def test_a_run_that_never_ends_is_stopped(trial, monkeypatch):
    monkeypatch.setattr(command, "_SPARE_SECONDS", 3)
    monkeypatch.setattr(command, "_MOST_TIMES_EARLIER", 0)
    assert trial(WAY + 'time.sleep(600 * (way == "fast"))')["ways"][2]["failure"].startswith("stopped after")


def test_a_program_that_fails_by_itself_runs_once(trial, tmp_path):
    trial("1 / 0")
    assert (trial.status, trial.out) == (1, "") and "ZeroDivisionError" in trial.err and "run 2" not in trial.err
    assert "fails without us" in trial.err and not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('os.mkdir("results")', "only because an earlier one left"),
        ('assert not os.path.exists("results")\nos.mkdir("results")', "may have left something"),
    ],
)
def test_a_folder_that_an_earlier_run_left_is_not_the_programs_fault(trial, code, message):
    trial(WAY + code)
    assert trial.status == 1 and message in trial.err and "fails without us" not in trial.err
    assert "may be the control run's" in trial.err


def test_each_process_has_a_seed_of_its_own_that_is_the_same_in_every_run(trial, tmp_path):
    code = """
import multiprocessing, numpy, random, subprocess, sys

def draw(name):
    print(name, random.random(), numpy.random.rand(), file=open("draws", "a"))

if __name__ == "__main__":
    draw("main")
    for method in () if sys.argv[1:] else ("spawn", "spawn", multiprocessing.get_all_start_methods()[0]):
        (worker := multiprocessing.get_context(method).Process(target=draw, args=[method])).start()
        worker.join()
    sys.argv[1:] or subprocess.run([sys.executable, __file__, "again"])
"""
    trial(code)
    draws = (tmp_path / "draws").read_text().splitlines()
    assert draws == draws[:5] * 4 and len({word for line in draws for word in line.split()[1:]}) == 10


def test_compiling_is_not_counted(trial):
    code = """
if way == "default":
    from precision_select.device.waiting import side_by_side
    with side_by_side([lambda: time.sleep(1)] * 2):
        pass
"""
    plain, default, fast = trial(WAY + code)["ways"]
    assert default["compiling_seconds"] > 0.9 and plain["compiling_seconds"] == fast["compiling_seconds"] == 0
    assert "compiling our kernels took" in trial.out


def test_the_waits_of_workers_overlap():
    assert _seconds_covered([(5, 7), (1, 3), (2, 2.5), (2, 4)]) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "trial needs a script"),
        (["no.py"], "No such file"),
        (["--tolerance", "nan", "-m", "json"], "--tolerance must"),
    ],
)
def test_bad_commands(capsys, arguments, message):
    assert main(["trial", *arguments]) == 2 and message in capsys.readouterr().err


def test_each_run_reads_the_same_input(tmp_path):
    (tmp_path / "input.json").write_text("[1.5, 2.5]")
    with open(tmp_path / "input.json") as given:
        code = "print(input(), file=open('read', 'a'))"
        arguments = sys.executable, "-m", "precision_select", "trial", "python", "-c", code
        subprocess.run(arguments, stdin=given, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    assert (tmp_path / "read").read_text() == "[1.5, 2.5]\n" * 4


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_ctrl_c_ends_the_program_and_its_workers(tmp_path, sent):
    (tmp_path / "script.py").write_text(f"""
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork():
    open({str(tmp_path / "started")!r}, "w")
time.sleep(600)
""")
    arguments = sys.executable, "-m", "precision_select", "trial", tmp_path / "script.py"
    # A shell starts a job in the background with Ctrl-C ignored, and children inherit that.
    trial = psutil.Popen(
        arguments, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while not (tmp_path / "started").exists() and trial.poll() is None:
        time.sleep(0.05)
    children = trial.children(recursive=True)
    trial.send_signal(sent)
    told = trial.communicate()[1].decode()
    assert "Traceback" not in told and "unfinished control run's" in told
    assert trial.returncode == 130 and len(children) == 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 2)[1])
