"""Sizes past cuBLAS's and CUDA's counters, and the memory that a call takes."""

import contextlib

import numpy as np
import pytest

import precision_select as ps
from precision_select.device.bound_plans import rounded_scratch
from precision_select.dtypes import F16

from ...support import GPU, GPU_CLASSIC, error, limit, normal, on, on_gpu, random_weight, wide

MIB = 2**20
on_both_backends = on(GPU, GPU_CLASSIC)


@pytest.fixture
def cupy():
    import cupy

    return cupy


@on_both_backends
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "f32_f32"])
@pytest.mark.parametrize("n", [1, 5])
def test_more_than_65535_batches(place, precision, n):
    a, b = normal(140_000, 3, 8), normal(140_000, 8, n)
    result = ps.matmul(*place.put(a, b), precision=precision)
    assert np.all(np.abs(wide(result) - wide(a) @ wide(b)) <= 2 * limit(precision) * (np.abs(a) @ np.abs(b)))


@pytest.mark.xdist_group("large")
@on_both_backends
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "f16_f32"])
def test_an_operand_and_a_result_of_more_than_2_to_the_31_elements(place, cupy, precision):
    rows = 2**25 + 3
    a = cupy.empty((rows, 64), F16)
    a[:], a[-2:] = cupy.asarray(normal(64, dtype=F16)), cupy.asarray(normal(2, 64, dtype=F16))
    b = normal(64, 64, dtype=F16)
    result = ps.matmul(a, place.put(b), precision=precision)
    assert error(result[-3:], wide(a[-3:]) @ wide(b), -1) < limit(precision, F16)
    assert bool((result[:-2] == result[0]).all())


@pytest.mark.xdist_group("large")
@on_both_backends
def test_a_dimension_of_more_than_2_to_the_31(place, cupy):
    length = 2**31 + 5
    long = cupy.zeros(length, F16)
    long[0], long[2**30], long[-1] = 1, 2, 3
    assert float(ps.matmul(long, long, precision="f16_f32")) == 14
    outer = ps.matmul(long[:, None], cupy.full((1, 1), 2, F16), precision="f16_f32")
    assert outer[[0, 1, 2**30, -1], 0].get().tolist() == [2, 0, 4, 6]


@contextlib.contextmanager
def allocations(cupy):
    sizes = []

    def allocate(size):
        sizes.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        yield sizes


@on_gpu
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "f16_f32", "tf32_f32"])
@pytest.mark.parametrize(("m", "n", "k"), [(8192, 8192, 256), (8191, 4097, 1001), (8192, 4096, 20480)])
@pytest.mark.parametrize("out_dtype", ["f32", "f16"])
def test_extra_memory_is_bounded(place, cupy, precision, m, n, k, out_dtype):
    a, b = cupy.ones((m, k), "f"), cupy.ones((n, k), "f")
    with allocations(cupy) as sizes:
        result = ps.matmul(a, b.T, precision=precision, out_dtype=out_dtype)
    m, n, padded_k = (size + -size % 64 for size in (m, n, k))
    converted = 0 if precision == "tf32_f32" else 2 * (m + n) * padded_k
    assert sum(sizes) - result.nbytes <= min(rounded_scratch(converted + 6 * m * n + 33 * MIB), 512 * MIB)
    assert bool((result == k).all())


@on_gpu
@pytest.mark.parametrize(("tokens", "most"), [(8, 0), (128, 256 * MIB)])
def test_a_large_weight_is_never_whole_in_memory(place, cupy, tokens, most):
    small, values = random_weight(place, "q4_k", 100, 4096)
    weight = ps.quantized(cupy.tile(small._data, (1283, 1)), "q4_k", shape=(128_300, 4096))
    x = normal(tokens, 4096)
    placed = place.put(x)
    with allocations(cupy) as sizes:
        result = ps.linear(placed, weight)
    assert sum(sizes) - result.nbytes <= most
    assert error(result, np.tile(wide(x) @ values.T, 1283), -1) < limit("bf16_f32")


@on_gpu
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "split_f32"])
def test_a_large_prepared_weight_is_never_whole_on_any_side(place, cupy, precision):
    dense, small = cupy.tile(place.put(normal(29, 4096)), (1733, 1)), place.put(normal(16, 4096))
    weight, other = (ps.prepare(x, precision=precision) for x in (dense, small))
    y = place.put(normal(16, len(dense)))
    for a, b, exact in (
        (y, weight, (y, dense)),
        (weight.T, y.T, (dense.T, y.T)),
        (weight, other.T, (dense, small.T)),
    ):
        with allocations(cupy) as sizes:
            result = ps.matmul(a, b)
        assert sum(sizes) - result.nbytes <= 256 * MIB
        assert error(result, wide(cupy.matmul(*(x.astype("d") for x in exact)))) < limit(precision)


@on_both_backends
@pytest.mark.parametrize("precision", ps.Precision)
@pytest.mark.parametrize("transposes", ["NN", "NT", "TN", "TT"])
def test_large_odd_products_with_every_addend(place, precision, transposes):
    a, b = (
        np.asarray(normal(*shape), order="C" if letter == "N" else "F")
        for shape, letter in zip(((1027, 1101), (1101, 1285)), transposes, strict=True)
    )
    c, bias, exact = normal(1027, 1285), normal(1285), wide(a) @ wide(b)
    a, b, placed_c, placed_bias = place.put(a, b, c, bias)
    for result, expected in (
        (ps.linear(a, b.T, placed_bias, precision=precision), exact + bias),
        (ps.gemm(a, b, placed_c, alpha=0.5, beta=8, precision=precision), exact / 2 + 8 * c),
        (ps.gemm(a, b, placed_c, beta=-8, out=placed_c, precision=precision), exact - 8 * c),
    ):
        assert error(result, expected, -1) < limit(precision)
