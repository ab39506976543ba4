"""What calls share, and how they are observed."""

import functools
import gc
import logging

import numpy as np
import pytest

import precision_select as ps
from precision_select import caches
from precision_select.algorithms.fp8.method import Fp8
from precision_select.algorithms.plain import planner as gemm_plans
from precision_select.algorithms.plain.method import Gemms
from precision_select.algorithms.split.method import ShortSums
from precision_select.device import compiler
from precision_select.device.bound_plans import BoundPlan
from precision_select.device.launches import Extent, launch
from precision_select.device.plans import Plan
from precision_select.device.resources import resources_of
from precision_select.device.symbolic import ForAnySize
from precision_select.device.views import Slot, dense_view
from precision_select.dtypes import F16, F32
from precision_select.runtime import route_building

from ..emulator import blas
from ..support import (
    EMULATED,
    GPU,
    GPU_CLASSIC,
    error,
    limit,
    normal,
    on,
    on_devices,
    on_host_and_devices,
    random_weight,
    to_host,
    wide,
)


@on_host_and_devices
def test_a_logger_switched_on_later_sees_the_decision(place, caplog):
    a = place.put(normal(4, 4))
    calls = [lambda: ps.matmul(a, a, op="first"), lambda: ps.select(a, a, op="second")]
    with caplog.at_level(logging.INFO):  # as after `logging.basicConfig(level=logging.INFO)`
        for call in calls:
            call()
    assert not caplog.messages
    with caplog.at_level(logging.DEBUG, "precision_select"):
        for call in calls * 2:
            call()
    assert [message.split()[0] for message in caplog.messages] == ["first", "second"]


@on_devices
def test_ops_that_resolve_alike_share_a_route(place, observed):
    x, w = place.put(normal(8, 16), normal(8, 16))
    with ps.override("f16,*.down=f32"):
        for op in ("h.0.up", "h.1.up", "h.0.down", "h.1.down", "lm_head"):
            ps.linear(x, w, op=op)
    assert [seen.decision.precision for seen in observed] == ["f16_f16"] * 2 + ["f32_f32"] * 2 + ["bf16_f32"]
    assert observed[0].plan is observed[1].plan and observed[2].plan is observed[3].plan
    assert observed[1].op == "h.1.up"


@on(EMULATED)
@pytest.mark.parametrize("precision", ps.Precision)
def test_a_new_m_is_not_planned_again(place, monkeypatch, precision):
    x, w = place.put(normal(2, 128, 16), normal(8, 16))
    ps.linear(x[:, :113].copy(), w, precision=precision)
    searches = blas.lt.searches
    monkeypatch.setattr(route_building, "validate", None)
    for algorithm in (Gemms, Fp8, ShortSums):  # the blocks of residues depend on the exact M
        monkeypatch.setattr(algorithm, "kernel_plan" if algorithm is ShortSums else "cublas_plan", None)
    for part in (x[:, :rows].copy() for rows in (114, 121, 128)):
        assert error(ps.linear(part, w, precision=precision), wide(part) @ wide(w).T) < limit(precision, F32)
    assert blas.lt.searches == searches


def calls_with_rows(place, kind, rows):
    x, w, bias = normal(rows, 264), normal(41, 264), normal(41)
    if kind in ("quantized", "prepared"):
        weight = random_weight(place, "q4_0", 41, 256)[0] if kind == "quantized" else ps.prepare(place.put(w[:, :256]))
        return ps.linear, (place.put(x[:, :256]), weight), {}
    if kind == "batch":
        return ps.linear, place.put(normal(2, 1, 3, rows, 264, dtype=F16), w, bias), {}
    if kind == "c as out":
        a, b, c = place.put(x[:, 1:], w.T[1:].copy(), normal(rows, 48)[:, :41])
        return ps.gemm, (a, b, c), {"alpha": 2, "out": c}
    return ps.linear, place.put(x, w, bias), {"tolerance": 1e-4} if kind == "tolerance" else {}


