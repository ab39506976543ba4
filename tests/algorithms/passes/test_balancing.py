"""Data in mixed units, whose terms are alike while their factors are not."""

import numpy as np
import pytest

import precision_select as ps
from precision_select import caches
from precision_select.algorithms.passes import staging
from precision_select.dtypes import BF16, F16, F32, F64

from ...support import EMULATED, GPU, error, limit, mixed_units, normal, on, on_host_and_devices, to_host, wide

REACHED = {"f16_f16": 5e-3, "f16_f32": 1e-3, "split_f32": 2e-5}
guarded = pytest.mark.parametrize("precision", REACHED)


def miss(place, a, b, precision):
    """Of the worst row or column."""
    result, exact = ps.matmul(*place.put(a, b), precision=precision), wide(a) @ wide(b)
    return max(error(result, exact, -1), error(result, exact, -2))


@on_host_and_devices
@guarded
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("decades", [3, 6, 30])
def test_mixed_units(place, precision, orders, decades):
    side, k = (1027, 2048) if place.is_gpu else (21, 300)
    a, b = (np.asarray(x, order=order) for x, order in zip(mixed_units(side, side, k, decades), orders, strict=True))
    assert miss(place, a, b, precision) < REACHED[precision]


@on_host_and_devices
@pytest.mark.parametrize("kind", ["sparse", "one column", "rows of any scale", "a mask", "an outlier", "a dead column"])
def test_balancing_serves_every_row(place, kind):
    (a, b), random = mixed_units(300, 24, 512), np.random.default_rng(0)
    if kind == "sparse":
        a, b = a * (random.random(a.shape) < 0.1), b * (random.random(b.shape) < 0.5)
    elif kind == "rows of any scale":
        a *= np.logspace(-20, 20, 300, dtype=F32)[:, None]
    else:
        a, b = normal(300, 512), normal(512, 24)
    if kind == "one column":
        a[:, 7], b = a[:, 7] * 1e-15, np.eye(512, 24, dtype=F32)
        b[7, 7] = 1e15
    elif kind == "a mask":
        a[:, 0], b[0] = np.finfo(F32).min, 0
    elif kind == "an outlier":
        a[5, 9] = 1e15
    elif kind == "a dead column":
        a[:, 3], b[3] = 0, 1e20
    assert miss(place, a, b, "f16_f32") < 1e-3


@on_host_and_devices
@guarded
@pytest.mark.parametrize("diagonals", [1, 3])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sparse_factor_that_undoes_the_units(place, precision, diagonals, side):
    a, b = mixed_units(40, 260, 260)
    b *= abs(np.subtract.outer(np.arange(260), np.arange(260))) <= diagonals // 2
    assert miss(place, *((a, b) if side == "right" else (b.T, a.T)), precision) < REACHED[precision]


@on_host_and_devices
@pytest.mark.parametrize("shared", [None, "a", "b"])
def test_each_matrix_of_a_batch_has_units_of_its_own(place, shared):
    a, b = (np.stack(x) for x in zip(*(mixed_units(9, 10, 70, seed=0 if shared else i) for i in range(3)), strict=True))
    a, b = a[:, None] * np.float32([1, 3])[:, None, None], b[:, None]
    a, b = a[0] if shared == "a" else a, b[0] if shared == "b" else b
    assert miss(place, a, b, "f16_f32") < 1e-3


@on_host_and_devices
@pytest.mark.parametrize(("dtype", "decades"), [(F16, 3.5), (BF16, 12), (F64, 140)])
def test_mixed_units_of_other_types(place, dtype, decades):
    a, b = mixed_units(12, 12, 200, decades, dtype)
    assert error(ps.matmul(*place.put(a, b), precision="f16_f16", out_dtype=F32), wide(a) @ wide(b), -1) < 5e-3


@on_host_and_devices
@guarded
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_few_long_lines(place, precision, orders):
    operands = mixed_units(16, 16, 2**21) if place.is_gpu else mixed_units(3, 5, 40_000)
    a, b = (np.asarray(x, order=order) for x, order in zip(operands, orders, strict=True))
    assert error(ps.matmul(*place.put(a, b), precision=precision), wide(a) @ wide(b)) < REACHED[precision]


@on_host_and_devices
@guarded
def test_values_that_are_not_finite_stay_where_they_were(place, precision):
    a, b = mixed_units(12, 12, 64)
    a[:, 5], a[1, 5], a[2, 9], b[3, 4] = 0, np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        exact = wide(a) @ wide(b)
    result = wide(ps.matmul(*place.put(a, b), precision=precision))
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(exact))
    assert error(result[3:, 5:], exact[3:, 5:]) < REACHED[precision]


@on_host_and_devices
@pytest.mark.parametrize("precision", ["f8_f32", "f16_f16", "f16_f32"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_line_that_is_not_finite_does_not_spoil_the_others(place, precision, value):
    a, b = normal(12, 17), normal(17, 12)
    a[:, 1:] *= 1e-20
    b[1:] *= 1e20
    a[0, 3] = value
    result = wide(ps.matmul(*place.put(a, b), precision=precision))
    assert not np.isfinite(result[0]).any() and error(result[1:], wide(a[1:]) @ wide(b)) < limit(precision)


@on(EMULATED, GPU)
@guarded
def test_ordinary_data_is_left_as_it_was(place, monkeypatch, precision):
    operands = place.put(np.maximum(normal(130, 200), 0), normal(200, 20))
    balanced = to_host(ps.matmul(*operands, precision=precision))
    caches.clear()
    monkeypatch.setattr(staging, "reserve_balance", lambda *_: None)
    np.testing.assert_array_equal(to_host(ps.matmul(*operands, precision=precision)), balanced)
    caches.clear()
