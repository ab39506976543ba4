"""The kernel of short FP16 sums on every kind of operand, and its range."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.f16_sums.imitation import failing_tiles, short_sums
from precision_select.algorithms.f16_sums.launches import TILINGS
from precision_select.algorithms.passes import unpacking
from precision_select.dtypes import BF16, F16, F32, unit_roundoff

from ...support import (
    HARD_DATA,
    contract_error,
    element_error,
    error,
    hard_operands,
    layouts,
    mixed_units,
    normal,
    on_devices,
    on_gpu,
    on_host_and_devices,
    random_weight,
    slow,
    to_host,
    wide,
)
from .forms import SHORT, SMALLEST, all_tilings, entries

BOUND, TYPICAL = 2e-3, 5e-4
both_types = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
all_types = pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)


def sums_of(place, a, b, method=SHORT):
    """Before they are rounded."""
    return to_host(ps.matmul(*place.put(a, b), precision=method, out_dtype=F32))


def limit(dtype):
    return TYPICAL * (1.5 if dtype == F32 else 1) + unit_roundoff(dtype) / 2


@on_host_and_devices
@all_tilings
@all_types
def test_normal_data_has_the_error_of_short_sums_however_long_k_is(place, method, dtype):
    m, n, k = (300, 264, 16384) if place.is_gpu else (70, 136, 1000)
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T
    assert 1e-4 < error(sums_of(place, a, b, method), wide(a) @ wide(b)) < limit(F32)  # FP32 sums would have less


@on_host_and_devices
@both_types
@pytest.mark.parametrize("name", [*HARD_DATA[:3], "triangular", "sparse", "whole numbers"])
def test_every_element_is_within_the_bound(place, dtype, name):
    a, b = hard_operands(name.replace("whole numbers", "mean"), *((300, 264, 4104) if place.is_gpu else (20, 24, 200)))
    a, b = (x.round() if name == "whole numbers" else x for x in (a, b))
    a, b = (np.where(abs(x) < 0.01, 0, x).astype(dtype) for x in (a, b))  # the bound leaves underflow aside
    assert element_error(sums_of(place, a, b), a.astype(F32), b.astype(F32)) <= BOUND


@on_host_and_devices
@all_types
def test_one_huge_value_does_not_swallow_the_others(place, dtype):
    x, w = np.ones((16, 4096), dtype), np.ones((16, 4096), dtype)
    x[:, 0] = 33000
    assert error(sums_of(place, x, w.T), wide(x) @ wide(w).T) < BOUND


@on_devices
@both_types
def test_a_layer_is_one_launch_with_no_temporary(place, observed, dtype):
    x, w, bias = normal(2, 40, 200, dtype=dtype), normal(136, 200, dtype=dtype), normal(136, dtype=dtype)
    result = ps.linear(*place.put(x, w, bias), precision=SHORT)
    assert result.dtype == dtype and error(result, wide(x) @ wide(w).T + wide(bias)) < limit(dtype)
    assert entries(observed[0]) == ["sum_in_fp16"] and observed[0].plan.scratch_bytes == 0


@on_devices
@all_types
@pytest.mark.parametrize("sizes", [(72, 136, 200), (67, 131, 77)], ids=str)
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [("rows", "rows"), *slow(("columns", "columns"), ("unaligned", "stepped"), ("columns", "unaligned"))],
)
def test_every_layout_and_odd_sizes(place, dtype, sizes, of_a, of_b):
    m, n, k = sizes
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    result = ps.matmul(*place.put(layouts(a)[of_a], layouts(b)[of_b]), precision=SMALLEST)
    assert error(result, wide(a) @ wide(b), axis=-1) < 1.5 * limit(dtype)


@on_gpu
@both_types
def test_large_odd_operands_are_padded_and_an_odd_result_needs_no_copy(place, observed, dtype):
    for n, k, is_copied in ((1001, 520, False), (1000, 523, True)):
        x, w = normal(700, k, dtype=dtype), normal(n, k, dtype=dtype)
        assert error(ps.linear(*place.put(x, w), precision=SHORT), wide(x) @ wide(w).T, axis=-1) < limit(dtype)
        assert (len(entries(observed[-1])) > 1) == is_copied


@on_host_and_devices
@pytest.mark.parametrize("dtype", [BF16, *slow(F32)], ids=str)
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((2, 17, 24), (2, 24, 18)),
        *slow(((2, 1, 2, 17, 8), (3, 1, 8, 18)), ((33,), (33, 5)), ((5, 33), (33,)), ((9, 1), (1, 7))),
    ],
)
def test_batches_and_vectors(place, dtype, of_a, of_b):
    a, b = (normal(*of_a) + 3).astype(dtype), (normal(*of_b, seed=1) + 3).astype(dtype)
    assert error(sums_of(place, a, b, SMALLEST), wide(a) @ wide(b)) < BOUND


@on_host_and_devices
@pytest.mark.parametrize("dtype", [F16, *slow(BF16, F32, np.dtype("F"), np.dtype("d"))], ids=str)
@pytest.mark.parametrize("order", ["C", *slow("F")])
@pytest.mark.parametrize("of_c", ["out", *slow(((40, 1),))], ids=str)
def test_alpha_c_and_out(place, dtype, order, of_c):
    a, b = normal(40, 72, dtype=dtype), normal(72, 24, dtype=dtype)
    out = np.asarray(normal(40, 24, dtype=dtype), order=order)
    c = out if of_c == "out" else normal(*of_c, dtype=dtype)
    exact, (a, b, c, out) = 0.5 * wide(a) @ wide(b) - 3 * wide(c), place.put(a, b, c, out)
    ps.gemm(a, b, out if of_c == "out" else c, alpha=0.5, beta=-3, out=out, precision=SMALLEST)
    assert error(out, exact) < 1.5 * TYPICAL + unit_roundoff(dtype)


@on_devices
def test_out_may_be_an_operand(place):
    a, b = normal(136, 136, dtype=F16), normal(136, 136, dtype=F16, seed=1)
    left, right = place.put(a, b)
    assert error(ps.matmul(left, right, out=left, precision=SMALLEST), wide(a) @ wide(b)) < limit(F16)


@on_host_and_devices
@all_types
def test_an_array_times_its_transpose_is_symmetric(place, dtype):
    x = (normal(150, 72) + 1).astype(dtype)
    placed = place.put(x)
    result = to_host(ps.matmul(placed, placed.T, precision=SMALLEST))
    assert np.array_equal(result, result.T) and error(result, wide(x) @ wide(x).T) < limit(dtype)


@on_host_and_devices
def test_float32_is_scaled_balanced_and_centred(place, observed):
    a, b = mixed_units(40, 48, 200, decades=8)
    a *= np.logspace(-20, 20, 40, dtype="f")[:, None]
    assert error(sums_of(place, a, b), wide(a) @ wide(b), axis=-1) < 2 * limit(F32)
    a, b = 1000 + normal(40, 200), normal(200, 48)
    b -= b.mean(0)
    assert error(sums_of(place, a, b), wide(a) @ wide(b)) < 2 * limit(F32)
    assert place.is_host or entries(observed[-1])[-1] == "sum_in_fp16"


@on_host_and_devices
@pytest.mark.parametrize("method", [SHORT, *slow(SMALLEST)], ids=["large", "small"])
@pytest.mark.parametrize("axis", [0, 1])
def test_bfloat16_lines_of_any_size_side_by_side(place, method, axis):
    a, b = normal(140, 136), normal(140, 136, seed=1)
    for sizes in (np.logspace(-30, 30, 140), np.where(np.arange(140) == 77, 1e-7, 1)):
        scaled = (a * sizes[:, None]).astype(BF16)
        left, right = (scaled, b.astype(BF16).T) if axis else (b.astype(BF16), scaled.T)
        assert error(sums_of(place, left, right, method), wide(left) @ wide(right), axis) < limit(F32)


@on_host_and_devices
@both_types
@pytest.mark.parametrize("size", [1e-4, 3000])
def test_sums_that_underflow_or_overflow_are_computed_again(place, dtype, size):
    a, b = (size * normal(20, 512)).astype(dtype), (normal(512, 24) * (0.02 if size < 1 else 20)).astype(dtype)
    assert error(sums_of(place, a, b), wide(a) @ wide(b)) < 1e-5


@on_host_and_devices
@pytest.mark.parametrize(("of_a", "of_b"), [(BF16, BF16), (BF16, F16)], ids=str)
@pytest.mark.parametrize("swaps", [False, True])
def test_a_tiny_channel_that_meets_a_huge_one_is_not_lost(place, of_a, of_b, swaps):
    a, b = 0.05 * normal(20, 128), 0.05 * normal(128, 24)
    a[:, 5], b[5] = 2e-8, 6e4
    a, b = a.astype(of_a), b.astype(of_b)
    a, b = (b.T, a.T) if swaps else (a, b)
    assert error(short_sums(a, b.T), wide(a) @ wide(b)) > 10 * BOUND
    assert error(sums_of(place, a, b), wide(a) @ wide(b)) < 1e-5


@on_host_and_devices
@both_types
def test_massive_activations_and_a_few_subnormal_values_are_not_computed_twice(place, dtype):
    x, w = normal(130, 512), 0.02 * normal(136, 512)
    x[0, 7], x[:, 100], x[:, 3], w[:, 9] = 8000, 60, 1e-6, 1e-7
    x, w = x.astype(dtype), w.astype(dtype)
    assert not failing_tiles(short_sums(x, w), x, w, TILINGS[0]).any()
    errors = np.linalg.norm(sums_of(place, x, w.T) - (exact := wide(x) @ wide(w).T), axis=1) / np.linalg.norm(
        exact, axis=1
    )
    assert errors[1:].min() > 1e-4 and errors.max() < limit(F32)


@on_host_and_devices
@all_types
def test_infinities_and_nans_stay_in_their_places(place, dtype):
    a, b = normal(70, 72, dtype=dtype), normal(72, 80, dtype=dtype)
    a[1, 3], a[66, 70], b[5, 79], b[3, 2] = np.inf, np.nan, -np.inf, 0
    with np.errstate(invalid="ignore"):
        exact = np.einsum("ik,kj->ij", wide(a), wide(b))
    np.testing.assert_allclose(sums_of(place, a, b, SMALLEST), exact, atol=0.05)


@on_host_and_devices
@all_types
def test_the_estimate_holds_where_runs_of_terms_cancel(place, dtype):
    worst = 0
    for value in (1.2345678, 1.777, 1.031):
        a = np.tile(np.repeat([value, -1, 1 - value], 64), (8, 8)).astype(dtype)
        b = np.full((a.shape[1], 8), 1.37, dtype)
        worst = max(worst, contract_error(sums_of(place, a, b), a, b))
    decision = ps.select(a, b, precision=SHORT, out_dtype=F32)
    assert 2 * TYPICAL < worst < decision.expected_error


@on_host_and_devices
@all_types
def test_prepared_and_quantized_weights_get_short_sums(place, observed, monkeypatch, dtype):
    monkeypatch.setattr(unpacking, "MAX_DEQUANTIZED_BYTES", 2**15)
    x, w = normal(200, 256, dtype=dtype), normal(72, 256)
    x[:, 0] = 300
    with ps.override("class", gpu="RTX 4090", backend="auto"):
        prepared = ps.prepare(place.put(w))
        for weight, values in ((prepared, wide(w)), random_weight(place, "q4_k", 72, 256)):
            result = ps.linear(place.put(x), weight, out_dtype=F32)
            assert error(result, wide(x) @ values.T) < BOUND and "64 terms at a time" in observed[-1].decision.reason
            assert place.is_host or set(entries(observed[-1])) & {"sum_in_fp16", "cuBLAS"} == {"sum_in_fp16"}
        assert place.is_host or (dtype == F32) == (len(entries(observed[-2])) > 1)
