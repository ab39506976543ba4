"""The faults in NVIDIA's release notes are kept from striking."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.diagnostics.report import report
from precision_select.dtypes import BF16, F8, F16, F32
from precision_select.hardware.cublas_faults import may_split_wrongly, sound_length

from ..emulator import blas, modules
from ..support import (
    EMULATED_CLASSIC,
    GPU,
    GPU_CLASSIC,
    error,
    gemms_of,
    layouts,
    limit,
    normal,
    on,
    random_weight,
    wide,
)

RTX_4090 = ("NVIDIA GeForce RTX 4090", 5, (8, 9), "0000:01:00.0")
SPARK = ("NVIDIA GB10", 13, (12, 1), "0000:01:00.0")
OF_64, OF_128, UNKNOWN = 35, 36, 99  # stages


@pytest.fixture
def cublas(emulate, monkeypatch):
    def install(card, version):
        monkeypatch.setattr(blas.classic, "getVersion", lambda handle: version)
        monkeypatch.setattr(blas.lt, "algorithms", blas.lt.algorithms)
        return emulate(card)

    return install


def signs(*shape, dtype):
    return np.sign(normal(*shape)).astype(dtype)


@on(GPU, GPU_CLASSIC)
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(128, 128, 65544), (8, 136, 30728), (48, 32, 52496), (40, 128, 90120), (1424, 72, 66888)]
)
def test_long_sums_of_signs_are_exact(place, dtype, m, n, k):
    a, b = signs(m, k, dtype=dtype), signs(k, n, dtype=dtype)
    exact = wide(a) @ wide(b)
    for left in (a, np.asfortranarray(a)):
        for right in (b, np.asfortranarray(b)):
            placed = place.put(left, right)
            assert np.array_equal(wide(ps.matmul(*placed, out_dtype=F32)), exact)
            assert np.array_equal(wide(ps.matmul(*placed)), wide(exact.astype(dtype)))


@pytest.mark.parametrize(
    ("card", "version", "offered", "taken"),
    [
        (modules.H100, 130100, [(66, 16, OF_64), (66, 8, OF_64), (66, 3, OF_64)], 1),
        (modules.H100, 120603, [(66, 16, UNKNOWN), (21, 16, OF_64)], 1),
        (modules.H100, 130100, [(66, 16, OF_64)] * 8 + [(66, 1, OF_64)], 8),
        (modules.H100, 130100, [(66, 16, OF_128), (66, 1, OF_64)], 0),
        (modules.H100, 130800, [(66, 16, OF_64), (66, 1, OF_64)], 0),
        (modules.H100, 120602, [(66, 16, OF_64), (66, 1, OF_64)], 0),
        (RTX_4090, 130100, [(66, 16, OF_64), (66, 1, OF_64)], 0),
    ],
)
def test_no_algorithm_that_splits_wrongly_is_run(cublas, card, version, offered, taken):
    place, k = cublas(card, version), 16 * 64 + 8
    blas.lt.algorithms = offered
    ps.matmul(*place.put(signs(8, k, dtype=BF16), signs(k, 8, dtype=BF16)))
    assert blas.lt.last_algorithm == offered[taken]


@on(EMULATED_CLASSIC, GPU_CLASSIC)
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_classic_cublas_gets_only_lengths_that_it_cannot_split_wrongly(place, monkeypatch, order):
    lengths, multiply, k = [], blas.multiply, 65544
    monkeypatch.setattr(blas, "multiply", lambda *given: lengths.append(given[3].shape[-1]) or multiply(*given))
    a, b = (layouts(signs(*shape, dtype=BF16))[order] for shape in ((2, 8, k), (2, k, 16)))
    c = signs(2, 8, 16, dtype=F32)
    *placed, out = place.put(a, b, c)
    assert np.array_equal(wide(ps.gemm(*placed, out, alpha=2, beta=3, out=out)), 2 * wide(a) @ wide(b) + 3 * c)
    assert place.is_gpu or (sum(lengths) == k and not any(may_split_wrongly(x, BF16, 132) for x in lengths))


def test_the_usual_widths_are_not_cut():
    widths = [768, 3072, 4096, 5120, 8192, 11008, 13824, 14336, 16384]
    assert [sound_length(k, BF16, 132) for k in widths] == widths and may_split_wrongly(65544, BF16, 132)


@pytest.mark.parametrize(("version", "rows", "is_fused"), [(120803, 1, False), (120803, 2, True), (120804, 1, True)])
def test_an_old_cublas_adds_no_bias_to_a_vector(cublas, observed, version, rows, is_fused):
    x, w, bias = normal(rows, 32), normal(16, 32), normal(16)
    result = ps.linear(*cublas(RTX_4090, version).put(x, w, bias), precision="f32")
    assert error(result, wide(x) @ wide(w).T + bias) < 1e-6
    assert [gemm.shape.has_bias for gemm in gemms_of(observed)] == [is_fused]


@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "f16_f32", "split_f32"])
def test_an_old_cublas_gets_no_16_bits_on_a_spark(cublas, observed, precision):
    place = cublas(SPARK, 130200)
    x, w = normal(200, 256), normal(160, 256)
    (placed, dense), (quantized, values) = place.put(x, w), random_weight(place, "q8_0", 160, 256)
    with pytest.warns(UserWarning, match=f"runs in place of {precision}, as cuBLAS before 13.3 .* upgrade"):
        for weight, exact in ((dense, w), (ps.prepare(dense, precision=precision), w), (quantized, values)):
            assert error(ps.linear(placed, weight, precision=precision), wide(x) @ wide(exact).T) < limit(precision)
    assert {gemm.shape.input_dtype for gemm in gemms_of(observed)} == {F32}


@pytest.mark.parametrize(
    ("card", "version", "named", "overridden"),
    [(RTX_4090, 130200, BF16, F16), (RTX_4090, 130300, F8, F8), (SPARK, 130300, F8, F8)],
)
def test_an_old_cublas_gets_no_fp8_on_a_geforce(cublas, observed, recwarn, card, version, named, overridden):
    x, w = cublas(card, version).put(normal(32, 64), normal(32, 64, seed=1))
    ps.linear(x, w, precision="fp8")
    assert {gemm.shape.input_dtype for gemm in gemms_of(observed)} == {named}
    assert any("before 13.3" in str(warning.message) for warning in recwarn) == (named != F8)
    with ps.override("fp8"):
        large = ps.Spec((8192, 8192), "f16")
        assert ps.select(large, large, op="mlp.up").precision.input_dtype == overridden


@pytest.mark.parametrize(("card", "version", "count"), [(SPARK, 130100, 1), (RTX_4090, 130100, 1), (SPARK, 130300, 0)])
def test_the_report_says_to_upgrade(cublas, monkeypatch, card, version, count):
    cublas(card, version)
    monkeypatch.setattr("precision_select.diagnostics.report.self_test", lambda *_: None)
    assert sum("upgrade nvidia-cublas" in problem for problem in report()["problems"]) == count