@on(EMULATED)
@pytest.mark.parametrize("kind", ["dense", "tolerance", "batch", "c as out", "quantized", "prepared"])
@pytest.mark.parametrize("rules", ["auto", *ps.Precision])
@pytest.mark.slow
def test_a_reused_plan_is_the_one_that_would_be_made(place, observed, plans_do_not_run, monkeypatch, kind, rules):
    monkeypatch.setattr(gemm_plans, "PADDING_WORK", 100 * 41 * 256)
    with ps.override(rules, gpu="geforce"):
        calls = [calls_with_rows(place, kind, rows) for rows in (70, 65, 99, 101, 256, 1001, 20000, 71)]
        observed.clear()
        for _ in ("shared", "each on its own"):
            for function, arguments, keywords in calls:
                function(*arguments, **keywords)
            shared = route_building.call_for_any_rows.cache_info().currsize
            assert shared == (1 if len(observed) == len(calls) else 0)
            caches.clear()
            monkeypatch.setattr(route_building, "varying_rows", lambda _: None)
    assert observed[: len(calls)] == observed[len(calls) :]


@on(GPU, GPU_CLASSIC)
@pytest.mark.parametrize("precision", [None, *ps.Precision])
@pytest.mark.parametrize(("n", "k"), [(256, 512), (40, 20000), (1027, 515)])
def test_every_m_is_right(place, precision, n, k):
    x, w, bias = normal(400, k), normal(n, k), normal(n)
    exact = wide(x) @ wide(w).T + bias
    x, w, bias = place.put(x, w, bias)
    for rows in range(60, 400, 7):
        result = ps.linear(x[:rows], w, bias, precision=precision)
        assert error(result, exact[:rows], -1) < 2 * limit(precision or "bf16_f32")


@on(EMULATED)
def test_forgotten_routes_need_no_garbage_collection(place):
    x, w = place.put(normal(100, 16), normal(8, 16))
    ps.linear(x, w, precision="f16", tolerance=0.1)
    while gc.collect():  # what earlier tests left can take several passes
        pass
    caches.clear()
    assert gc.collect() == 0


@on_devices
def test_errors_name_the_callers_own_m(place):
    with pytest.raises(ValueError, match=r"got \(100, 8\)"):
        ps.linear(*place.put(normal(100, 8), normal(4, 9)))


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda m: (-(-m // 8) * 8, (3 * m + 1, 7), 100 - m), 1),
        (lambda m: (min(m, 20), max(2 * m, 15) % 4), 3),
        (lambda m: (abs(10 - m), bool(m - 5)), 3),
        (lambda m: (f"{m}", m + 1, m.bit_length(), m / 2, 7 // (m + 1)), 30),
        (lambda m: (len(range(m)), {3: "three"}.get(m)), 30),
    ],
)
def test_a_function_for_any_size_runs_once_for_each_course(function, calls):
    made = []
    reused = functools.partial(ForAnySize(), lambda m: made.append(1) or function(m))
    assert [reused(m) for m in range(30)] == [function(m) for m in range(30)] and len(made) == calls


SHARED_KERNEL = """
#include "arguments.cuh"
enum { OUT };
struct Settings { i64 last; };
typedef Arguments<1, Settings> Args;
extern "C" __global__ void places(const Args args) {
    f32* shared = reinterpret_cast<f32*>(dynamic_shared()) + args.settings.last;
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x, block = blockIdx.z * gridDim.y + blockIdx.y;
    *(shared - thread) = 100 * block + thread;
    __syncthreads();
    reinterpret_cast<f32*>(args.start[OUT])[8 * block + thread] = *(shared - (7 - thread));
}
"""


@on_devices
def test_a_launch_may_have_three_dimensions_and_dynamic_shared_memory(place, monkeypatch):
    read_file = compiler.read_file
    monkeypatch.setattr(compiler, "read_file", lambda name: SHARED_KERNEL if name == "places.cu" else read_file(name))
    out = place.put(np.zeros((6, 8), F32))
    step = launch(
        "places",
        grid=Extent(1, 2, 3),
        block=Extent(4, 2),
        shared_bytes=60000,
        shape=out.shape,
        views={"OUT": dense_view(Slot.OUT, F32, out.shape)},
        settings={"last": 60000 // 4 - 1},
        macros={},
    )
    BoundPlan(Plan((step,)), resources_of(0)).run(ps.arrays.cupy_library(), {Slot.OUT: out.data.ptr})
    np.testing.assert_array_equal(to_host(out), 100 * np.arange(6)[:, None] + np.arange(8)[::-1])
