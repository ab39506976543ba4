import importlib.metadata
import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main, plot
from precision_select.diagnostics import installation
from precision_select.diagnostics.compare import errors_against
from precision_select.runtime.recording import recorders

from ..emulator import blas, modules
from ..support import ROOT, limit, normal, on_gpu, run_python


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in line else out

    return command


def test_report_without_a_gpu(no_gpu, run, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("PRECISION_SELECT", "router=f64")
    data, text = run("--json"), run("")
    assert (data["gpus"], data["verdict"], data["overrides"]["PRECISION_SELECT"]) == ([], "host only", "router=f64")
    chosen = {entry["gpu"]["gpu_class"]: entry["operations"][0]["precision"] for entry in data["as_if"]}
    assert chosen == {"geforce": "f16_f16", "professional": "bf16_f32", "spark": "bf16_f32"}
    for part in ("No working NVIDIA driver", 'pip install ".[cu13]"', "NVIDIA_TF32_OVERRIDE=0", "asks for f64_f64"):
        assert part in text
    assert [entry["gpu"]["name"] for entry in run("report --gpu t4 --json")["as_if"]] == ["Tesla T4"]


def test_diagnostics_under_a_floor_and_a_tolerance(no_gpu, run, monkeypatch):
    monkeypatch.setenv("PRECISION_SELECT", "1e-6,require=f32")
    operations = [entry["operation"] for entry in run("--json")["as_if"][0]["operations"]]
    assert len(operations) == 8 and not any("float16" in name for name in operations)
    assert "got 1e-06 from PRECISION_SELECT" in run("explain 4 4 4 --dtype f16 --gpu h100", status=2)
    assert [row["precision"] for row in run("compare --json")["precisions"]] == ["f32_f32", "split_f64", "f64_f64"]


def test_report_with_a_driver_but_no_cupy(fake_modules, run):
    fake_modules({"cupy": None, "pynvml": modules.nvml_module([("GeForce GTX 1080 Ti", 5, (6, 1), "0000:01:00.0")])})
    text = run("report")
    assert "GPU 0: GeForce GTX 1080 Ti: geforce, from NVML brand 5" in text and 'pip install ".[cu12]"' in text


def test_report_with_a_driver_that_cuda_rejects(fake_modules, run):
    fakes = modules.cupy_modules()
    fakes["cupy"].cuda.runtime.getDeviceCount = lambda: int("cudaErrorInsufficientDriver")
    fake_modules({**fakes, "pynvml": modules.nvml_module()})
    assert "cudaErrorInsufficientDriver" in run("--json")["problems"][0]


def test_the_self_test_notices_wrong_products(emulate, run, monkeypatch):
    emulate()
    assert run("--json")["verdict"] == "ok"
    monkeypatch.setattr(blas, "scalar", lambda *_: 0.0)
    assert "Verdict: failed" in run("", status=1)


def test_mismatched_cublas_files_are_a_problem(emulate, run, monkeypatch):
    emulate()
    files = [
        {"name": "cublas", "version": "13.1.0", "path": "a"},
        {"name": "cublasLt", "version": "13.0.0", "path": "b"},
    ]
    monkeypatch.setattr(installation, "loaded_cublas", lambda: files)
    assert "different versions" in run("--json")["problems"][0]


@on_gpu
def test_report_and_compare_on_a_gpu(place, run):
    data = run("--json")
    assert data["verdict"] == "ok" and len(data["gpus"][0]["self_test"]["checks"]) == 2 * len(ps.Precision)
    assert {library["name"] for library in data["libraries"] if library["version"]} == {"cublas", "cublasLt"}
    rows = run("compare --json --plot plot.png")["precisions"]
    assert len(rows) == len(ps.Precision) and all(
        row["time_us"] and 0 < row["error"] < limit(row["precision"]) for row in rows
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("explain 8192 8192 8192 --gpu geforce", "f16_f16 class"),
        ("--gpu geforce explain 8192 8192 8192 --op lm_head --dtype f16", "f16_f32 requirement"),
        ("explain 1 14336 4096 --a f16 --b Q4_K --gpu h100", "f32_f32 shape"),
        ("explain 4096 4096 4096 --gpu h100 --tolerance 1e-4", "split_f32 requirement"),
        ("explain 64 64 64 --require f64", "f64_f64 requirement"),
    ],
)
def test_explain(no_gpu, run, line, expected):
    data = run(f"{line} --json")
    assert f"{data['precision']} {data['source']}" == expected and data["reason"] in run(line)


