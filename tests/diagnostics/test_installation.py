"""Machines with more than one version of CUDA."""

import importlib.metadata
import subprocess
import sys
from types import SimpleNamespace

import pytest

from precision_select.diagnostics import installation
from precision_select.diagnostics.report import report

from ..emulator import kernels, modules
from ..support import run_python

GTX_1080 = ("NVIDIA GeForce GTX 1080", 5, (6, 1), "0000:01:00.0")


@pytest.mark.parametrize(
    ("card", "driver", "cupy", "nvrtc", "parts"),
    [
        (
            GTX_1080,
            13000,
            12090,
            13,
            ["GTX 1080 cannot run", "NVRTC, cuBLAS, cuBLASLt", "uninstall nvidia-cublas", "[cu12]"],
        ),
        (modules.H100, 12040, 12090, 12, ["driver (580.1) is too old", "source of cuBLAS, cuBLASLt", "[cu12]"]),
        (GTX_1080, 13000, 13000, 13, ["source of CuPy, NVRTC", "cupy-cuda13x", "[cu12]"]),
        (modules.H100, 13000, 12090, 13, ["CuPy was not built for", "[cu13]"]),
        (modules.H100, 13000, 13000, 12, []),
    ],
)
def test_the_report_names_a_cuda_that_is_too_new(fake_modules, monkeypatch, card, driver, cupy, nvrtc, parts):
    fakes, nvml = modules.cupy_modules([card]), modules.nvml_module([card])
    nvml.nvmlSystemGetCudaDriverVersion = lambda: driver
    monkeypatch.setattr(kernels.driver, "get_build_version", lambda: cupy, raising=False)
    fakes["cupy_backends.cuda.libs"].nvrtc = SimpleNamespace(getVersion=lambda: (nvrtc, 0))
    fake_modules({**fakes, "pynvml": nvml})
    monkeypatch.setattr(installation, "loaded_cublas", list)  # as on Windows
    monkeypatch.setattr("precision_select.diagnostics.report.self_test", lambda *_: None)
    problems = report()["problems"]
    assert len(problems) == bool(parts) and all(part in problems[0] for part in parts)


def test_the_report_names_a_missing_cusolver(fake_modules, monkeypatch):
    fakes = modules.cupy_modules()
    del fakes["cupy"].cuda.cusolver
    fake_modules({**fakes, "pynvml": modules.nvml_module()})
    monkeypatch.setattr("precision_select.diagnostics.report.self_test", lambda *_: None)
    (problem,) = [problem for problem in report()["problems"] if "cannot be loaded" in problem]
    assert problem.startswith("cuSOLVER cannot be loaded") and 'pip install ".[cu13]"' in problem


AFTER_ANOTHER_CUBLAS = """
import ctypes, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
from precision_select.hardware.cuda_libraries import cupy_cublas
print(cupy_cublas().gemmEx.__name__)
"""


@pytest.mark.skipif(sys.platform != "linux" or not kernels.has_compiler(), reason="it builds a Linux library")
def test_cupys_cublas_loads_after_that_of_a_cuda_12_pytorch(tmp_path):
    if not all(list(importlib.metadata.distributions(name=name)) for name in ("cupy-cuda13x", "nvidia-cublas")):
        pytest.skip("it needs the cu13 extra")
    stand_ins = [tmp_path / f"lib{name}.so.12" for name in ("cublasLt", "cublas")]
    for path in stand_ins:
        subprocess.run(["g++", "-shared", "-x", "c++", "/dev/null", f"-Wl,-soname,{path.name}", "-o", path], check=True)
    assert run_python(AFTER_ANOTHER_CUBLAS, *stand_ins) == "gemmEx\n"
