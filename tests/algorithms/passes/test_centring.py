"""Data with a mean, judged by the answers that a program takes from the product."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.passes import centring
from precision_select.device.launches import Launch
from precision_select.dtypes import BF16

from ...support import (
    element_error,
    everywhere,
    layouts,
    normal,
    on_devices,
    on_gpu,
    on_host_and_devices,
    slow,
    to_host,
    wide,
)

sixteen_bits = pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16"])


def spreads_off(found, a, b, rows=slice(None), columns=slice(None)):
    """The largest error, in units of what a product of data with a spread of 1 and no mean would be."""
    with np.errstate(all="ignore"):
        return abs(to_host(found) - wide(a) @ wide(b))[..., rows, columns].max() / np.sqrt(a.shape[-1])


def with_mean(*shape, mean=100, seed=0):
    return normal(*shape, seed=seed) + np.float32(mean)


@on_host_and_devices
@sixteen_bits
def test_nearest_neighbours_are_found(place, precision):
    queries, points, k = (2048, 8192, 1024) if place.is_gpu else (100, 200, 256)
    q, p = with_mean(queries, k, mean=10), with_mean(points, k, mean=10, seed=1)
    squares = np.square(wide(p)).sum(1)

    def share_found(products):
        return np.mean((squares - 2 * wide(products)).argmin(1) == (squares - 2 * wide(q) @ wide(p).T).argmin(1))

    assert share_found(ps.matmul(*place.put(q, p.T), precision=precision)) >= (0.985 if place.is_gpu else 0.97)
    assert share_found(ps.linear(*place.put(q, p), precision=precision)) < 0.95  # a layer is not centred


@on_host_and_devices
@pytest.mark.parametrize("precision", ["split_f32", *slow("f16_f32"), "split_tf32"])
@pytest.mark.parametrize("every", [1, 2])
def test_a_one_pass_covariance_is_as_good_as_fp32s(place, precision, every):
    count, features = (20000, 512) if place.is_gpu else (600, 32)
    x = normal(count, features)
    x[:, ::every] += np.linspace(10, 100, features // every, dtype="f")
    placed, mean = place.put(x), wide(x).mean(0)

    def error(precision):
        products = wide(ps.matmul(placed.T, placed, precision=precision))
        return abs(products / count - np.outer(mean, mean) - np.cov(wide(x).T, ddof=0)).max()

    # The emulator's FP32 rounds only once.
    assert error(precision) <= max(3 * error("f32"), 4e-3)


@on_devices
@sixteen_bits
@pytest.mark.parametrize(("of_a", "of_b"), [("rows", "rows"), ("columns", "columns"), *slow(("unaligned", "stepped"))])
@pytest.mark.parametrize("k", [37, *slow(1100)])
def test_every_layout(place, precision, of_a, of_b, k):
    a, b = with_mean(35, k, mean=30), with_mean(k, 70, mean=-20)
    assert spreads_off(ps.matmul(*place.put(layouts(a)[of_a], layouts(b)[of_b]), precision=precision), a, b) < 0.03


@on_devices
@pytest.mark.slow
@sixteen_bits
def test_lines_longer_than_a_sketch(place, precision):
    a, b = with_mean(16, 20000, mean=20), with_mean(16, 20000, mean=20, seed=1).T
    assert spreads_off(ps.matmul(*place.put(a, b), precision=precision), a, b) < 0.05


@on_host_and_devices
@sixteen_bits
@pytest.mark.parametrize("has_mean", [slice(1, None, 2), *slow(slice(-30, None), slice(0, None, 5))], ids=str)
def test_only_some_lines_have_a_mean(place, precision, has_mean):
    a, b = normal(256, 64), normal(64, 256)
    a[has_mean] += 100
    b[:, has_mean] += 100
    found = ps.matmul(*place.put(a, b), precision=precision)
    assert spreads_off(found, a, b, has_mean, has_mean) < 0.03


@on_devices
@pytest.mark.parametrize("order", "CF")
def test_the_terms_of_a_long_constant_line_do_not_drift(place, monkeypatch, order):
    monkeypatch.setattr(centring, "_WANTED_BLOCKS", 1)  # as for many lines, each thread then sums a long run
    a, b = np.full((16, 40_000), 1.2345678, "f", order), np.full((40_000, 16), 1.7654321, "f", order)
    assert element_error(ps.matmul(*place.put(a, b), precision="split_f32"), a, b) < 1e-6


@on_host_and_devices
def test_a_mean_in_few_dimensions_and_of_either_sign(place):
    a, b = normal(40, 300), normal(300, 40)
    a[:, [7, 201]] += 500 * np.sign(normal(40, 1))
    b[[7, 201]] += 500
    assert spreads_off(ps.matmul(*place.put(a, b), precision="bf16"), a, b) < 0.03


@on_host_and_devices
@sixteen_bits
@pytest.mark.parametrize("of_b", [(2, 40, 18), *slow([3, 1, 40, 18])])
def test_batches(place, precision, of_b):
    means = 100 * normal(2 if len(of_b) == 3 else 1, 1, 40)
    a, b = normal(2, 20, 40) + means, with_mean(*of_b)
    assert spreads_off(ps.matmul(*place.put(a, b), precision=precision), a, b) < 0.03


@everywhere
@sixteen_bits
def test_alpha_and_c(place, precision):
    a, b, c = with_mean(20, 40), with_mean(40, 24), normal(20, 24)
    found = wide(ps.gemm(*place.put(a, b, c), alpha=-2, beta=3, precision=precision))
    assert spreads_off((found - 3 * c) / -2, a, b) < 0.03


@on_host_and_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "split_f32"])
def test_special_lines_keep_to_themselves(place, precision):
    a, b = with_mean(24, 600), with_mean(600, 20)
    a[0], a[1, 5], a[2, 6], b[7, 0], b[6, 1], b[6, 2] = 0, np.nan, np.inf, -np.inf, 0, -100
    found = to_host(ps.matmul(*place.put(a, b), precision=precision))
    with np.errstate(all="ignore"):
        exact = wide(a) @ wide(b)
    np.testing.assert_array_equal(found[:3], exact[:3])
    np.testing.assert_array_equal(found[:, 0], exact[:, 0])
    # Where an infinity has its partners, they are rounded whole.
    assert spreads_off(found, a, b, slice(3, None), slice(3, None)) < (0.5 if precision == "f16_f16" else 0.2)


@on_host_and_devices
@sixteen_bits
@pytest.mark.parametrize("scale", [1e-22, 1e22])
def test_any_magnitude(place, precision, scale):
    a, b = with_mean(20, 40) * np.float32(scale), with_mean(40, 24) / np.float32(scale)
    assert spreads_off(ps.matmul(*place.put(a, b), precision=precision), a, b) < 0.03


@on_host_and_devices
def test_a_huge_value_overflows_nothing(place):
    a, b = with_mean(20, 40), with_mean(40, 24)
    a[3, 3], b[3] = np.finfo("f").min, 1e-3
    np.testing.assert_allclose(to_host(ps.matmul(*place.put(a, b), precision="bf16")), wide(a) @ wide(b), rtol=1e-2)


@on_host_and_devices
def test_lines_that_convert_without_loss_stay_exact(place):
    a, b = np.rint(with_mean(20, 40)), np.rint(with_mean(40, 24))
    assert np.array_equal(to_host(ps.matmul(*place.put(a, b), precision="bf16")), wide(a) @ wide(b))


@on_host_and_devices
def test_mixed_units_are_balanced_too(place):
    units = np.float32(10) ** np.linspace(-6, 6, 40, dtype="f")
    a, b = with_mean(20, 40, mean=10) * units, with_mean(40, 24, mean=10) / units[:, None]
    np.testing.assert_allclose(to_host(ps.matmul(*place.put(a, b), precision="f16_f32")), wide(a) @ wide(b), rtol=1e-4)


@on_host_and_devices
def test_small_units_are_not_swamped_by_a_large_one_that_varies(place):
    """All lines point along the incomes. A rich row's factor, times the others' ages, would bury its own."""
    table = abs(normal(64, 24)) + np.float32(1)
    table[:, 0] = 1e3 * np.exp(3 * normal(64))
    standardising = np.diag(1 / table.std(0))
    found = ps.matmul(*place.put(table, standardising), precision="bf16")
    np.testing.assert_allclose(to_host(found), wide(table) @ standardising, rtol=3e-2)


@on_devices
def test_where_it_applies(place, observed):
    def is_centred(a, b, precision="bf16", **keywords):
        ps.matmul(a, b, precision=precision, **keywords)
        return any(isinstance(x, Launch) and x.kernel.entry == "measure_lines" for x in observed[-1].plan.steps)

    a, b, narrow = place.put(normal(16, 8), normal(8, 16), normal(8, 16, dtype=BF16))
    assert is_centred(a, b) and is_centred(a, b, op="lm_head")
    assert not (is_centred(a[:15], b) or is_centred(a, narrow) or is_centred(a, b, "tf32"))
    assert not any(is_centred(a, b, op=op) for op in ("attention_scores", "mlp.gradient"))
    assert not is_centred(a, ps.prepare(b.T, precision="bf16").T)


@on_gpu
@sixteen_bits
def test_results_repeat(place, precision):
    a, b = place.put(with_mean(700, 9000), with_mean(9000, 900))
    first, *others = (to_host(ps.matmul(a, b, precision=precision)) for _ in range(5))
    assert all(np.array_equal(first, other) for other in others)