@pytest.mark.parametrize("card", ["4090", "h100", "h20", "2060"])
@pytest.mark.parametrize(("dtype", "side"), [("float32", 8192), ("float32", 64), ("float16", 8192), ("float64", 8192)])
def test_explain_says_what_a_block_does(no_gpu, run, monkeypatch, card, dtype, side):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("precision_select.runtime.host_routes.HostRoute.execute", lambda *_: None)
    ways = run(f"explain {side} {side} {side} --dtype {dtype} --gpu {card} --json")["ways"]
    a, b = torch.empty(2, side, side, dtype=getattr(torch, dtype))
    monkeypatch.setattr("precision_select.accelerating.catching.timed", note_only)
    for name in ("default", "fast"):
        with ps.accelerate(fast=name == "fast"), ps.override(gpu=card), ps.record() as recording:
            a @ b
        (row,) = recording.rows
        assert (row["precision"], bool(row["passed_on"])) == (ways[name]["precision"], ways[name]["passed_on"])


def note_only(op, library, call, work):
    """A product that is passed on is recorded, and not run."""
    recorders.timed(op, library, call, lambda: None)


def test_three_ways_with_the_typical_error_first(no_gpu, run):
    text = run("explain 8192 8192 8192 --gpu 4060")
    assert re.search(r"block +split_f32 .*~1.3x\n.*fast +f16_f16 +4.4e-04 +8.9e-02 +~3.7x\n.*call +f16_f16", text)
    assert "estimates, by the catalogue's rates for the RTX 4090, which stand in" in text
    text = run("--gpu 4090")
    assert re.search(r"float64.* split_f64, 3e-16, ~\S+ +split_f64.* f64_f64", text) and "stand in" not in text
    assert run("explain 1 4096 4096 --b q4_k --gpu 4090 --json")["ways"]["default"] is None


def test_compare(no_gpu, run):
    np.save("a.npy", np.asfortranarray(normal(32, 2048).astype(">f4")))
    np.save("b.npy", normal(2048, 32))
    data = run("compare a.npy b.npy --json --gpu T4 --tolerance 1e-5")
    assert data == json.loads(json.dumps(ps.compare(np.load("a.npy"), np.load("b.npy"), gpu="T4", tolerance=1e-5)))
    offered = [name for name in ps.Precision if name not in ("f8_f32", "bf16_f32", "tf32_f32", "split_tf32")]
    assert [row["precision"] for row in data["precisions"]] == offered and data["ladder"] == []
    limits = {name: limit(name) for name in offered} | {"split_f64": 1e-5}  # it takes only the moduli that it needs
    assert all(0 < row["error"] < limits[row["precision"]] and row["time_us"] is None for row in data["precisions"])
    assert "imitated rounding" in run("compare")


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_errors_are_measured_at_any_scale(scale):
    exact = np.array([[3, 4], [0, 0], [0.3, 0.4], [np.inf, 0]]) * scale
    result = exact + np.array([[0, 0], [0, np.nan], [0.05, 0], [0, 0]]) * scale
    expected = {"error": 0.05 / 25.25**0.5, "worst_row_error": 0.1, "non_finite_mismatches": 1}
    assert errors_against(result, exact) == pytest.approx(expected)


