"""`precision-select run` beside `python`, and `%load_ext precision_select`."""

import json
import os
import py_compile
import sys

import pytest

from precision_select.cli import main

from ..conftest import has_gpu
from ..support import ROOT, run_python

RUN = ("-m", "precision_select", "run")


LOOKS_AROUND = """
import atexit, pickle, sys, threading, time
import __main__
class Own: ...
print(sys.argv, sys.path, vars(__main__) is globals(), sorted(globals()), type(__builtins__), type(__loader__).__name__)
print(__name__, __file__, __package__, __cached__, __spec__ and __spec__.name)
print({"cupy", "torch", "numpy"} & set(sys.modules))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))), sys.argv))
threading.Thread(target=lambda: (time.sleep(0.1), print(sys.modules["__main__"].Own))).start()
"""


@pytest.mark.parametrize(
    "command",
    [
        ["folder/script.py", "--json", "-m", "--report", "--", "-h", "a b"],
        ["./link.py"],
        ["script.pyc"],
        ["folder"],
        ["-m", "folder.script", "--version"],
        ["-mfolder"],
    ],
)
def test_the_program_sees_what_python_would_show_it(python, tmp_path, command):
    for name in ("script", "__main__"):
        python.write(f"folder/{name}.py", LOOKS_AROUND)
    (tmp_path / "link.py").symlink_to("folder/script.py")
    py_compile.compile(tmp_path / "link.py", tmp_path / "script.pyc")
    theirs, ours = python(*command), python(*RUN, *command)
    assert theirs.stdout.count("\n") == 5 and ours.says_no_gpu is not has_gpu()
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, theirs.stdout, "")


ENDINGS = {
    "an exception": "def f():\n    try: 1 / 0\n    except Exception as e: raise OSError(2, 'gone') from e\nf()",
    "a syntax error": "def f(:",
    "a status": "raise SystemExit(7)",
    "a message": "import sys; sys.exit('stop')",
    "an interrupt": "raise KeyboardInterrupt",
    "its own hook": "import sys, traceback\nsys.excepthook = lambda *e: print(len(traceback.extract_tb(e[2])))\n1 / 0",
    "a module that hides one of ours": "import secrets; raise SystemExit(secrets.KEY)",
    "Notepad's bytes": b"\xef\xbb\xbfprint('\xc3\xa9')\r\n1 / 0\r\n",
    "an encoding": b"# coding: latin-1\nprint(ascii('\xe9'))",
    "an error in PyTorch": "import torch\ntorch.ones(2, 3) @ torch.ones(2, 3)",
}


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]])
@pytest.mark.slow
def test_tracebacks_and_exit_status_are_pythons(python, name, command):
    if "PyTorch" in name:
        pytest.importorskip("torch")
    python.write("script.py", ENDINGS[name])
    python.write("secrets.py", "KEY = 5")
    theirs, ours = python(*command), python(*RUN, *command)
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


@pytest.mark.slow
def test_a_recording_adds_no_frame_to_a_traceback(python):
    pytest.importorskip("torch")
    python.write("script.py", ENDINGS["an error in PyTorch"])
    assert python(*RUN, "--report", "script.py").stderr == python("script.py").stderr + "No product was recorded.\n"


def test_the_report_comes_last_also_after_an_exception(python, tmp_path):
    python.write(
        "script.py",
        """
        import atexit, os, sys, numpy, precision_select as ps
        a = numpy.ones((8, 8), "f")
        if os.fork() == 0:
            sys.exit()
        os.wait(), os.chdir("/")
        atexit.register(ps.matmul, a, a, op="at exit")
        ps.matmul(a, a)
        raise ValueError("late")
        """,
    )
    options = "--report", "--measure", "--json", "found.json", "--gpu=RTX 4090"
    done = python("-Wignore", *RUN, *options, "script.py", PRECISION_SELECT="script.<module>:*=bf16,typo=f32")
    before, _, report = done.stderr.partition("ValueError: late\n")
    assert done.returncode == 1 and not done.stdout and before.startswith("Traceback")
    assert report.startswith("2 products on the host, as if on NVIDIA GeForce RTX 4090") and "nothing: typo" in report
    data = json.loads((tmp_path / "found.json").read_text())
    assert (data["version"], data["measured"], data["unmatched"]) == (1, True, ["typo"])
    found = {row["op"] or row["site"]: (row["precision"], row["error"]) for row in data["rows"]}
    assert found == {"__main__.<module>:8": ("bf16_f32", 0), "at exit": ("f32_f32", 0)}


WORKERS = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import torch

