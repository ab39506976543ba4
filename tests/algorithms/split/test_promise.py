"""What `accurate` promises in float32 beyond each element's bound: exact cases, no bias, and no drift."""

import numpy as np
import pytest

import precision_select as ps

from ...support import error, normal, on_gpu, on_host_and_devices, selections, to_host, wide
from .forms import both_forms


@on_host_and_devices
@both_forms
@pytest.mark.parametrize("name", selections(1))
@pytest.mark.parametrize("dtype", ["f", "F"])
def test_selections_are_as_exact_as_fp32s(place, method, name, dtype):
    k = 2100 if place.is_gpu else 40
    selecting, values = selections(k)[name].astype(dtype), normal(k, 150 if place.is_gpu else 12, dtype=dtype)
    values[:, ::2] = 300 + values[:, ::2] / 100  # neighbours differ in their last bits
    exact, (a, b) = wide(selecting) @ wide(values), place.put(selecting, values)
    is_exact = exact.astype(dtype) == exact
    for found in (to_host(ps.matmul(a, b, precision=method)), to_host(ps.matmul(b.T, a.T, precision=method)).T):
        assert np.array_equal(found[is_exact], exact[is_exact]) and is_exact.mean() > 0.2
        np.testing.assert_allclose(found, exact, rtol=2.0**-22)


@on_host_and_devices
@both_forms
def test_whole_numbers_stay_exact(place, method):
    random, k = np.random.default_rng(0), 2100 if place.is_gpu else 48
    one_hot, ids = np.eye(k)[random.integers(k, size=20)], random.integers(2**23, 2**24, (k, 18))
    counts = random.integers(1500, 2048, (20, k)) * (np.arange(k) < 4), random.integers(1500, 2048, (k, 18))
    wide_ones = random.integers(2049, 2896, (20, k)) * (np.arange(k) < 2), random.integers(2049, 2896, (k, 18))
    signs, masks = random.integers(-1, 2, (20, k)), random.random((20, k)) < 0.9
    cases = [(one_hot, ids), (31 * one_hot, ids // 32), counts, wide_ones, (masks, masks.T), (signs, ids // k)]
    for a, b in (*cases, (np.tri(k)[-20:], ids // k)):
        exact = a.astype(float) @ b
        assert (abs(a.astype(float)) @ b).max() < 2**24
        assert np.array_equal(to_host(ps.matmul(*place.put(a.astype("f"), b.astype("f")), precision=method)), exact)


@on_host_and_devices
@both_forms
@pytest.mark.parametrize("k", [64, 1000, 16384])
def test_the_error_in_norm_and_the_bias(place, method, k):
    m = 256 if place.is_gpu else 16
    k = k if place.is_gpu or place.is_host else min(k, 300)
    a, b = normal(m, k), normal(k, m)
    ours, native = (error(ps.matmul(*place.put(a, b), precision=x), wide(a) @ wide(b)) for x in (method, "f32"))
    assert ours <= max(3e-7, native)
    for left, right in ((abs(a), abs(b)), (a + 10, b + 10), (a + 1000, abs(b))):
        found = to_host(ps.matmul(*place.put(left, right), precision=method))
        assert abs((found / (wide(left) @ wide(right)) - 1).mean()) <= 2.5e-7


def iterated(place, step, start, times, method):
    """The errors of ours and of FP32, and both results."""

    def run(x, precision):
        for _ in range(times):
            x = step(x, precision)
        return to_host(x)

    exact = run(place.put(wide(start)), "f64")
    ours, native = (run(place.put(start), precision) for precision in (method, "f32"))
    return error(ours, exact), error(native, exact), ours, exact


@on_gpu
@both_forms
@pytest.mark.parametrize("side", [256, 2048])
def test_300_products_with_a_rotation(place, method, side):
    rotation = place.put(np.linalg.qr(normal(side, side, dtype="d"))[0].astype("f"))
    ours, native, found, exact = iterated(
        place, lambda x, precision: ps.matmul(rotation, x, precision=precision), normal(side, 256), 300, method
    )
    assert ours <= max(3e-5, 2 * native)
    assert abs(np.linalg.norm(wide(found)) / np.linalg.norm(exact) - 1) < 3e-5


@on_gpu
@both_forms
def test_repeated_squaring(place, method):
    """As in `expm`. The diagonal's sums have one large term, beside which tensor cores cut the others."""
    start = np.eye(4096, dtype=np.float32) + normal(4096, 4096) / 4096
    ours, native, *_ = iterated(place, lambda x, precision: ps.matmul(x, x, precision=precision), start, 6, method)
    assert ours < 2 * native


@on_gpu
@both_forms
def test_transforms_of_temperatures_there_and_back(place, method):
    """A large mean in an orthogonal basis, as in a spectral model of the weather."""
    points = np.arange(1024)
    basis = np.cos(np.pi * (points + 0.5) * points[:, None] / 1024) * np.sqrt((2 - (points[:, None] == 0)) / 1024)
    basis = place.put(basis.astype("f"))

    def step(x, precision):
        return ps.matmul(basis.T, ps.matmul(basis, x, precision=precision), precision=precision)

    ours, native, *_ = iterated(place, step, 280 + 10 * normal(1024, 512), 6, method)
    assert ours < max(2 * native, 12 * 2.5e-7)
