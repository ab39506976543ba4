import dataclasses
import functools
import sys
import warnings

import opt_einsum
import pytest

import precision_select as ps
from precision_select import arrays, caches
from precision_select.accelerating import libraries
from precision_select.accelerating.patches import owner_of
from precision_select.algorithms.residues import trust
from precision_select.arrays.folded import Folded
from precision_select.device import resources
from precision_select.device.bound_plans import BoundPlan
from precision_select.device.resources import resources_of
from precision_select.hardware import calibration, catalogue, cuda_libraries, devices
from precision_select.policies.timings import Timings
from precision_select.runtime import lookup, requests
from precision_select.runtime.recording import observers
from precision_select.runtime.recording.timers import timer_of
from precision_select.runtime.settings import snapshots

from .emulator import kernels, memory, modules, triton_kernels
from .support import Place


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would be skipped")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"a GPU test was skipped under --require-gpu: {report.longrepr[2]}"
    return report


def pytest_collection_modifyitems(config, items):
    """A slow test's cases on a GPU stay in, as they are quick there."""
    if not config.getoption("--slow"):
        slow = {item for item in items if item.get_closest_marker("slow") and not item.get_closest_marker("gpu")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU, or no CuPy")


@pytest.fixture(autouse=True)
def freed_gpu_memory(request):
    """Workers share the card, and some tests need most of it."""
    yield
    if request.node.get_closest_marker("gpu"):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()


@functools.cache
def has_gpu():
    return devices.inventory().can_run


def forget_the_hardware():
    caches.clear()
    for cached in (
        devices.inventory,
        cuda_libraries.cublas_version,
        arrays.cupy_library,
        arrays._library_of_type,
        resources_of,
        timer_of,
        owner_of,
        libraries._module,
    ):
        cached.cache_clear()
    opt_einsum.backends.dispatch._cached_funcs.pop(("tensordot", "cupy"), None)
    for name in ("hooks", "products", "factorizations", "routines"):  # they hold the CuPy that they were imported with
        sys.modules.pop(f"precision_select.accelerating.cupy.{name}", None)


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch, tmp_path, request):
    for name in snapshots.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # a pytest that a test starts may not know our options
    monkeypatch.setenv("PRECISION_SELECT_CACHE", str(tmp_path / "cache"))
    calibration.calibration_of.cache_clear()
    if "measuring" not in request.fixturenames:  # workers share the card, so its timings would say little
        monkeypatch.setattr(requests, "timings_of", lambda *_: None)
    caches.clear()


@pytest.fixture
def measuring(monkeypatch):
    """Choices are measured, as they are for users. In other tests the estimates decide."""
    monkeypatch.setattr(Timings, "count", 0)


@pytest.fixture(autouse=True)
def seeded_pytorch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    if sys.modules.get("torch._dynamo"):
        torch.compiler.reset()


@pytest.fixture
def fake_modules(monkeypatch):
    """Call it with the modules that stand in for this machine's; None makes an import fail."""

    def install(replacements):
        if "cupy" in replacements and "cupyx" in sys.modules:  # it is lazy, and would load itself on the stand-in
            monkeypatch.delitem(sys.modules, "cupyx")
        for name, module in replacements.items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(lookup, "_describers", {kind: lookup._describers[kind] for kind in (ps.Weight, Folded)})
        forget_the_hardware()

    yield install
    forget_the_hardware()


@pytest.fixture
def observed():
    """What each call of the test decided and planned, in order."""
    found = []
    with observers.observing(found.append):
        yield found


@pytest.fixture
def plans_do_not_run(monkeypatch):
    """For tests of planning alone. INT8 is taken on trust, as its check could not run either."""
    monkeypatch.setattr(BoundPlan, "enqueue", lambda *_: None)
    monkeypatch.setattr(trust, "_is_exact", lambda *_: True)
    warnings.filterwarnings("error", ".* runs in place of")  # or another precision would pass for the one tested


@pytest.fixture
def slow_card(monkeypatch):
    """An RTX 4090 but for its clock, so that products which the host can imitate at once are worth lowering."""
    return slowed(ps.classify("NVIDIA GeForce RTX 4091", 5, (8, 9)), monkeypatch)


@pytest.fixture
def slow_h100(monkeypatch):
    """The same for an H100. It lacks INT8, which so slow a card would take for float32 too."""
    return slowed(ps.classify("NVIDIA H101", 14, (9, 0)), monkeypatch, int8=0)


def slowed(card, monkeypatch, **changes):
    rates = dataclasses.asdict(catalogue.typical_rates(card))
    slow = {
        name: rate / (1e5 if name != "bandwidth_gb_s" else 1e3) for name, rate in rates.items() if name != "launch_us"
    }
    monkeypatch.setitem(catalogue._RATES, card, catalogue.Rates(**slow | changes))
    return card


@pytest.fixture
def no_gpu(fake_modules):
    fake_modules({"cupy": None, "pynvml": None})


@pytest.fixture
def emulate(fake_modules, monkeypatch):
    """Call it to put emulated cards in the machine."""

    def install(*cards):
        cards = cards or [modules.H100]
        if not kernels.has_compiler():
            pytest.skip("the emulated GPU needs g++ 12 or later")
        fake_modules({**modules.cupy_modules(cards), "pynvml": modules.nvml_module(cards)})
        monkeypatch.setattr(resources, "cubin_of", triton_kernels.cubin_of)
        return Place("emulated")

    yield install
    memory.check_margins()


@pytest.fixture
def place(request):
    kind, _, backend = request.param.partition("-")
    if kind == "emulated":
        request.getfixturevalue("emulate")()
    with ps.override(backend=backend or None):
        yield Place(request.param)