def is_lowered(_=None):
    return bool((torch.full((4, 4), 1 + 2.0**-12) @ torch.eye(4) == 1).all())

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.apply(is_lowered), is_lowered(), ThreadPoolExecutor().submit(is_lowered).result())
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_it_holds_in_threads_and_workers(python, method):
    pytest.importorskip("torch")
    python.write("script.py", WORKERS)
    done = python(*RUN, "--gpu", "h100", "script.py", method, PRECISION_SELECT="__main__.is_lowered:*=bf16")
    assert done.stdout.split() == ["True"] * 3 and not done.stderr, done.stderr


def test_a_worker_finds_the_policy_file_from_another_folder(python):
    python.write("policy.txt", "tf32")
    worker = "import precision_select as ps; print(ps.select(*[ps.Spec((99, 99), 'f32')] * 2, gpu='h100').precision)"
    python.write("script.py", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}], cwd='/')")
    assert python(*RUN, "script.py", PRECISION_SELECT="@policy.txt").stdout == "tf32_f32\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_finds_the_scripts_functions_and_ends_quietly(python, method):
    python.write(
        "script.py",
        """
        import multiprocessing, sys
        def twice(x): return 2 * x
        if __name__ == "__main__":
            pool = multiprocessing.get_context(sys.argv[1]).Pool(1)
            print(pool.apply_async(twice, [21]).get(60))
            pool.close(), pool.join()
        """,
    )
    done = python("-Wignore", *RUN, "script.py", method)
    assert (done.stdout, done.stderr) == ("42\n", "")


