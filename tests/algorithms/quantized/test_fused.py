"""The kernels that multiply straight from a weight's blocks."""

import itertools

import numpy as np
import pytest

import precision_select as ps
from precision_select.device import compiler
from precision_select.device.resources import resources_of
from precision_select.dtypes import BF16, F16, F32, F64
from precision_select.formats import FORMATS

from ...support import (
    element_error,
    error,
    expanded_weight,
    gemms_of,
    gguf_values,
    limit,
    normal,
    on_devices,
    on_gpu,
    random_blocks,
    random_weight,
    wide,
)

gguf = pytest.importorskip("gguf")
TURING = ("NVIDIA GeForce RTX 2080", 5, (7, 5), "0000:01:00.0")
VOLTA = ("Tesla V100-SXM2-16GB", 2, (7, 0), "0000:01:00.0")


@on_devices
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens", [1, 8])
def test_decoding_is_fused(place, observed, name, tokens):
    k = 1280 + FORMATS[name].block_values
    weight, values = random_weight(place, name, 23, k)
    x, bias = normal(tokens, k), normal(23)
    decision = ps.select(place.put(x), weight.T)
    assert (decision.precision, decision.source) == ("f32_f32", "shape") and "fused" in decision.reason
    assert error(ps.linear(place.put(x), weight, place.put(bias)), wide(x) @ values.T + bias, -1) < 1e-6
    assert not gemms_of(observed)


