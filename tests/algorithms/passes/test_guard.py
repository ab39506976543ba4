"""Inputs that break other libraries."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.plain import repairing
from precision_select.dtypes import BF16, F16

from ...support import (
    EMULATED,
    GPU,
    GPU_CLASSIC,
    HOST,
    error,
    everywhere,
    limit,
    mixed_units,
    normal,
    on,
    on_devices,
    on_gpu,
    on_host_and_devices,
    to_host,
    wide,
)

CHOICES = {
    "f16_f16": {"precision": "f16_f16"},
    "f16_f32": {"precision": "f16_f32"},
    "auto": {},
    "auto on geforce": {"gpu": "geforce"},
}


@pytest.fixture(params=CHOICES)
def run(request, place):
    def gemm(*arrays, **keywords):
        return to_host(ps.gemm(*place.put(*arrays), **keywords, **CHOICES[request.param]))

    return gemm


@pytest.fixture
def size(place):
    return 4 if place.name == EMULATED else 1024


hard_input = on(HOST, EMULATED, GPU, GPU_CLASSIC)


def full(rows, columns, value, dtype=np.float32):
    return np.full((rows, columns), value, dtype)


@hard_input
def test_a_sum_beyond_fp16(run, size):
    assert np.all(run(full(size, 4096, 8), full(4096, size, 4)) == 131072)


@hard_input
def test_partial_sums_beyond_fp16(run, size):
    b = np.vstack([full(2048, size, 8), full(2048, size, -8)])
    assert np.all(run(full(size, 4096, 8), b) == 0)


@hard_input
def test_an_input_beyond_fp16(run, size):
    a = full(size, 256, 1)
    a[0, 0] = 1e5
    result = run(a, full(256, size, 2**-7))
    np.testing.assert_allclose(result[0], 783.24, rtol=0.01)
    assert np.all(result[1:] == 2)


@hard_input
def test_rows_of_very_different_scale(run, size):
    a, b = normal(size, 4096) * np.float32(1e-3), normal(4096, max(size, 64)) * np.float32(0.02)
    a[0] *= 1e10
    assert error(run(a, b), wide(a) @ wide(b), axis=-1) < 0.005


@hard_input
def test_inputs_below_fp16(run, size):
    assert np.all(run(full(size, 256, 2**-27), full(256, size, 1024)) == 2**-9)


@hard_input
def test_a_sum_that_would_stall(run, place, size):
    size = 64 if place.is_host else size  # imitating an FP16 accumulator is slow
    assert np.all(run(full(size, 65536, 1), full(65536, size, 1)) == 65536)


@hard_input
def test_alpha_beyond_fp16(run, size):
    result = run(full(size, 64, 1, F16), full(64, size, 1, F16), alpha=2**17, out_dtype="f32")
    assert result.dtype == np.float32 and np.all(result == 8388608)


@hard_input
@pytest.mark.parametrize(("c", "beta", "expected"), [(7, 1, 7), (np.nan, 0, 0)])
def test_empty_k(run, size, c, beta, expected):
    result = run(full(size, 0, 1), full(0, size, 1), full(size, size, c), beta=beta)
    assert result.shape == (size, size) and np.all(result == expected)


@hard_input
def test_float16_keeps_its_bits_on_a_professional_card(place, size):
    a, b = place.put(full(size, 256, 1 + 2**-9, F16), full(256, size, 1, F16))
    assert np.all(to_host(ps.matmul(a, b, out_dtype="f32", gpu="professional")) == 256.5)


@everywhere
def test_float64_alpha_keeps_its_bits(place):
    a, b = place.put(full(4, 8, 1, np.float64), full(8, 4, 1, np.float64))
    assert np.all(to_host(ps.gemm(a, b, alpha=1 + 2**-40)) == 8 + 2**-37)


@on_host_and_devices
@pytest.mark.parametrize("precision", ["f16_f16", "f16_f32", "split_f32"])
@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e35, 1e-35), (1e-41, 1e30), (5e37, 1e-3), (1e-20, 1e-17)])
@pytest.mark.parametrize("order", "CF")
def test_any_fp32_magnitude(place, precision, a_scale, b_scale, order):
    a, b = ((wide(normal(32, 64)) * scale).astype(np.float32, order=order) for scale in (a_scale, b_scale))
    assert error(ps.matmul(*place.put(a, b.T), precision=precision), wide(a) @ wide(b).T, -1) < limit(precision)


@on_host_and_devices
def test_float64_magnitudes_in_a_named_precision(place):
    a, b = wide(normal(8, 64)) * 1e300, wide(normal(64, 8)) * 1e-200
    assert error(wide(ps.matmul(*place.put(a, b), precision="f16_f32")) / 1e100, a @ b / 1e100) < limit("f16_f32")


@everywhere
@pytest.mark.parametrize("precision", ps.Precision)
@pytest.mark.parametrize("alpha", [1, 0])
def test_non_finite_exactly_where_numpy_is(place, precision, alpha):
    a, b = normal(16, 40), normal(40, 16)
    a[1, 3], a[2, 39], a[3, 0], a[4], b[7, 5], b[3, 2] = np.inf, np.nan, -np.inf, 0, np.inf, 0
    b[:, 9] = 1  # exact in 16 bits, so the split's low part is zero and meets an infinity
    with np.errstate(invalid="ignore"):
        exact = alpha * (wide(a) @ wide(b))
    result = wide(ps.gemm(*place.put(a, b), alpha=alpha, precision=precision))
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(result[~finite], np.nan if precision == "f8_f32" else exact[~finite])
    np.testing.assert_allclose(result[finite], exact[finite], atol=20 * limit(precision))


@on_host_and_devices
@pytest.mark.parametrize("precision", ps.Precision)
def test_the_largest_float32_stays_finite(place, precision):
    """As in a mask made of finfo.min."""
    a, b = full(128, 128, 0), full(128, 128, 0)
    a[:, 0], b[0, 1:3] = np.finfo(np.float32).min, (0.5, 1)
    for left, right in ((a, b), (b.T.copy(), a.T.copy())):
        result = wide(ps.matmul(*place.put(left, right), precision=precision))
        np.testing.assert_allclose(result, wide(left) @ wide(right), rtol=max(2**-7, limit(precision)))


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("addend", ["c", "c as out", "bias"])
@pytest.mark.parametrize(("rows", "columns"), [([0], []), ([], [0]), ([0, 5, 39], [0, 1, 47]), ([7], [9])])
def test_tf32_keeps_the_largest_float32_in_any_row_or_column(place, dtype, addend, rows, columns):
    a, b, c = normal(2, 40, 64, dtype=dtype), normal(64, 48, dtype=dtype), normal(2, 40, 48, dtype=dtype)
    a[..., :2], b[:2] = 0, 0
    a[1, rows, 0], b[1, columns], b[0, 3], a[0, 2, 5] = np.finfo(dtype).max, np.finfo(dtype).min, 2**-126, np.nan
    exact, bias = wide(a) @ wide(b), c[0, 0]
    placed_a, placed_b, placed_c, placed_bias = place.put(a, b, c, bias)
    if addend == "bias":
        result, exact = ps.linear(placed_a, placed_b.T, placed_bias, precision="tf32"), exact + bias
    else:
        out = placed_c if addend == "c as out" else None
        result, exact = (
            ps.gemm(placed_a, placed_b, placed_c, alpha=2, beta=3, out=out, precision="tf32"),
            2 * exact + 3 * c,
        )
    np.testing.assert_allclose(wide(result), exact, atol=0.05)


@on_devices
@pytest.mark.parametrize(("m", "n", "k"), [(70, 130, 40), (3, 70, 5000), (600, 260, 8), (600, 5, 8)])
@pytest.mark.parametrize("order", "CF")
def test_tf32_is_repaired_by_regions_and_slices(place, monkeypatch, m, n, k, order):
    monkeypatch.setattr(repairing, "_LEAST_BLOCKS", 2 if k < 5000 else 128)
    a, b = normal(m, k), np.asarray(normal(k, n), order=order)
    a[:, -1], b[-1], a[:, 0], b[0] = 0, 2**-126, 2**-126, 0
    a[[0, -1], -1], b[0, n // 2], a[1, 3] = np.finfo(a.dtype).min, np.finfo(b.dtype).max, np.inf
    placed_a, placed_b, out = place.put(a, b, np.zeros((m, n), a.dtype, order))
    for _ in range(2):  # the second time, scratch memory holds what the first left
        result = ps.matmul(placed_a, placed_b, out=out, precision="tf32")
        np.testing.assert_allclose(wide(result), wide(a) @ wide(b), atol=3e-3 * k**0.5)


@on(HOST, GPU)
def test_limit_a_huge_term_swallows_the_rest_of_its_piece(place):
    a = full(2048, 4096, 1)
    a[:, 0] = 33000
    a, b = place.put(a[: 8 if place.is_host else None], full(4096, 2048, 1))
    misses = {p: abs(to_host(ps.linear(a, b.T, precision=p))[0, 0] / 37095 - 1) for p in ("f16_f16", "bf16_f32")}
    assert 0.10 < misses["f16_f16"] < 0.12 and misses["bf16_f32"] < 0.0008


@on_host_and_devices
@pytest.mark.parametrize(("precision", "kept", "lost"), [("f16_f16", 20, 32), ("f16_f32", 28, 40)])
def test_limit_values_far_below_the_largest_of_their_row_lose_bits(place, precision, kept, lost):
    def miss(below, precision):
        # The second row and column are ordinary, so balancing has nothing to even out.
        a, b = place.put(np.float32([[1, 1.2345 * 2.0**-below], [1, 1]]), np.float32([[0, 1], [1, 1]]))
        return abs(to_host(ps.matmul(a, b, precision=precision))[0, 0] * 2.0**below / 1.2345 - 1)

    assert miss(kept, precision) < 2**-11
    assert miss(lost, precision) > 0.1 > 2**-8 > miss(lost, "bf16_f32")


@on_gpu
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "f16_f32", "tf32_f32"])
@pytest.mark.parametrize("k", [256, 4096, 16384])
def test_the_host_imitates_the_gpu_within_a_factor_of_two(place, precision, k):
    a, b = normal(2048, k), normal(k, 2048)
    exact = wide(a[:64]) @ wide(b)
    on_card = error(ps.matmul(*place.put(a, b), precision=precision)[:64], exact)
    assert 0.5 < error(ps.matmul(a[:64], b, precision=precision), exact) / on_card < 2


@everywhere
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_16_bit_result_is_rounded_once(place, dtype):
    """Partial sums far beyond the result's range and precision, as split-K would store them."""
    a, b = full(2, 8192, 64, dtype), np.vstack([full(4096, 2, 64, dtype), full(4096, 2, -64, dtype)])
    b[-1] = -63
    assert np.all(wide(ps.matmul(*place.put(a, b), gpu="professional")) == 64)


@on_devices
@pytest.mark.parametrize(("precision", "k"), [("f8_f32", 2056), ("f16_f16", 2056), ("f16_f32", 2**15 + 8)])
def test_long_16_bit_rows_are_converted_as_their_fp32_values_are(place, precision, k):
    rows = 300 if place.is_gpu else 3
    a, b = (x.astype(BF16) for x in mixed_units(rows, 5, k))
    a[1, -1], a[2, 3] = np.inf, np.nan
    found, expected = (
        wide(ps.linear(*place.put(a.astype(dtype), b.T.astype(dtype, "C")), precision=precision, out_dtype="f32"))
        for dtype in (BF16, np.float32)
    )
    np.testing.assert_array_equal(found, expected)
    assert error(found[0], wide(a[0]) @ wide(b)) < 2 * limit(precision) and not np.isfinite(found[1:3]).any()