@pytest.mark.slow
def test_the_program_may_import_pytorch_through_us(python):
    pytest.importorskip("torch")
    python.write(
        "script.py", "from precision_select.torch import convert; import torch; print(type(torch.mm).__name__)"
    )
    assert (done := python(*RUN, "script.py")).stdout == "Replacement\n", done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "needs a script"),
        (["run", "-m"], "needs a script"),
        (["run", "missing.py"], "missing.py: No such file"),
        (["run", "--json", "~no_such_user/report.json", __file__], "No such file"),
        (["run", "--quick", "script.py"], "unrecognized arguments: --quick"),
        (["run", "--gpu", "RTX 9", "script.py"], "--gpu must be"),
        (["--gpu", "RTX 9", "run", "script.py"], "--gpu must be"),
        (["--json", "run", "script.py"], "--json goes after run"),
        (["run", "--json", "script.py", "script.py"], "such as report.json"),
        (["run", "--json", "nowhere/found.json", "script.py"], "nowhere/found.json: No such file"),
    ],
)
def test_bad_arguments_stop_it_before_the_program_starts(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("print('started')")
    assert main(arguments) == 2 and (printed := capsys.readouterr()).out == "" and message in printed.err


def test_so_does_a_bad_policy_file(python):
    python.write("script.py", "print('started')")
    python.write("policy.txt", b"\xef\xbb\xbff32\r\n\r\nsolver=fp4\r\n")
    done = python(*RUN, "script.py", PRECISION_SELECT="@policy.txt")
    assert (done.returncode, done.stdout) == (2, "") and "line 3 of policy.txt" in done.stderr


def test_a_hidden_gpu_is_none(emulate, tmp_path, monkeypatch, capsys):
    emulate()
    (script := tmp_path / "script.py").touch()
    for visible, is_told in (("0", False), ("", True)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert main(["run", str(script)]) == 0 and ("no GPU" in capsys.readouterr().err) is is_told


def test_called_as_a_function_it_leaves_the_process_as_it_was(tmp_path, capfd):
    (tmp_path / "script.py").write_text("print('started')")
    before = sys.argv[:], sys.path[:], sys.meta_path[:], dict(os.environ)
    assert main(["run", "--report", str(tmp_path / "script.py")]) == 0
    assert (sys.argv, sys.path, sys.meta_path, os.environ) == before
    assert (printed := capfd.readouterr()).out == "started\n" and printed.err.endswith("No product was recorded.\n")


def test_a_script_can_set_numpys_threads(python):
    pytest.importorskip("threadpoolctl")
    code = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import numpy, precision_select, threadpoolctl
        print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
        """
    python.write("script.py", code)
    assert python(*RUN, "script.py", OMP_NUM_THREADS="2").stdout == "{1}\n"


def test_the_interpreters_options_are_kept(python):
    python.write("script.py", "import sys; print(__debug__, sys.warnoptions, sys._xoptions, sys.stdout.write_through)")
    options = "-O", "-u", "-Wignore", "-Xutf8"
    assert python(*options, *RUN, "script.py").stdout == python(*options, "script.py").stdout != ""


STARTS_A_CHILD = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'child/child.py']))"


def test_a_child_may_clear_its_environment(python):
    pytest.importorskip("torch")
    python.write("script.py", STARTS_A_CHILD)
    python.write("child/child.py", "import os; os.environ.clear(); import torch; print(type(torch.mm).__name__)")
    assert (done := python(*RUN, "script.py")).stdout == "Replacement\n", done.stderr


@pytest.mark.parametrize("first", ["torch", "precision_select"])
def test_a_child_with_another_release_runs_as_it_would(python, first):
    python.write("script.py", STARTS_A_CHILD)
    python.write("child/child.py", f"import {first}, torch, precision_select; print(precision_select.__version__)")
    python.write("child/torch.py", "")
    python.write("child/precision_select/__init__.py", "__version__ = 'another'")
    done = python(*RUN, "script.py")
    assert (done.returncode, done.stdout) == (0, "another\n") and done.stderr.endswith("is another release\n")


def test_load_ext():
    pytest.importorskip("IPython"), pytest.importorskip("torch")
    code = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell()
shell.run_cell('''
import precision_select as ps, torch
from concurrent.futures import ThreadPoolExecutor
from torch import matmul
pool = ThreadPoolExecutor(1)
@ps.override("bf16")
def is_lowered():
    return bool((matmul(torch.full((4, 4), 1 + 2.0**-12), torch.eye(4)) == 1).all())
assert pool.submit(ps.accelerate()(is_lowered)).result()
''').raise_error()
for magic in ("pass", "%load_ext precision_select", "%reload_ext precision_select", "%unload_ext precision_select"):
    shell.run_cell(magic).raise_error()
    shell.run_cell("print(is_lowered(), pool.submit(is_lowered).result())").raise_error()
"""
    assert run_python(code).split() == ["False"] * 2 + ["True"] * 4 + ["False"] * 2


@pytest.mark.slow
def test_it_holds_in_the_python_processes_that_the_program_starts(python, tmp_path):
    pytest.importorskip("torch")
    python.write("own/sitecustomize.py", "import sys; sys.has_own = True")
    python.write(
        "child.py",
        """
        import sys
        print("precision_select" in sys.modules, sys.has_own, any("startup" in entry for entry in sys.path))
        import torch
        x = torch.full((2048, 2048), 1 + 2.0**-12)
        print(float(torch.nn.functional.linear(torch.eye(2048), x)[0, 0]))
        """,
    )
    python.write("script.py", "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])")
    path = os.pathsep.join([str(ROOT), str(tmp_path / "own"), os.environ.get("PYTHONPATH", "")])
    for options, expected in (((), 1 + 2.0**-12), (("--fast",), 1.0)):
        done = python(*RUN, *options, "--gpu", "h100", "script.py", PYTHONPATH=path)
        assert done.stdout.split() == ["False", "True", "False", str(expected)], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("compiles", ["", "compiled"])
def test_it_names_products_by_their_modules(python, tmp_path, compiles):
    pytest.importorskip("torch")
    python.write(
        "script.py",
        """
        import sys, torch
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.router, self.down = (torch.nn.Linear(2048, 2048) for _ in range(3))
            def forward(self, x):
                x = self.router(self.up(x))
                return self.down(x)
        model = torch.compile(Model(), backend="aot_eager") if sys.argv[1] else Model()
        with torch.no_grad():
            model(torch.ones(4096, 2048))
        """,
    )

    def ran(*options, **variables):
        done = python(*RUN, *options, "--gpu", "h100", "--json", "found.json", "script.py", compiles, **variables)
        assert done.returncode == 0, done.stderr
        return {row["op"]: row["precision"] for row in json.loads((tmp_path / "found.json").read_text())["rows"]}

    assert ran().items() >= {"up": "split_f32", "down": "split_f32"}.items()
    found = ran("--fast", PRECISION_SELECT="script.forward:9=f16_f32")
    assert (found["up"], found.get("router", "f32_f32"), found["down"]) == ("bf16_f32", "f32_f32", "f16_f32")


def test_joining_does_not_hold_up_an_import_on_another_thread(python):
    """Our package is imported as the program imports PyTorch, while another thread is within NumPy's import."""
    pytest.importorskip("torch")
    python.write(
        "script.py",
        """
        import faulthandler, sys, threading, time
        faulthandler.dump_traceback_later(60, exit=True)
        (thread := threading.Thread(target=__import__, args=["numpy"])).start()
        while "numpy" not in sys.modules:
            time.sleep(0)
        import torch
        thread.join()
        print("precision_select" in sys.modules)
        """,
    )
    assert python("-m", "precision_select", "run", "script.py").stdout == "True\n"
