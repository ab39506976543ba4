import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from precision_select.cli import main
from precision_select.cli.trial import command
from precision_select.cli.trial.runs import _seconds_covered

# It stands in for a program that we speed up or spoil.
WAY = """
import json, os, sys, time
terms = os.environ.get("_PRECISION_SELECT_RUN")
way = "plain" if not terms else "fast" if json.loads(terms)["fast"] else "default"
"""


@pytest.fixture
def trial(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(code, *options, arguments=(), no_gpu=None):
        monkeypatch.setattr(command, "lack_of_gpu", lambda: no_gpu)
        (tmp_path / "script.py").write_text(WAY + code)
        run.status = main(["trial", "--json", "out.json", *options, "script.py", *arguments])
        run.out, run.err = capfd.readouterr()
        return json.loads((tmp_path / "out.json").read_text()) if run.status == 0 else None

    return run


@pytest.fixture
def any_time_will_do(monkeypatch):
    monkeypatch.setattr(command, "_LEAST_GAIN", 0)
    monkeypatch.setattr(command, "_LEAST_SAVED_SECONDS", -600)


def test_it_runs_four_times_and_names_a_way_that_passes(trial, tmp_path, any_time_will_do):
    (tmp_path / "secrets.py").write_text("answers = dict(plain=2.5, default=2.5001, fast=2.6)")
    code = """
from secrets import answers
print(way, sys.argv[1:], file=open("runs", "a"))
print(f"first 1\\nnorm {answers[way]:.4f} in {time.time() % 1:.6f} s, process {os.getpid()}")
"""
    data = trial(code, arguments=["--json", "a b"])
    assert (tmp_path / "runs").read_text().splitlines() == [
        f"{way} ['--json', 'a b']" for way in ("plain", "plain", "default", "fast")
    ]
    assert "four times" in trial.err.splitlines()[0] and "run 4 of 4" in trial.err
    assert data["version"] == 1 and data["numbers"] == {
        "compared": 2,
        "varying": 1,
        "timings": 1,
        "under_floor": 0,
        "whole": 1,
    }
    assert [way["within"] for way in data["ways"]] == [None, True, False]
    assert data["ways"][2]["difference"] == pytest.approx(0.1 / 2.6) and "--fast: line 2: norm 2.6000" in trial.out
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
    assert command._best([{"way": way, "seconds": time, "within": passes} for way, time, passes in rows]) == best


def test_counters_alone_do_not_vouch_for_fast(trial, any_time_will_do):
    data = trial("import random\nprint('epoch 1 loss', random.random())")
    assert data["command"] == "precision-select run script.py" and "may NOT have been compared" in trial.out


def test_without_a_gain_it_says_where_the_time_went(trial, monkeypatch):
    monkeypatch.setattr(command, "_LEAST_GAIN", 100)
    data = trial("import threading\nthreading.Event().wait(1)\nprint(threading.active_count() * 1e-9)")
    assert "no gain" in trial.out and "NOT compared" in trial.out and data["command"] is None
    assert "script.py:6, in threading's wait" in [place["place"] for place in data["places"]]
    assert [way["failure"] or way["within"] for way in data["ways"]] == [None] * 3


def test_a_crash_is_a_row_and_output_is_shown_as_text(trial):
    code = 'if way == "fast": sys.exit("no \\x1b[2J luck")\nprint("\\x07", 1.5 if way == "plain" else "nan")'
    data = trial(code)
    assert [way["failure"] for way in data["ways"]] == [None, "nan in place of 1.5", "exit status 1: no \x1b[2J luck"]
    assert trial.out.count("FAILS") == 2 and not {"\x1b", "\x07"} & set(trial.out) and r"\x07" in trial.out


def test_a_run_that_never_ends_is_stopped(trial, monkeypatch):
    monkeypatch.setattr(command, "_SPARE_SECONDS", 1)
    assert trial('time.sleep(600 * (way == "fast"))')["ways"][2]["failure"].startswith("stopped after")


def test_if_the_plain_run_fails_that_is_the_error(trial, tmp_path):
    trial("1 / 0")
    assert (trial.status, trial.out) == (1, "") and "ZeroDivisionError" in trial.err and "run 2" not in trial.err
    assert not (tmp_path / "out.json").exists()


def test_compiling_is_not_counted(trial):
    code = """
if way == "default":
    from precision_select.backends.waiting import side_by_side
    with side_by_side([lambda: time.sleep(1)] * 2):
        pass
"""
    plain, default, fast = trial(code)["ways"]
    assert default["compiling_seconds"] > 0.9 and plain["compiling_seconds"] == fast["compiling_seconds"] == 0
    assert "compiling our kernels took" in trial.out


def test_the_waits_of_workers_overlap(tmp_path):
    (tmp_path / "waits").write_text("5 7\n1 3\n2 2.5\n2 4\n")
    assert _seconds_covered(tmp_path / "waits") == 5


@pytest.mark.slow
def test_a_card_is_imitated_and_gets_no_times(trial):
    pytest.importorskip("torch")
    code = "import torch\ntorch.manual_seed(0)\nx = torch.randn(2048, 2048)\nprint((x @ x.flip(0))[0, :4].tolist())"
    data = trial(code, "--gpu", "RTX 4090", "--tolerance", "1e-5", no_gpu="none")
    assert [(way["seconds"], way["gain"], way["within"]) for way in data["ways"][1:]] == [
        (None, None, True),
        (None, None, False),
    ]
    assert "imitating" in trial.out and "no gain" not in trial.out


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
        arguments = sys.executable, "-m", "precision_select", "trial", "-m", "json.tool"
        assert "Numbers compared: 2;" in subprocess.check_output(arguments, stdin=given, text=True)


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
    assert b"Traceback" not in trial.communicate()[1] and trial.returncode == 130 and len(children) == 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 2)[1])
