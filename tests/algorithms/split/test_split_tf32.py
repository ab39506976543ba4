"""`split_tf32` by both its plans, element by element."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.split.method import CUBLAS_PIECE, KERNEL_PIECE
from precision_select.dtypes import BF16
from precision_select.runtime.lookup import look_up
from precision_select.runtime.operands import Operands
from precision_select.runtime.settings.options import Keywords
from precision_select.runtime.settings.snapshots import snapshot

from ...support import (
    HARD_DATA,
    by_method,
    element_error,
    error,
    everywhere,
    gemms_of,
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

BOUND = 2e-5
IN_KERNEL, ON_CUBLAS = (by_method("split_tf32", piece) for piece in (KERNEL_PIECE, CUBLAS_PIECE))
both_plans = pytest.mark.parametrize("method", [IN_KERNEL, ON_CUBLAS], ids=["kernel", "cublas"])


@on_host_and_devices
@both_plans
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
@both_plans
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [("rows", "rows"), *slow(("columns", "columns"), ("unaligned", "stepped"), ("stepped", "unaligned"))],
)
def test_every_layout(place, method, dtype, of_a, of_b):
    a, b = hard_operands("softmax", *((516, 260, 1100) if place.is_gpu else (68, 20, 44)), dtype)
    assert element_error(ps.matmul(*place.put(layouts(a)[of_a], layouts(b)[of_b]), precision=method), a, b) <= BOUND


@on_host_and_devices
@both_plans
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


@everywhere
@both_plans
@pytest.mark.parametrize("dtype", [np.float32, *slow(np.complex64)])
@pytest.mark.parametrize("order", ["C", *slow("F")])
def test_alpha_c_and_a_bias(place, method, dtype, order):
    a, b, c = normal(20, 40, dtype=dtype), normal(40, 24, dtype=dtype), normal(20, 24, dtype=dtype).copy(order)
    left, right, out, bias = place.put(a, b, c, c[0].copy())
    assert error(ps.linear(left, right.T, bias, precision=method), wide(a) @ wide(b) + c[0]) < 3e-6
    assert ps.gemm(left, right, out, alpha=-0.5, beta=2, out=out, precision=method) is out
    assert error(out, -0.5 * wide(a) @ wide(b) + 2 * c) < 3e-6


@on_host_and_devices
@both_plans
def test_an_operand_may_be_the_result(place, method):
    a, b = normal(72, 72), normal(72, 72, seed=1)
    left, right = place.put(a, b)
    assert element_error(ps.matmul(left, right, out=left, precision=method), a, b) <= BOUND


@on_host_and_devices
@both_plans
@pytest.mark.parametrize(
    ("of_a", "of_b"), [(np.float64, np.float64), *slow((BF16, np.float32), (np.float32, np.complex64))]
)
def test_other_types(place, method, of_a, of_b):
    a, b = normal(20, 37, dtype=of_a), normal(37, 18, dtype=of_b)
    assert error(ps.matmul(*place.put(a, b), precision=method), wide(a) @ wide(b)) < 3e-6


@on_host_and_devices
def test_weights(place):
    x, w = normal(20, 64), normal(24, 64)
    quantized, values = random_weight(place, "q8_0", 24, 64)
    for weight, exact in ((ps.prepare(place.put(w), precision="split_tf32"), wide(w)), (quantized, values)):
        assert error(ps.linear(place.put(x), weight, precision="split_tf32"), x @ exact.T) < 3e-6


@on_host_and_devices
@both_plans
def test_integers_stay_exact(place, method):
    random, k = np.random.default_rng(0), 2100 if place.is_gpu else 48
    one_hot, ids = np.eye(k)[random.integers(k, size=20)], random.integers(2**18, 2**19, (k, 18))
    counts = random.integers(1500, 2048, (20, k)) * (np.arange(k) < 4), random.integers(1500, 2048, (k, 18))
    masks = random.random((20, k)) < 0.9
    for a, b in ((one_hot, ids), (31 * one_hot, ids), counts, (masks, masks.T), (np.tri(k)[-20:], ids % 2000)):
        exact = a.astype(float) @ b
        assert exact.max() < 2**24
        assert np.array_equal(to_host(ps.matmul(*place.put(a.astype("f"), b.astype("f")), precision=method)), exact)


@on_host_and_devices
@both_plans
def test_infinities_and_nans_fall_where_fp32s_do(place, method):
    a, b = normal(20, 40) + 10, normal(40, 18) + 10
    a[1, 2], a[2, 3], a[2, 4], a[3, 5], b[7, 6], b[2, 1], b[2, 2] = np.inf, np.inf, -np.inf, np.nan, -np.inf, 0, -3
    with np.errstate(all="ignore"):
        exact = wide(a) @ wide(b)
    np.testing.assert_allclose(to_host(ps.matmul(*place.put(a, b), precision=method)), exact, rtol=BOUND)


@on_host_and_devices
@both_plans
@pytest.mark.parametrize("scale", [1e-42, 1e-35, 1e35, None])
def test_the_ends_of_the_range(place, method, scale):
    a = normal(20, 40) * np.float32(scale) if scale else np.sign(normal(20, 40)) * np.finfo("f").max
    b = normal(40, 18) * np.float32(1e30 if scale and scale < 1 else 1e-10)
    assert element_error(ps.matmul(*place.put(a, b), precision=method), a, b) <= BOUND


@on_devices
def test_a_long_k_is_shared_among_blocks(place, observed):
    a, b = hard_operands("mean", *((96, 80, 400_000) if place.is_gpu else (8, 8, 700)))
    assert element_error(ps.matmul(*place.put(a, b), precision="split_tf32"), a, b) <= 1e-6
    assert observed[-1].plan.steps[0].grid.y > 4


@on_devices
def test_cublas_gets_pieces_of_k(place, observed):
    a, b = hard_operands("normal", 16, 16, 2100)
    assert element_error(ps.matmul(*place.put(a, b), precision=ON_CUBLAS), a, b) <= BOUND
    lengths = [gemm.shape.k for gemm in gemms_of(observed) if gemm.shape.input_dtype == np.float32]
    assert len(lengths) == 3 and max(lengths) <= CUBLAS_PIECE


@on_gpu
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_large_tiles(place, layout):
    a, b = hard_operands("softmax", 4100, 4360, 100)
    a[5, 5] = 1e36  # its tiles are computed again
    found = ps.matmul(*place.put(layouts(a)[layout], layouts(b)[layout]), precision=IN_KERNEL)
    assert element_error(found, a, b) <= BOUND


@on_devices
def test_only_a_square_is_kept_from_cublas(place):
    x, other = place.put(*(np.zeros((4096, 4096), np.float32) for _ in range(2)))
    routes = (look_up(Operands(x, b), Keywords(precision="accurate"), snapshot())[0] for b in (x, other, x.T))
    assert [route.decision._method.piece for route in routes] == [KERNEL_PIECE, CUBLAS_PIECE, CUBLAS_PIECE]


@on_gpu
def test_repeated_squaring_keeps_fp32s_error(place):
    """As in `expm`. The diagonal's sums have one large term, beside which tensor cores cut the others."""
    start = place.put(np.eye(4096, dtype=np.float32) + normal(4096, 4096) / 4096)

    def after_squarings(x, precision):
        for _ in range(6):
            x = ps.matmul(x, x, precision=precision)
        return to_host(x)

    exact = after_squarings(start.astype(np.float64), "f64")
    ours, native, leaning = (error(after_squarings(start, way), exact) for way in ("accurate", "f32", ON_CUBLAS))
    assert ours < min(2 * native, leaning / 2)