def rounded(values, dtype):
    """With no limit to the range."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(wide(mantissas.astype(F32).astype(dtype)), exponents)


@on_devices
@pytest.mark.parametrize(("precision", "dtype"), [("bf16_f32", BF16), ("f16_f32", F16)])
@pytest.mark.parametrize(("name", "tokens"), list(zip(FORMATS, itertools.cycle([9, 16, 1, 33, 64, 128, 90]))))
@pytest.mark.slow
def test_small_batches_are_fused_on_tensor_cores(place, observed, name, tokens, precision, dtype):
    k = (2048 if tokens in (33, 90) else 1280) + FORMATS[name].block_values
    weight, values = random_weight(place, name, 45, k)
    x, bias = normal(tokens, k) * np.logspace(-12, 12, tokens, dtype=F32)[:, None], normal(45)
    assert "fused" in ps.select(place.put(x), weight.T, precision=precision).reason
    result = ps.linear(place.put(x), weight, place.put(bias), precision=precision)
    assert error(result, rounded(x, dtype) @ rounded(values, dtype).T + bias, -1) < 3e-6
    assert not gemms_of(observed)


@on_devices
@pytest.mark.parametrize(("tokens", "precision"), [(2, "f32_f32"), (16, "bf16_f32"), (16, "f16_f32")])
def test_an_expanded_weight_is_fused_too(place, observed, tokens, precision):
    (weight, values), x = expanded_weight(place, "iq2_xs", 64, 512), normal(tokens, 512)
    assert error(ps.linear(place.put(x), weight, precision=precision), wide(x) @ values.T) < limit(precision)
    assert not gemms_of(observed)


@on_devices
@pytest.mark.parametrize(("tokens", "precision"), [(1, "f32_f32"), (7, "f32_f32"), (9, "f16_f32"), (70, "bf16_f32")])
@pytest.mark.parametrize(
    ("name", "n", "k"), [("q4_0", 131, 32), ("q5_1", 70, 160), ("iq2_s", 67, 256), ("q4_0", 3, 71712)]
)
def test_very_short_and_very_long_rows(place, observed, name, n, k, tokens, precision):
    (weight, values), x, bias = random_weight(place, name, n, k), normal(tokens, k) + np.float32(3), normal(n)
    result = ps.linear(place.put(x), weight, place.put(bias), precision=precision)
    assert element_error(wide(result) - bias, x, values.T.astype(F32)) < limit(precision)
    assert not gemms_of(observed) and any(step.grid.y > 32 for step in observed[-1].plan.steps) == (k > 4096)


def check_layer(place, name, shape, cases):
    weight = ps.quantized(place.put(random_blocks(name, *shape)), name, shape=shape)
    values = weight.dequantize().astype(F64)
    for tokens, precision in cases:
        x = place.put(normal(tokens, shape[1]) + np.float32(3))
        exact = (x.astype(F64) @ values.T).get()
        assert error(ps.linear(x, weight, precision=precision), exact, -1) < limit(precision)


@on_gpu
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "mxfp4"])
@pytest.mark.parametrize("shape", [(14336, 4096), (4097, 4352)])
def test_the_tilings_of_real_layers(place, name, shape):
    cases = (1, "f32_f32"), (16, "f16_f32"), (30, "bf16_f32"), (50, "bf16_f32"), (128, "f16_f32"), (128, "bf16_f32")
    check_layer(place, name, shape, cases)


@on_gpu
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k", "q6_k", "mxfp4"])
@pytest.mark.parametrize("rows", [1025, 4097])
@pytest.mark.parametrize("capability", [(7, 5), (8, 6)])
def test_the_code_and_tilings_for_smaller_cards_on_this_one(place, monkeypatch, fake_modules, name, rows, capability):
    fake_modules({})  # so that no kernel or plan outlives the test
    source_of, device = compiler.source_of, resources_of(0)
    capability = min(capability, device.capability)
    as_older = "#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {}{}0\n".format(*capability)
    monkeypatch.setattr(compiler, "source_of", lambda kernel: as_older + source_of(kernel))
    monkeypatch.setattr(device, "capability", capability)
    precisions = ["f16_f32", "bf16_f32"] if capability >= (8, 0) else ["f16_f32"]
    cases = [(1, "f32_f32"), *((tokens, precision) for tokens in (16, 32, 50, 90, 128) for precision in precisions)]
    check_layer(place, name, (rows, 4352), cases)


@on_devices
@pytest.mark.parametrize("tokens", [13, 40])
@pytest.mark.parametrize("course", ["rising", "falling", "late", "rows"])
def test_fp16_follows_a_weight_whose_size_changes(place, course, tokens):
    along, down = np.logspace(-5, 6, 2048), np.logspace(-4, 6, 20)[:, None]
    sizes = {"rising": along, "falling": along[::-1], "late": np.arange(2048) > 2000, "rows": down}[course]
    blocks = gguf.quantize((normal(20, 2048) * sizes).astype(F32), gguf.GGMLQuantizationType.Q8_0)
    weight, x = ps.quantized(place.put(blocks), "q8_0", shape=(20, 2048)), normal(tokens, 2048) * np.float32(1e9)
    exact = wide(x) @ wide(gguf_values(blocks, "q8_0")).T
    assert error(ps.linear(place.put(x), weight, precision="f16_f32"), exact, axis=0) < 2 * limit("f16_f32")


@on_devices
@pytest.mark.parametrize("precision", ["f32_f32", "bf16_f32", "f16_f32"])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_what_is_not_finite_stays_in_its_own_row_and_column(place, precision, name):
    blocks, x = random_blocks(name, 19, 768), normal(5, 768)
    exact = wide(x) @ wide(gguf_values(blocks, name)).T
    blocks[7, :2], x[2, 700] = np.array([np.inf], F16).view(np.uint8), np.nan
    result = wide(ps.linear(place.put(x), ps.quantized(place.put(blocks), name, shape=(19, 768)), precision=precision))
    assert not np.isfinite(result[2]).any() and not np.isfinite(result[:, 7]).any()
    others = np.ix_([0, 1, 3, 4], np.arange(19) != 7)
    assert error(result[others], exact[others], -1) < 2 * limit(precision)


@on_devices
@pytest.mark.parametrize(("dtype", "size"), [(F16, 1e-3), (BF16, 1e20), (F64, 1e200)])
def test_fp16_takes_inputs_of_any_type_and_addends(place, observed, dtype, size):
    weight, values = random_weight(place, "q5_0", 10, 2080)
    x = (normal(2, 7, 2080, dtype=F64) * size).astype(dtype)[:, 1:]
    c, out_dtype = normal(10, dtype=F64) * size, F64 if dtype == F64 else F32
    keywords = {"alpha": -0.5, "precision": "f16_f32", "out_dtype": out_dtype}
    for addend in (None, c.astype(out_dtype)):
        result = ps.gemm(place.put(x), weight.T, place.put(addend), **keywords)
        exact = -0.5 * wide(x) @ values.T + (0 if addend is None else c)
        assert error(wide(result) / size, exact / size) < limit("f16_f32")
    assert not gemms_of(observed)


@pytest.mark.parametrize(("card", "is_fused"), [(TURING, True), (VOLTA, False)])
@pytest.mark.parametrize("tokens", [16, 128])
def test_older_cards(emulate, observed, card, is_fused, tokens):
    place = emulate(card)
    weight, values = random_weight(place, "q8_0", 40, 512)
    x = normal(tokens, 512)
    assert ("fused" in ps.select(place.put(x), weight.T, precision="f16_f32").reason) == is_fused
    assert error(ps.linear(place.put(x), weight, precision="f16_f32"), wide(x) @ values.T) < limit("f16_f32")
    assert bool(gemms_of(observed)) != is_fused


@pytest.mark.parametrize("card", ["rtx2080ti", "rtx3090", "rtx4090", "rtx5090"])
@pytest.mark.parametrize("tokens", [9, 64, 128])
def test_a_geforce_card_chooses_them(card, tokens):
    assert "fused" in ps.select(ps.Spec((tokens, 4096), "f32"), ps.Spec((4096, 14336), "q4_k"), gpu=card).reason
