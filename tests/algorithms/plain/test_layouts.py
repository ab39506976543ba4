"""Seeded random shapes, strides, types and options, against FP64."""

import itertools

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.plain import planner as gemm_plans
from precision_select.device import views
from precision_select.device.blas import gemms
from precision_select.dtypes import BF16, C64, C128, F16, F32, F64, unit_roundoff

from ...support import (
    EMULATED,
    EMULATED_CLASSIC,
    GPU,
    GPU_CLASSIC,
    HOST,
    error,
    everywhere,
    gemms_of,
    limit,
    normal,
    on,
    slow,
    to_host,
    wide,
)

REAL = [F32, F32, F32, F16, BF16, F64]


def pick(random, options):
    return options[random.integers(len(options))]


def scattered(random, shape, dtype, may_repeat=True):
    """Normal values in a random layout: permuted, padded, offset, strided, reversed or broadcast."""
    style = pick(random, ["dense", "dense", "permuted", "padded", "wild"])
    order = np.arange(len(shape)) if style == "dense" else random.permutation(len(shape))
    steps = [pick(random, [1, 1, 2, -1]) if style == "wild" else 1 for _ in shape]
    margins = [pick(random, [0, 1, 8]) if style in ("padded", "wild") else 0 for _ in shape]
    full = [size * abs(step) + margin for size, step, margin in zip(shape, steps, margins, strict=True)]
    owner = normal(*(full[axis] for axis in order), dtype=dtype, seed=random.integers(2**31))
    array = owner.transpose(np.argsort(order))
    array = array[(*(slice(margin, None) for margin in margins), ...)]
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    if may_repeat and style == "wild" and array.size and shape and random.random() < 0.4:
        array = np.broadcast_to(array.swapaxes(0, axis := random.integers(len(shape)))[:1].swapaxes(0, axis), shape)
    return array


