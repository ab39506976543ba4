"""The benchmark's programs at a small size, on the host, as a card would round them. Each must pass its own test."""

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")

from bench.workloads import WORKLOADS, Setup  # noqa: E402

ON_HOST = [workload for workload in WORKLOADS if not workload.library.startswith("cupy")]


@pytest.mark.slow
@pytest.mark.parametrize("workload", ON_HOST, ids=lambda workload: workload.name)
def test_the_default_gives_the_same_answer(workload, slow_h100, slow_card):
    pytest.importorskip(workload.library)
    exact = workload.prepared(Setup("cpu", torch.float64, is_small=True))()
    work = workload.prepared(Setup("cpu", torch.float32, is_small=True))
    with (
        ps.accelerate(),
        ps.override(gpu=slow_card if "float64" in workload.name else slow_h100),
        ps.record() as recording,
    ):
        assert workload.error(work(), exact) <= workload.limit
    assert {"split_f32", "split_f64"} & {row["precision"] for row in recording.rows if not row["passed_on"]}


@pytest.mark.slow
def test_those_tests_can_fail(slow_h100):
    (workload,) = (workload for workload in WORKLOADS if "Newton" in workload.name)
    exact, work = (workload.prepared(Setup("cpu", dtype, is_small=True)) for dtype in (torch.float64, torch.float32))
    with ps.accelerate(fast=True), ps.override(gpu=slow_h100):
        assert workload.error(work(), exact()) > workload.limit
