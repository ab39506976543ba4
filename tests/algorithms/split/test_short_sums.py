"""Short sums on every kind of operand, element by element."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.split import planner, tilings
from precision_select.dtypes import BF16

from ...support import (
    HARD_DATA,
    element_error,
    error,
    hard_operands,
    layouts,
    normal,
    on_devices,
    on_gpu,
    on_host_and_devices,
    random_weight,
    slow,
    to_host,
    wide,
)
from .forms import USUAL, all_ways, both_forms

BOUND = 2e-6


@on_host_and_devices
@all_ways
@pytest.mark.parametrize("name", HARD_DATA)
def test_every_element_is_within_the_bound(place, method, name):
    a, b = hard_operands(name, *((300, 260, 4100) if place.is_gpu else (20, 24, 100)))
    left, right = place.put(a, b)
    native = element_error(ps.matmul(left, right, precision="f32"), a, b)
    assert element_error(ps.matmul(left, right, precision=method), a, b) <= max(BOUND, 2 * native)


@on_host_and_devices
def test_the_guarded_split_would_miss_that_bound(place):
    a, b = hard_operands("kernel", 20, 24, 100)
    assert element_error(ps.matmul(*place.put(a, b), precision="split_f32"), a, b) > 100 * BOUND


@on_devices
@all_ways
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [("rows", "rows"), *slow(("columns", "columns"), ("unaligned", "stepped"), ("stepped", "unaligned"))],
)
def test_every_layout(place, method, dtype, of_a, of_b):
    a, b = hard_operands("softmax", *((516, 260, 1100) if place.is_gpu else (68, 20, 44)), dtype)
    assert element_error(ps.matmul(*place.put(layouts(a)[of_a], layouts(b)[of_b]), precision=method), a, b) <= BOUND


@on_host_and_devices
@all_ways
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((2, 17, 21), (2, 21, 18)),
        *slow(((2, 1, 17, 5), (3, 5, 18)), ((33,), (33, 5)), ((5, 33), (33,)), ((9, 1), (1, 7))),
    ],
)
def test_batches_and_vectors(place, method, of_a, of_b):
    a, b = normal(*of_a) + 10, normal(*of_b, seed=1) + 10
    assert element_error(ps.matmul(*place.put(a, b), precision=method), a, b) <= BOUND


@on_host_and_devices
@all_ways
@pytest.mark.parametrize("dtype", [np.float32, *slow(np.complex64)])
@pytest.mark.parametrize("order", ["C", *slow("F")])
def test_alpha_c_and_a_bias(place, method, dtype, order):
    a, b, c = normal(20, 40, dtype=dtype), normal(40, 24, dtype=dtype), normal(20, 24, dtype=dtype).copy(order)
    left, right, out, bias = place.put(a, b, c, c[0].copy())
    assert error(ps.linear(left, right.T, bias, precision=method), wide(a) @ wide(b) + c[0]) < 3e-7
    assert ps.gemm(left, right, out, alpha=-0.5, beta=2, out=out, precision=method) is out
    assert error(out, -0.5 * wide(a) @ wide(b) + 2 * c) < 3e-7


@on_host_and_devices
@all_ways
def test_an_operand_may_be_the_result(place, method):
    a, b = normal(72, 72), normal(72, 72, seed=1)
    left, right = place.put(a, b)
    assert element_error(ps.matmul(left, right, out=left, precision=method), a, b) <= BOUND


@on_host_and_devices
@both_forms
@pytest.mark.parametrize(
    ("of_a", "of_b"), [(np.float64, np.float64), *slow((BF16, np.float32), (np.float32, np.complex64))]
)
def test_other_types(place, method, of_a, of_b):
    a, b = normal(20, 37, dtype=of_a), normal(37, 18, dtype=of_b)
    assert error(ps.matmul(*place.put(a, b), precision=method), wide(a) @ wide(b)) < 3e-7


@on_host_and_devices
def test_weights(place):
    x, w = normal(20, 64), normal(24, 64)
    quantized, values = random_weight(place, "q8_0", 24, 64)
    for weight, exact in ((ps.prepare(place.put(w), precision="split_tf32"), wide(w)), (quantized, values)):
        assert error(ps.linear(place.put(x), weight, precision="split_tf32"), x @ exact.T) < 3e-7


@on_host_and_devices
@all_ways
def test_infinities_and_nans_fall_where_fp32s_do(place, method):
    a, b = normal(20, 40) + 10, normal(40, 18) + 10
    a[1, 2], a[2, 3], a[2, 4], a[3, 5], b[7, 6], b[2, 1], b[2, 2] = np.inf, np.inf, -np.inf, np.nan, -np.inf, 0, -3
    with np.errstate(all="ignore"):
        exact = wide(a) @ wide(b)
    np.testing.assert_allclose(to_host(ps.matmul(*place.put(a, b), precision=method)), exact, rtol=BOUND)


@on_host_and_devices
@all_ways
@pytest.mark.parametrize("scale", [1e-42, 1e-35, 1e35, None])
def test_the_ends_of_the_range(place, method, scale):
    a = normal(20, 40) * np.float32(scale) if scale else np.sign(normal(20, 40)) * np.finfo("f").max
    b = normal(40, 18) * np.float32(1e30 if scale and scale < 1 else 1e-10)
    assert element_error(ps.matmul(*place.put(a, b), precision=method), a, b) <= BOUND


def launches_of(observed, entry):
    return [step for step in observed[-1].plan.steps if getattr(step, "kernel", None) and step.kernel.entry == entry]


@on_devices
@all_ways
@pytest.mark.parametrize("name", ["mean", *slow("constant", "normal")])
def test_a_long_k_is_spread_over_the_card(place, observed, method, name):
    a, b = hard_operands(name, *((96, 80, 400_000) if place.is_gpu else (8, 8, 1500)))
    assert element_error(ps.matmul(*place.put(a, b), precision=method), a, b) <= BOUND
    assert launches_of(observed, "multiply")[0].programs > (100 if place.is_gpu else 1)


@on_devices
@all_ways
@pytest.mark.parametrize("dtype", [np.float32, *slow(np.complex64)])
def test_operands_whose_parts_have_no_room_are_taken_in_runs(place, observed, monkeypatch, method, dtype):
    monkeypatch.setattr(planner, "MOST_SCRATCH_BYTES", 0)
    monkeypatch.setattr(planner, "_SHORTEST_RUN", 256)
    a, b, c = normal(12, 700, dtype=dtype), normal(700, 20, dtype=dtype), normal(12, 20, dtype=dtype)
    left, right, out = place.put(a, b, c)
    ps.gemm(left, right, out, alpha=3, beta=-2, out=out, precision=method)
    assert error(out, 3 * wide(a) @ wide(b) - 2 * c) < 3e-7 and len(launches_of(observed, "certify")) == 3


@on_devices
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_line_that_grows_beyond_its_first_values_is_scaled_again(place, monkeypatch, order):
    monkeypatch.setattr(planner, "slices_for", lambda *_: 1)
    a, b = normal(5, 9000), normal(9000, 3)
    a[1, :8500] *= 1e-6
    a[2, :8500], b[-1, 1] = 0, 1e5
    assert element_error(ps.matmul(*place.put(a.copy(order), b.copy(order)), precision=USUAL), a, b) <= BOUND


@on_devices
@pytest.mark.parametrize("doubted_row", [3, 70, 130])
def test_a_large_tile_stores_only_its_half_that_is_vouched_for(place, observed, monkeypatch, doubted_row):
    monkeypatch.setattr(tilings, "_LEAST_LARGE_TERMS", 0)
    monkeypatch.setattr(tilings, "_LEAST_LARGE_ROWS", 0)
    a, b, c = normal(150, 70), normal(70, 140), normal(150, 140)
    a[doubted_row] = np.arange(70) == 5
    left, right, out = place.put(a, b, c)
    ps.gemm(left, right, out, out=out, precision=USUAL)
    assert error(out, wide(a) @ wide(b) + c, axis=-1) < 3e-7 and launches_of(observed, "multiply")[0].programs == 4
    assert np.array_equal(to_host(out)[doubted_row], b[5] + c[doubted_row])
    gram = to_host(ps.matmul(left, left.T, precision=USUAL))
    assert np.array_equal(gram, gram.T) and element_error(gram, a, a.T) <= BOUND


@on_gpu
@all_ways
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_many_tiles_of_which_a_few_are_doubted(place, method, layout):
    a, b = hard_operands("normal", 4100, 4360, 100)
    a[5, 5], b[5, 4000] = 1e36, 0
    found = ps.matmul(*place.put(layouts(a)[layout], layouts(b)[layout]), precision=method)
    assert element_error(found, a, b) <= BOUND


@on_host_and_devices
@both_forms
def test_a_rows_result_does_not_depend_on_the_other_rows(place, method):
    a, b = normal(40, 100) + 10, normal(100, 24)
    others = np.concatenate([a[:1], 1e6 * normal(39, 100) - 1e7])
    first, second = (to_host(ps.matmul(*place.put(x, b), precision=method))[0] for x in (a, others))
    assert np.array_equal(first, second)