def random_case(seed, sizes):
    random = np.random.default_rng(seed)
    m, n, k = (pick(random, sizes) for _ in range(3))
    batch = [pick(random, [1, 2, 3]) for _ in range(pick(random, [0, 0, 1, 1, 2, 3]))]

    def shape(*matrix):
        own = [pick(random, [size, size, 1]) for size in batch[random.integers(len(batch) + 1) // 2 :]]
        return (k,) if random.random() < 0.08 else (*own, *matrix)

    precision = pick(random, list(ps.Precision))
    is_complex = random.random() < 0.3
    own = BF16 if precision == "f8_f32" else precision.input_dtype  # no array has FP8
    types = [C64, C128, F32] if is_complex else [*REAL, *[own] * 3]
    a, b = (scattered(random, shape(*matrix), pick(random, types)) for matrix in ((m, k), (k, n)))
    result = (wide(a) @ wide(b)).shape
    out_dtype = pick(random, [C64, C128] if is_complex else [*REAL, own])
    out = scattered(random, result, out_dtype, may_repeat=False) if random.random() < 0.5 else None
    c = pick(random, [None, None, out, "whole", "broadcast"])
    if isinstance(c, str):
        c_shape = result if c == "whole" else [pick(random, [size, 1]) for size in result[len(result) > 1 :]]
        c = scattered(random, c_shape, pick(random, [out_dtype, out_dtype, pick(random, types)]))
    factors = [1.0, 1.0, -0.75, 0.0, *([0.5 - 2j] if is_complex else [])]
    return a, b, c, out, pick(random, factors), pick(random, factors), precision, out_dtype


def check_case(place, seed, sizes):
    a, b, c, out, alpha, beta, precision, out_dtype = random_case(seed, sizes)
    addend = 0 if c is None else beta * wide(c)
    exact = alpha * (wide(a) @ wide(b)) + addend
    size = abs(alpha) * (np.abs(wide(a)) @ np.abs(wide(b))) + np.abs(addend)
    placed_a, placed_b, placed_c, placed_out = place.put(a, b, c, out)
    result = ps.gemm(
        placed_a, placed_b, placed_c, alpha=alpha, beta=beta, out=placed_out, precision=precision, out_dtype=out_dtype
    )
    assert result.shape == exact.shape and result.dtype == out_dtype
    assert out is None or result is placed_out
    allowed = 2 * limit(precision, out_dtype) * size + 2.0**-24 * (out_dtype == F16)
    assert np.all(np.abs(wide(result) - exact) <= allowed), f"seed {seed}"
    for given, placed in ((a, placed_a), (b, placed_b), (None if c is out else c, placed_c)):
        assert given is None or np.array_equal(wide(placed), wide(given)), "an input was written"


@everywhere
@pytest.mark.parametrize("first", [0, *slow(*range(25, 200, 25))])
def test_random_layouts(place, first):
    for seed in range(first, first + 25):
        check_case(place, seed, [0, 1, 1, 2, 3, 8, 8, 13, 16, 16, 24, 33, 70])


@on(HOST, EMULATED, GPU, GPU_CLASSIC)
@pytest.mark.parametrize("precision", ps.Precision)
@pytest.mark.slow
def test_random_layouts_against_prepared_weights(place, precision):
    random = np.random.default_rng(list(ps.Precision).index(precision))
    activations = [F32, F16, BF16, F64, C64, C128]
    for side, turned, dtype in itertools.product(("left", "right"), (False, True), activations):
        m, n, k = (pick(random, [1, 3, 8, 13, 33, 70]) for _ in range(3))
        dense = scattered(random, (k, n) if turned else (n, k), pick(random, REAL))
        weight = ps.prepare(place.put(dense), precision=precision)
        weight, values = (weight.T, wide(dense).T) if turned else (weight, wide(dense))
        x = scattered(random, (*pick(random, [(), (2,)]), m, k), dtype)
        exact, size = wide(x) @ values.T, abs(wide(x)) @ abs(values).T
        if side == "left":
            result = wide(ps.matmul(weight, place.put(x.mT), precision=precision, out_dtype=exact.dtype)).mT
        else:
            result = wide(ps.linear(place.put(x), weight, precision=precision, out_dtype=exact.dtype))
        assert np.all(abs(result - exact) <= 2 * limit(precision, F64) * size), (side, turned, dtype)


@pytest.fixture
def small_limits(monkeypatch):
    """Brings padding and cuBLAS's 32-bit limits down to sizes that a test can afford."""
    for module, name, value in (
        (gemm_plans, "PADDING_WORK", 1),
        (gemm_plans, "PADDING_REUSE", 2),
        (gemm_plans, "MAX_EXTENT", 32),
        (views, "MAX_LEADING_DIMENSION", 160),
        (gemms, "MAX_BATCH", 2),
    ):
        monkeypatch.setattr(module, name, value)


@on(EMULATED, EMULATED_CLASSIC, GPU)
@pytest.mark.parametrize("first", range(200, 300, 25))
@pytest.mark.slow
def test_random_layouts_with_padding_and_tiling(place, small_limits, observed, first):
    for seed in range(first, first + 25):
        check_case(place, seed, [1, 3, 5, 8, 13, 16, 21, 35])
    shapes = [gemm.shape for gemm in gemms_of(observed)]
    assert shapes and all(max(shape.d.rows, shape.d.columns, shape.k) <= 96 and shape.batch <= 2 for shape in shapes)


@everywhere
@pytest.mark.parametrize("precision", ["f32_f32", "bf16_f32", "f16_f16"])
@pytest.mark.parametrize("target", ["a", "b", "a.T", "shifted a", "c.T", "row of out as c"])
def test_out_may_overlap_an_input(place, precision, target):
    owner, b, c = normal(25, 24), normal(24, 24, seed=1), normal(24, 24, seed=2)
    a = owner[:24]
    out = {"a": a, "b": b, "a.T": a.T, "shifted a": owner[1:], "c.T": c.T, "row of out as c": c}[target]
    c = c[3] if target == "row of out as c" else c
    exact = wide(a) @ wide(b) + 2 * wide(c)
    a, b, c, out = place.put(a, b, c, out)
    ps.gemm(a, b, c, beta=2, out=out, precision=precision)
    assert np.abs(wide(out) - exact).max() < 20 * limit(precision)


@everywhere
@pytest.mark.parametrize("precision", ["f16_f16", "f32_f32"])
def test_nothing_around_out_is_written(place, precision):
    canvas = np.full((12, 21), 7, np.float32)
    a, b, canvas, out = place.put(normal(9, 16), normal(16, 13), canvas, canvas[2:11, 3:16])
    ps.matmul(a, b, out=out, precision=precision)
    assert np.count_nonzero(to_host(canvas) != 7) == 9 * 13 == np.count_nonzero(to_host(out) != 7)


@on(EMULATED, EMULATED_CLASSIC, GPU)
@pytest.mark.parametrize(("dtype", "precision"), [(F16, "f16_f32"), (BF16, "bf16"), (F32, "tf32"), (F64, "f64")])
def test_usable_operands_are_not_copied(place, observed, dtype, precision):
    a, b = place.put(normal(3, 1, 20, 40, dtype=dtype)[..., 8:24], normal(2, 24, 16, dtype=dtype).mT)
    ps.matmul(a, b, precision=precision)
    slots = [(gemm.b.slot, gemm.a.slot, gemm.d.slot) for gemm in gemms_of(observed)]
    assert slots == [(views.Slot.A, views.Slot.B, views.Slot.OUT)] * 2


@on(EMULATED, GPU)
def test_a_broadcast_operand_is_converted_once(place, observed):
    a, b = place.put(normal(5, 9, 16)[:, 1:], np.broadcast_to(normal(16, 8), (5, 16, 8)))
    ps.matmul(a, b, precision="bf16")
    (gemm,) = gemms_of(observed)
    assert gemm.shape.batch == 5 and gemm.shape.a.stride == 0


@on(EMULATED, GPU)
def test_a_batch_that_shares_b_is_one_product(place, observed):
    ps.matmul(*place.put(normal(4, 5, 6, 16), normal(16, 8)), precision="bf16")
    assert [(gemm.shape.batch, gemm.shape.d.columns) for gemm in gemms_of(observed)] == [(1, 120)]


@on(EMULATED, GPU)
@pytest.mark.parametrize("seed", range(6))
def test_long_batches_of_tiny_matrices(place, observed, seed):
    random = np.random.default_rng(seed)
    a, b, out = (scattered(random, shape, F32, False) for shape in ((35, 1, 3, 5), (31, 5, 2), (35, 31, 3, 2)))
    exact = wide(a) @ wide(b) + seed % 2 * wide(out)
    a, b, out = place.put(a, b, out)
    assert np.abs(wide(ps.gemm(a, b, out, beta=seed % 2, out=out)) - exact).max() < 2e-6
    assert not gemms_of(observed)


@on(EMULATED, GPU, GPU_CLASSIC)
@pytest.mark.parametrize("precision", ["f16_f16", "f16_f32", "split_f32"])
@pytest.mark.parametrize("k", [1025, 4100, 17000])
@pytest.mark.parametrize("out_dtype", [F32, F16])
def test_long_rows_and_columns(place, precision, k, out_dtype):
    a, b = normal(3, k) * np.float32([[1], [2**-9], [9]]), normal(k, 5)
    exact = wide(a) @ wide(b)
    result = ps.matmul(*place.put(a, b), precision=precision, out_dtype=out_dtype)
    allowed = 2 * limit(precision) + unit_roundoff(out_dtype)
    assert np.all(np.linalg.norm(wide(result) - exact, axis=1) < allowed * np.linalg.norm(exact, axis=1))


@on(EMULATED, GPU)
@pytest.mark.parametrize("order", "CF")
def test_16_bit_operands_are_padded_for_the_sake_of_the_result(place, observed, order):
    """As GPT-2's head has it. With an odd extent cuBLAS takes a kernel that is six times slower."""
    a, b = normal(523, 512).astype(BF16), normal(523, 512, seed=1).astype(BF16)
    left, right, out = place.put(a, b, np.zeros((523, 523), "f", order=order))
    assert error(ps.matmul(left, right.T, out=out, precision="bf16"), wide(a) @ wide(b).T) < 1e-5
    assert [gemm.shape.d.rows for gemm in gemms_of(observed)] == [528]
