"""Residues with a certificate: what it vouches for is within the bound, and the rest runs natively."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.residues import planner as residue_plans

from ...support import (
    HARD_DATA,
    by_method,
    element_error,
    hard_operands,
    layouts,
    normal,
    on_devices,
    on_gpu,
    on_host_and_devices,
    selections,
    slow,
    to_host,
    wide,
)
from ..certificates import multiply_by_graph, started_plans

CERTIFIED, FOR_FP32 = (by_method("split_f64", count, certified=True) for count in (15, 7))
BOUND = 3e-14


@pytest.fixture
def ran(monkeypatch):
    """The precision of each plan that was started."""
    return started_plans(monkeypatch, lambda decision: decision.precision)


@pytest.fixture
def never_gives_up(monkeypatch):
    monkeypatch.setattr(residue_plans, "_MOST_OTHERWISE", 1)


def sizes(place):
    return (130, 150, 1100) if place.is_gpu else (20, 36, 100)


@on_host_and_devices
@pytest.mark.parametrize("name", HARD_DATA)
@pytest.mark.parametrize("dtype", [np.float64, *slow(np.complex128, np.float32, np.complex64)])
def test_every_element_is_within_the_bound(place, never_gives_up, name, dtype):
    a, b = hard_operands(name, *sizes(place), dtype)
    method, bound = (CERTIFIED, BOUND) if a.real.dtype == np.float64 else (FOR_FP32, 2e-5)
    assert element_error(ps.matmul(*place.put(a, b), precision=method), a, b) <= bound


@on_host_and_devices
def test_without_the_certificate_small_elements_are_lost(place):
    a, b = hard_operands("kernel", *sizes(place), np.float64)
    assert element_error(ps.matmul(*place.put(a, b), precision="split_f64"), a, b) > 1000 * BOUND


@on_devices
@pytest.mark.parametrize(("name", "expected"), [("normal", ["split_f64"]), ("softmax", ["split_f64", "f64_f64"])])
def test_the_library_takes_over_only_what_is_doubted(place, ran, name, expected):
    a, b = hard_operands(name, *sizes(place), np.float64)
    a[3], a[5, 5], b[7, 7] = 0, np.nan, np.inf  # these need no vouching
    found = to_host(ps.matmul(*place.put(a, b), precision=CERTIFIED))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, a @ b, rtol=1e-10)
    assert ran == expected


def test_a_slow_card_redoes_a_few_tiles_itself(emulate, ran):
    place = emulate(("NVIDIA GeForce RTX 4090", 5, (8, 9), "0000:01:00.0"))
    a, b = hard_operands("normal", 40, 50, 64, np.float64)
    a[33, :32] *= 1e-12
    b[32:, 17] *= 1e-12
    assert element_error(ps.matmul(*place.put(a, b), precision=CERTIFIED), a, b) <= BOUND
    assert ran == ["split_f64"]
    assert element_error(ps.matmul(*place.put(a, b), precision="split_f64"), a, b) > 10 * BOUND


@on_devices
@pytest.mark.parametrize("layout", ["columns", *slow("stepped")])
def test_batches_in_other_layouts(place, never_gives_up, layout):
    a, b = hard_operands("kernel", 40, 18, 50, np.float64)
    a, b = a.reshape(2, 20, 50), np.stack([b, b[::-1]])
    assert (
        element_error(ps.matmul(*place.put(layouts(a)[layout], layouts(b)[layout]), precision=CERTIFIED), a, b) <= BOUND
    )


@on_devices
@pytest.mark.parametrize("writes_over", [None, "a", "c"])
def test_doubts_in_a_later_piece_lose_no_input(place, monkeypatch, writes_over):
    monkeypatch.setattr(residue_plans, "piece_length", lambda columns: 32)
    a, b = (
        np.concatenate(x, axis)
        for axis, x in zip(
            (1, 0),
            zip(*(hard_operands(name, 20, 64, 32, np.float64) for name in ("normal", "softmax")), strict=True),
            strict=True,
        )
    )
    a[:, :32] *= 1e-30
    c = np.zeros((20, 64))
    given = dict(zip("abc", place.put(a, b, c), strict=True))
    found = ps.gemm(*given.values(), out=given.get(writes_over), precision=CERTIFIED)
    assert element_error(found, a, b) <= BOUND


@on_host_and_devices
def test_integers_stay_exact(place):
    random = np.random.default_rng(0)
    for method, dtype, bits in ((CERTIFIED, "d", (20, 26)), (FOR_FP32, "f", (1, 18))):
        a, b = random.integers(2 ** bits[0], size=(20, 50)), random.integers(2 ** bits[1], size=(50, 24))
        found = ps.matmul(*place.put(a.astype(dtype), b.astype(dtype)), precision=method)
        assert np.array_equal(to_host(found), a @ b)


@on_host_and_devices
@pytest.mark.parametrize("name", selections(1))
@pytest.mark.parametrize("dtype", ["d", *slow("D")])
@pytest.mark.parametrize("decades", [0, 8])
def test_selections_are_exact(place, never_gives_up, name, dtype, decades):
    k = 1100 if place.is_gpu else 40
    selecting = selections(k)[name].astype(dtype)
    values = normal(k, 24, dtype=dtype) * np.logspace(0, decades, k)[:, None]
    a, b = place.put(selecting, values)
    assert np.array_equal(to_host(ps.matmul(a, b, precision=CERTIFIED)), selecting @ values)
    assert np.array_equal(to_host(ps.matmul(b.T, a.T, precision=CERTIFIED)), values.T @ selecting.T)


@on_host_and_devices
@pytest.mark.parametrize("k", [16, 600])
def test_whole_numbers_near_the_limit_stay_exact(place, never_gives_up, k):
    random = np.random.default_rng(0)
    a = random.permuted(np.broadcast_to(np.arange(k) < 3, (20, k)), axis=1).astype(int)
    b = random.integers(2**51, 2**53 // 3, (k, 24))
    found = ps.matmul(*place.put(a.astype("d"), b.astype("d")), precision=by_method("split_f64", 14, certified=True))
    assert np.array_equal(to_host(found), a @ b)


@on_gpu
def test_a_graph_gets_the_librarys_arithmetic(place, ran):
    a, b = hard_operands("normal", 64, 64, 64, np.float64)
    left, right, out = place.put(a, b, np.zeros((64, 64)))
    multiply_by_graph(left, right, out, CERTIFIED, warm_up="f64")
    assert ran == ["f64_f64"] * 2 and element_error(out, a, b) <= BOUND


@on_gpu
def test_a_product_of_several_blocks(place):
    import cupy

    a, b = cupy.asarray(normal(9000, 17000, dtype="d")), cupy.asarray(normal(17000, 700, dtype="d"))
    a[8990, :9000] *= 1e-9
    b[9000:, 3] *= 1e-9
    assert ps.select(a, b, precision="accurate", gpu="RTX 4090").precision == "split_f64"
    found = ps.matmul(a, b, precision="accurate", gpu="RTX 4090")
    assert float((abs(found - a @ b) / (abs(a) @ abs(b))).max()) <= BOUND
    assert element_error(found[8985:, :8], wide(a[8985:]), wide(b[:, :8])) <= BOUND
