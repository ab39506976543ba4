"""Which data the certificate of short sums doubts, and what then runs."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.split.method import ShortSums
from precision_select.device import resources, triton_compiler
from precision_select.diagnostics.installation import problems
from precision_select.hardware.devices import inventory

from ...support import element_error, hard_operands, normal, on_devices, on_gpu, to_host
from ..certificates import multiply_by_graph, started_plans
from .forms import WAITING, short_sums


@pytest.fixture
def ran(monkeypatch):
    """For each plan that was started, whether it is ours."""
    return started_plans(monkeypatch, lambda decision: isinstance(decision._method, ShortSums))


def ordinary_data(m, k):
    values, random = normal(m, k), np.random.default_rng(0)
    return {
        "normal": values,
        "relu": np.maximum(values, 0),
        "gelu": 3 * values / (1 + np.exp(-5 * values)),
        "gradients": values * np.exp(2 * normal(m, k, seed=1)) * np.exp(5 * normal(m, 1)) * 1e-7,
        "a few tiny values": values * np.where(random.random((m, k)) < 0.05, 1e-20, 1),
        "rows of zeros": values * (np.arange(m)[:, None] % 2),
        "pixels": random.integers(256, size=(m, k)),
    }


@on_devices
@pytest.mark.parametrize("sums_cross_in_fp16", [False, True])
@pytest.mark.parametrize("name", ordinary_data(1, 1))
def test_ordinary_data_is_not_doubted(place, ran, monkeypatch, name, sums_cross_in_fp16):
    monkeypatch.setattr("precision_select.algorithms.split.planner._MOST_DOUBTED", 0)
    m, k = (1024, 2048) if place.is_gpu else (16, 192)
    a, method = ordinary_data(m, k)[name].astype("f"), short_sums(sums_cross_in_fp16, WAITING._method.redo)
    # A gradient meets weights and activations. Other data may also meet its like.
    for b in (0.02 * normal(k, m), np.maximum(normal(k, m), 0) if name == "gradients" else a[::-1].T.copy()):
        ours, native = (element_error(ps.matmul(*place.put(a, b), precision=x), a, b) for x in (method, "f32"))
        assert ours <= max(2e-6, 2 * native)
    assert ran == [True, False] * 2


@on_devices
def test_after_much_doubt_the_library_runs_for_a_while(place, ran):
    a, b = place.put(*hard_operands("kernel", 20, 24, 100))
    for _ in range(ShortSums.paused_calls + 2):
        found = ps.matmul(a, b, precision=WAITING)
    assert ran == [True, *[False] * (ShortSums.paused_calls + 1), True, False]
    assert np.array_equal(to_host(found), to_host(ps.matmul(a, b, precision="f32")))


@on_gpu
def test_a_graph_does_not_wait_for_the_certificate(place, ran):
    a, b = hard_operands("kernel", 200, 240, 100)
    left, right, out = place.put(a, b, np.zeros((200, 240), "f"))
    multiply_by_graph(left, right, out, WAITING, warm_up=WAITING)
    assert ran == [True, False, True] and element_error(out, a, b) <= 2e-6


@on_devices
@pytest.mark.parametrize("version", [None, "3.1.0"])
def test_without_triton_fp32_runs(place, monkeypatch, slow_h100, version):
    monkeypatch.setattr(triton_compiler, "triton_version", lambda: version)
    monkeypatch.setattr(resources, "cubin_of", triton_compiler.cubin_of)
    monkeypatch.setattr(resources.resources_of(0), "_functions", {})
    a, b = place.put(normal(200, 200), normal(200, 200))
    assert ps.select(a, b, precision="accurate", gpu=slow_h100).precision == "f32_f32"
    assert ps.select(*map(to_host, (a, b)), precision="accurate", gpu=slow_h100).precision == "split_f32"
    assert any("stay at the library's speed" in problem for problem in problems(inventory(), {"cublas": None}, [], {}))
    with pytest.warns(UserWarning, match="f32_f32 runs in place of split_tf32, .* needs Triton 3.2 or later"):
        found = ps.matmul(a, b, precision="split_tf32")
    assert np.array_equal(to_host(found), to_host(ps.matmul(a, b, precision="f32")))