@pytest.mark.parametrize("timed", [False, True])
def test_plot(no_gpu, tmp_path, timed):
    pytest.importorskip("matplotlib")
    data = ps.compare(normal(8, 64, dtype="d"), normal(64, 8))
    if timed:
        data |= {"imitated": False, "ran_on": {"name": r"$\broken{$"}}
        data["precisions"] = [{**row, "time_us": 10.0 + i} for i, row in enumerate(data["precisions"])]
    plot.plot(data, str(path := tmp_path / "plot.svg"))
    assert "f64_f64 (automatic) (exact)" in path.read_text() and list(tmp_path.iterdir()) == [path]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "invalid choice"),
        ("--gpu voodoo", "--gpu must be a class"),
        ("explain", "required"),
        ("explain 4 4", "three sizes"),
        ("explain 4096", "three sizes"),
        ("explain 4 -4 4", "N must be a whole number"),
        ("explain 4 4 4.5", "K must be a whole number"),
        ("explain 4 4 4 --b int8", "--b must be"),
        ("explain 4 4 4 --tolerance tight", "--tolerance"),
        ("explain 4 4 4 --tolerance 1e-30", "tolerance must be at least"),
        ("explain absent.gguf", "absent.gguf: No such file"),
        ("compare good.npy", "two, A.npy and B.npy"),
        ("compare good.npy absent.npy", "absent.npy: No such file"),
        ("compare good.npy .", "Is a directory"),
        ("compare good.npy good.npy", "b must have 3 rows"),
        ("compare objects.npy good.npy", "objects.npy cannot be read: it holds pickled objects"),
        ("compare pickle.npy good.npy", "pickle.npy must be a .npy file"),
        ("compare several.npz good.npy", "an archive"),
        ("compare cut.npy good.npy", "cut.npy cannot be read: it is damaged"),
        ("compare integers.npy good.npy", "dtype of integers.npy must be"),
        ("compare --plot plot.doc", "--plot"),
        ("compare --plot absent/plot.png", "--plot"),
        ("calibrate", "needs an NVIDIA GPU"),
        ("calibrate --gpu h100", "a real card"),
    ],
)
def test_bad_input_gets_one_line(no_gpu, run, tmp_path, line, message):
    np.save("good.npy", normal(2, 3))
    np.save("integers.npy", np.eye(2, dtype=int))
    np.save("objects.npy", np.array([Trap()]))
    np.savez("several.npz", a=normal(2, 3))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-4])
    (printed,) = run(line, status=2).splitlines()
    assert printed.startswith("precision-select: ") and message in printed


@pytest.mark.parametrize(
    ("line", "module", "extra"),
    [
        ("compare --plot p.png", "matplotlib", "plot"),
        ("explain m.gguf", "gguf", "gguf"),
        ("--scheduler x", "distributed", "dask"),
    ],
)
def test_a_missing_extra_is_named(run, monkeypatch, line, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in run(line, status=2)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell's redirections")
@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("{0} explain 4 4 4 --gpu h100 >&-", 2, "standard output is closed"),
        ("{0} explain 4 4 2>&-", 2, ""),
        ("cat a.npy | {0} compare /dev/stdin a.npy", 0, "float32 (4, 4) @ float32 (4, 4)"),
        ("head -c 150 a.npy | {0} compare /dev/stdin a.npy", 2, "it is damaged"),
        ("echo GGUF | {0} explain /dev/stdin", 2, "it is a pipe"),
    ],
)
def test_pipes_and_closed_streams(tmp_path, line, status, text):
    np.save(tmp_path / "a.npy", normal(4, 4))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = line.format(f"{sys.executable} -m precision_select")
    done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    printed = done.stdout + done.stderr
    assert done.returncode == status and "Traceback" not in printed and (text in printed if text else not printed)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"precision-select {ps.__version__}\n"
    assert ps.__version__ == importlib.metadata.version("precision-select")


def test_the_package_runs_as_a_module():
    code = "import runpy; runpy.run_module('precision_select', run_name='__main__')"
    assert "bf16_f32" in run_python(code, "explain", "8192", "8192", "8192", "--gpu", "spark")
