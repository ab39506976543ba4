"""Whole calls are really timed on a GPU, and the program notices nothing but its speed.

Other tests share the card, so here the ways run but their times are given: ours wins or loses as a test says.
"""

import contextlib
import dataclasses
import functools
import gc
import os

import pytest

import precision_select as ps
from precision_select.arrays import library_of
from precision_select.hardware.calibration import calibration_of, card_key
from precision_select.hardware.catalogue import typical_rates
from precision_select.policies import timings

from ..algorithms.f16_sums.forms import TILED

pytestmark = pytest.mark.gpu
SIDE = 3072


@pytest.fixture(params=["wins", "loses"])
def raced(request, measuring, monkeypatch):
    """The names of the ways in each race that came to its end. `raced.wins` says whether our whole call does."""

    class Races(list):
        wins = request.param == "wins"

    def race(contestants, trivial, clock):
        for work in (*(x.work for x in contestants.values()), trivial):
            clock(work)
        races.append(list(contestants))
        times = {name: 3.0 - place % 2 for place, name in enumerate(contestants)}
        return {**times, **({"ours": 4.0} if "ours" in times and not races.wins else {})}, True

    races = Races()
    monkeypatch.setattr(timings, "race", race)
    return races


def distance(x, y):
    return float(abs(x - y).max() / abs(y).max())


def check(raced, recording):
    assert ["the library", "ours"] in raced
    rows = [row for row in recording.rows if row["measured_gain"] in (1.5, 0.75) and "gradient" not in str(row)]
    assert rows and all((row["passed_on"] is None) == raced.wins for row in rows), recording


def positive_definite(xp, x):
    x = xp.tile(x, (5, 5))[:14336, :14336] / 2000
    return (x + x.T) + 8 * xp.eye(len(x), dtype=x.dtype, **({} if xp.__name__ == "cupy" else {"device": "cuda"}))


WORKS = {
    "product": lambda xp, x: (xp.matmul, x, x.T[:, 1:]),
    "gram": lambda xp, x: (xp.matmul, x, x.T),
    "complex": lambda xp, x: (xp.matmul, (x + 1j * x).conj().T, x + 2j),
    "tensordot": lambda xp, x: (lambda a, b: xp.tensordot(a, b, 1), (x + 1j).real.reshape(3, -1, SIDE), x),
    "cholesky": lambda xp, x: (lambda a: xp.linalg.cholesky(a), positive_definite(xp, x)),
    "qr": lambda xp, x: (lambda a: xp.linalg.qr(a)[1], x.reshape(-1, 256)),
    "svd": lambda xp, x: (lambda a: abs(xp.linalg.svd(a, full_matrices=False)[2][0]), x.reshape(-1, 256) + 1),
}


@pytest.mark.parametrize("name", WORKS)
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_call_is_timed_once_on_data_of_our_own(raced, library, name):
    xp = pytest.importorskip(library)
    draw = (
        functools.partial(xp.randn, device="cuda")
        if library == "torch"
        else functools.partial(xp.random.randn, dtype="f")
    )
    seed = xp.manual_seed if library == "torch" else xp.random.seed
    function, *arrays = WORKS[name](xp, draw(SIDE, SIDE))
    expected, before = function(*arrays), [x + 0 for x in arrays]
    seed(1)
    with ps.accelerate(), ps.record() as recording:
        function = xp.matmul if function.__name__ == "matmul" else function
        (result, count), (again, later_count) = ((function(*arrays), len(raced)) for _ in range(2))
    assert distance(again, result) == 0 and later_count == count
    drawn = draw(4)
    seed(1)
    assert (drawn == draw(4)).all() and all((x == y).all() for x, y in zip(arrays, before, strict=True))
    assert distance(result, expected) < 1e-4 and {row["calls"] for row in recording.rows} == {2}
    check(raced, recording)


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "compiled", "vmap", "autocast", "inference"])
def test_pytorchs_own_machinery_does_not_see_a_timing(raced, how):
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    layer, x = (
        torch.nn.Linear(SIDE + (how == "autocast"), 4096, device="cuda"),
        torch.randn(4096, SIDE + (how == "autocast"), device="cuda"),
    )
    x.requires_grad_()
    run = {
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(layer, x, use_reentrant=True),
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True),
        "vmap": lambda x: torch.vmap(layer)(x[None])[0],
    }.get(how, layer)

    def step():
        layer.zero_grad()
        modes = {"autocast": lambda: torch.autocast("cuda", torch.bfloat16), "inference": torch.inference_mode}
        with modes.get(how, contextlib.nullcontext)():
            result = run(x)
        if how == "inference":
            return result
        result.float().square().sum().backward()
        return layer.weight.grad.clone()

    expected = step()
    with ps.accelerate():
        found = step()
    assert ["the library", "ours"] in raced and distance(found, expected) < (2e-2 if how == "autocast" else 2e-5)
    assert how in ("autocast", "reentrant") or torch.equal(found, expected) != raced.wins


def test_a_graph_holds_the_librarys_call_until_its_kind_is_timed(raced):
    torch = pytest.importorskip("torch")
    x, y = torch.randn(2, SIDE, SIDE, device="cuda")
    expected, results = x @ y, []
    with ps.accelerate():
        for _ in range(2):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results.append(x @ y)
            graph.replay()
            eager = x @ y
    assert torch.equal(results[0], expected) and torch.equal(results[1], eager)
    assert torch.equal(eager, expected) != raced.wins


def test_deterministic_algorithms_switch_timings_off_and_on_again(raced, observed):
    torch = pytest.importorskip("torch")
    x, y = torch.randn(2, SIDE, SIDE, device="cuda")
    with ps.accelerate():
        for is_deterministic in (True, False, True):
            torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
            try:
                x @ y
            finally:
                torch.use_deterministic_algorithms(False)
            assert ("measured" in observed[-1].decision.reason) != is_deterministic
    assert len(raced) == 3


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_fp16_sums_are_timed_where_the_rates_show_a_penalty(raced, observed, format):
    cupy = pytest.importorskip("cupy")
    rates = typical_rates(ps.detect()[0])
    halved = dataclasses.replace(rates, f16_f16=2 * rates.f16_f32)
    calibration_of(card_key(0), os.environ["PRECISION_SELECT_CACHE"]).start_afresh(halved, {})
    x, w = cupy.random.randn(8192, 4096, dtype="f"), cupy.random.randn(4096, 4096, dtype="f")
    if format:
        blocks = cupy.random.randint(0, 48, (4096, 4096 // 32 * 34), dtype="uint8")
        w = ps.quantized(blocks, format, w.shape)
    result = ps.linear(x, w)
    assert raced == [["bf16_f32", *(x._method.name for x in TILED)]] and observed[-1].decision.precision == "f16_f16"
    assert distance(result, x @ (w.dequantize() if format else w).T) < 2e-2


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_timing_leaves_no_memory_behind(raced, library):
    xp = pytest.importorskip(library)
    x, y = (xp.ones((SIDE, SIDE), dtype=xp.float32, **({"device": "cuda"} if library == "torch" else {})) for _ in "xy")
    arrays, _ = library_of(x), x @ y  # the library's own workspace is there now
    gc.collect(), arrays.empty_pool()
    before = arrays.pooled_bytes(0)
    with ps.accelerate():
        result = x @ y
    if raced.wins:  # our product's own temporaries stay in the pool
        arrays.empty_pool()
    assert len(raced) == 3 and arrays.pooled_bytes(0) <= before + result.nbytes + 2**21


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_calibration_that_claims_a_penalty_only_proposes_fp16_sums_for_a_layer(measuring, dtype):
    torch = pytest.importorskip("torch")
    if (gpu := ps.detect()[0]).gpu_class == "geforce":
        pytest.skip("this card does have the penalty")
    rates = typical_rates(gpu)
    halved = dataclasses.replace(rates, f16_f32=rates.f16_f32 / 2, bf16_f32=rates.bf16_f32 / 2)
    calibration_of(card_key(0), os.environ["PRECISION_SELECT_CACHE"]).start_afresh(halved, {})
    x, w = (torch.randn(8192, 4096, device="cuda", dtype=getattr(torch, dtype)) for _ in range(2))
    with ps.accelerate(), ps.record() as recording:
        y = torch.nn.functional.linear(x, w)
    (row,) = recording.rows
    # On an idle card they lose. Other workers may share this one, so the test goes by whatever was measured.
    is_passed_on = row["passed_on"] is not None
    assert is_passed_on == torch.equal(y, torch.nn.functional.linear(x, w))
    assert is_passed_on or row["measured_gain"] >= 1.1
    assert "measured on this card" in row["reason"] or "could not be timed" in row["reason"]
