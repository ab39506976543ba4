import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.host import lines
from precision_select.algorithms.passes import unpacking
from precision_select.algorithms.plain import planner as gemm_plans
from precision_select.dtypes import BF16, F16, F32, F64
from precision_select.formats import FORMATS

from ..support import (
    EMULATED,
    HOST,
    Place,
    error,
    everywhere,
    gemms_of,
    gguf_values,
    limit,
    normal,
    on,
    on_devices,
    on_host_and_devices,
    random_blocks,
    random_weight,
    to_host,
    wide,
)

gguf = pytest.importorskip("gguf")


def test_the_table_of_formats_is_ggufs():
    theirs = {kind.name.lower(): gguf.GGML_QUANT_SIZES[kind] for kind in gguf.quants._type_traits}
    for name, entry in FORMATS.items():
        assert (entry.block_values, entry.block_bytes) == theirs.pop(name)
    assert list(theirs) == ["bf16"]


@on_devices
@pytest.mark.parametrize("name", FORMATS)
def test_decoders_equal_gguf_on_any_bytes(place, name):
    blocks = np.random.default_rng(1).integers(0, 256, (67, FORMATS[name].row_bytes(768)), np.uint8)
    weight = ps.quantized(place.put(blocks), name, shape=(67, 768))
    np.testing.assert_array_equal(to_host(weight.dequantize()), gguf_values(blocks, name))
    assert weight.nbytes == blocks.nbytes


@on_devices
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16_f32", BF16), ("f16_f32", F16), ("f16_f16", F16)])
def test_inputs_are_ggufs_values_rounded_to_the_target_type(place, name, precision, dtype):
    weight, values = random_weight(place, name, 9, 256)
    seen = wide(ps.linear(place.put(np.eye(256, dtype=F32)), weight, precision=precision)).T
    # The guard's scale is a power of two, which changes no bit above FP16's subnormals.
    top = 2.0 ** np.ceil(np.log2(np.abs(values).max(axis=1, keepdims=True))) / 2**14
    normal_range = np.abs(values) > top
    np.testing.assert_array_equal(seen[normal_range], (wide((values / top).astype(dtype)) * top)[normal_range])
    assert np.all(np.abs(seen - values)[~normal_range] <= np.broadcast_to(top, values.shape)[~normal_range] * 2**-8)


@everywhere
@pytest.mark.parametrize("precision", [None, *ps.Precision])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 9), (0,)])
def test_linear_takes_any_rank(place, precision, shape):
    weight, values = random_weight(place, "q4_k", 37, 512)
    x, bias = normal(*shape, 512), normal(37) * np.float32(100)
    result = ps.linear(place.put(x), weight, place.put(bias), precision=precision)
    assert result.shape == (*shape, 37) and result.dtype == F32
    assert 0 in shape or error(result, wide(x) @ values.T + bias) < limit(precision or "bf16_f32")


@everywhere
@pytest.mark.parametrize("precision", ["bf16_f32", "tf32_f32", "f16_f16", "f64_f64"])
@pytest.mark.parametrize("bias_dtype", [F32, F16])
def test_linear_takes_a_dense_array(place, precision, bias_dtype):
    x, w, bias = normal(2, 12, 64), normal(24, 64), normal(24, dtype=bias_dtype) * bias_dtype.type(8)
    result = ps.linear(*place.put(x, w, bias), precision=precision)
    assert error(result, wide(x) @ wide(w).T + wide(bias)) < limit(precision)


@on_host_and_devices
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_decoding_with_views_and_other_types(place, dtype):
    weight, values = random_weight(place, "q8_0", 10, 96)
    x, c = (normal(2, 3, 195) * np.float32(2**-14)).astype(dtype)[:, 1:, 3::2], normal(2, 1, 10)
    exact = wide(x) @ values.T
    assert error(ps.linear(place.put(x), weight), exact) < limit("f32_f32", dtype)
    out = place.put(np.zeros((10, 2, 2), F64).T)
    ps.gemm(place.put(x), weight.T, place.put(c), alpha=-2, beta=3, out=out)
    assert error(out, -2 * exact + 3 * c) < limit("f32_f32")


@on_host_and_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "f32_f32"])
@pytest.mark.parametrize("kind", ["quantized", "prepared"])
def test_a_weight_on_either_side_and_either_way_round(place, precision, kind):
    weight, values = random_weight(place, "q5_0", 40, 96)
    if kind == "prepared":
        weight = ps.prepare(place.put(values.astype(F32)), precision=precision)
    x, y = normal(5, 96), normal(2, 5, 40)
    placed_x, placed_y, vector, y_t = place.put(x, y, x[0], y.mT)
    for a, b, exact in (
        (placed_x, weight.T, wide(x) @ values.T),
        (placed_y, weight, wide(y) @ values),
        (weight, placed_x.T, values @ wide(x).T),
        (weight, vector, values @ wide(x[0])),
        (weight.T, y_t, values.T @ wide(y).mT),
        (weight, weight.T, values @ values.T),
    ):
        assert error(ps.matmul(a, b, precision=precision), exact) < limit(precision)


@on_host_and_devices
@pytest.mark.parametrize("keywords", [{"precision": "f16_f16"}, {}, {"gpu": "geforce"}])
@pytest.mark.parametrize("tokens", [1, 63, 64, 1024])
def test_a_sum_beyond_fp16(place, keywords, tokens):
    n = 8 if place.name == EMULATED else 1024
    tokens = min(tokens, 64) if place.name == EMULATED else tokens
    blocks = gguf.quantize(np.full((n, 4096), 4, F32), gguf.GGMLQuantizationType.Q8_0)
    weight = ps.quantized(place.put(blocks), "q8_0", shape=(n, 4096))
    result = ps.linear(place.put(np.full((tokens, 4096), 8, F32)), weight, **keywords)
    np.testing.assert_allclose(to_host(result), 131072, rtol=0.01)


@on_host_and_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "split_f32"])
def test_a_large_weight_is_dequantized_in_parts(place, observed, monkeypatch, precision):
    monkeypatch.setattr(unpacking, "MAX_DEQUANTIZED_BYTES", 2**15)
    monkeypatch.setattr(lines, "SLAB_BYTES", 2**15)
    weight, values = random_weight(place, "q4_0", 150, 256)
    x, y, bias = normal(129, 256), normal(9, 150), normal(150)
    result = ps.linear(place.put(x), weight, place.put(bias), precision=precision)
    assert error(result, wide(x) @ values.T + bias) < limit(precision)
    assert error(ps.matmul(place.put(y), weight, precision=precision), wide(y) @ values) < limit(precision)
    if not place.is_host:
        weights = [gemm.shape.a for gemm in gemms_of(observed)]
        assert len(weights) > 2 and all(2 * weight.rows * weight.columns <= 2**15 for weight in weights)


@everywhere
@pytest.mark.parametrize("precision", ps.Precision)
@pytest.mark.parametrize("order", "CF")
def test_prepared_weights(place, monkeypatch, precision, order):
    monkeypatch.setattr(gemm_plans, "PADDING_WORK", 1)
    dense = np.asarray(normal(45, 77) * np.logspace(-15, 15, 45, dtype=F32)[:, None], order=order)
    weight, x = ps.prepare(place.put(dense), precision=precision), normal(33, 77)
    assert weight.shape == (45, 77) and weight.T.shape == (77, 45)
    with ps.override("f64"):
        assert ps.select(place.put(x), weight.T).precision == precision
        result = ps.linear(place.put(x), weight)
    assert result.dtype == F32 and error(result, wide(x) @ wide(dense).T, axis=0) < limit(precision)
    assert error(weight.dequantize(), wide(dense), axis=1) < limit(precision)
    np.testing.assert_array_equal(to_host(weight[[44, 0]]), to_host(weight.dequantize())[[44, 0]])


@on_host_and_devices
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_prepare_keeps_nothing_of_the_original(place, precision):
    dense = place.put(normal(8, 16))
    weight, gone = ps.prepare(dense, precision=precision), weakref.ref(dense)
    ps.matmul(*place.put(np.zeros((8, 1), F32), np.zeros((1, 16), F32)), out=dense)
    del dense
    gc.collect()
    assert gone() is None and error(weight.dequantize(), wide(normal(8, 16))) < limit("bf16_f32")


@on_host_and_devices
@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"require": "f32"}, 'require="f32"'),
        ({"op": "lm_head"}, 'require="f32_accumulate"'),
        ({"tolerance": 1e-4}, "tolerance=0.0001"),
        ({"precision": "bf16"}, 'precision="bf16_f32"'),
    ],
)
def test_a_prepared_weight_says_how_to_meet_a_requirement(place, keywords, advice):
    x, dense = place.put(normal(4, 32), normal(8, 32))
    with pytest.raises(ValueError, match="prepared for f16_f16") as raised:
        ps.linear(x, ps.prepare(dense, gpu="geforce"), **keywords)
    assert f"ps.prepare(array, {advice})" in str(raised.value)
    assert ps.linear(x, eval(f"ps.prepare(dense, {advice})"), **keywords).shape == (4, 8)


@on_host_and_devices
def test_rows_and_experts(place):
    stack, values = random_weight(place, "q6_k", 3, 5, 256)
    expert = stack[-2]
    assert expert.shape == (5, 256) and expert.nbytes * 3 == stack.nbytes
    ids = np.array([[4, 0], [0, 2]])
    for index, rows in ((3, 3), (slice(1, None, 2),) * 2, ([], []), (ids, ids), (place.put(ids), ids)):
        np.testing.assert_array_equal(to_host(expert[index]), values[1][rows])
    np.testing.assert_array_equal(to_host(stack.T.dequantize()), values.mT)
    x = normal(2, 256)
    assert error(ps.linear(place.put(x), expert), wide(x) @ values[1].T) < 1e-6
    with pytest.raises(IndexError, match="from -5 to 4; got 5"):
        expert[[0, 5]]
    with pytest.raises(TypeError, match="rows must be"):
        expert[1.5]
    with pytest.raises(ValueError, match=r"w must be one weight, such as w\[0\]"):
        ps.linear(place.put(x), stack)


@on_devices
@pytest.mark.parametrize("name", ["q6_k", "iq2_xs"])
def test_moving_a_quantized_weight(place, name):
    weight, values = random_weight(Place(HOST), name, 2, 5, 256)
    moved, x = weight.to("cuda"), normal(2, 256)
    assert weight.to("cpu") is weight and moved.to(0) is moved and "on GPU 0" in repr(moved)
    assert moved.nbytes == weight.nbytes
    assert error(ps.linear(place.put(x), moved[1]), wide(x) @ values[1].T) < 1e-6
    back = moved.T.to("cpu")
    np.testing.assert_array_equal(back.dequantize(), values.mT)
    assert error(ps.matmul(x, moved[1].T.to("cpu")), wide(x) @ values[1].T) < 1e-6
    with pytest.raises(ValueError, match="device must be"):
        weight.to("cuda:99")


@on_devices
@pytest.mark.parametrize(("precision", "dtype"), [*itertools.product(ps.Precision, (F16, F32)), ("f64_f64", F64)])
def test_moving_a_prepared_weight(place, precision, dtype):
    dense = (normal(13, 77, dtype=F64) * np.logspace(-3, 3, 13)[:, None]).astype(dtype)
    x = normal(9, 77, dtype=dtype if dtype == F64 else F32)
    exact, allowed = wide(x) @ wide(dense).T, limit(precision, x.dtype)
    for start, device, end in ((dense, 0, place), (place.put(dense), "cpu", Place(HOST))):
        moved = ps.prepare(start, precision=precision).T.to(device)
        assert ps.select(end.put(x), moved).precision == precision
        assert error(ps.matmul(end.put(x), moved), exact, axis=0) < 2 * allowed
        assert error(moved.dequantize(), wide(dense).T, axis=0) < allowed


@on_devices
def test_a_moved_weight_is_still_measured_against_its_original(place):
    x = np.resize(np.float32([1, -1]), (16, 256))
    dense = 1 + x * np.float32(2**-9)  # in BF16, all ones
    for start, device, end in ((dense, 0, place), (place.put(dense), "cpu", Place(HOST))):
        with pytest.raises(ValueError, match="measured"):
            ps.linear(end.put(x), ps.prepare(start, precision="bf16").to(device), tolerance=1.5e-2)


@on(HOST)
def test_a_weight_survives_pickling(place):
    weight, values = random_weight(place, "q4_0", 4, 64)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weight.T)).dequantize(), values.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (4, 48)}, "multiple of q4_0's block size, 32; got 48"),
        ({"shape": (5, 64)}, "must hold 10 q4_0 blocks.*got 8 blocks"),
        ({"shape": (2, 128)}, r"of shape \(2, 72\).*in shape \(4, 36\)"),
        ({"shape": (256,)}, r"shape must be \(n, k\)"),
        ({"format": "q4_9"}, "format must be q4_0, .*got 'q4_9'"),
        ({"blocks": np.zeros((4, 36), F32)}, "dtype of blocks must be uint8; got float32"),
        ({"blocks": b"bytes"}, "blocks must be a NumPy, CuPy or PyTorch array; got bytes"),
    ],
)
def test_bad_blocks(change, message):
    with pytest.raises(ps.PrecisionSelectError, match=message):
        ps.quantized(**{"blocks": random_blocks("q4_0", 4, 64), "format": "q4_0", "shape": (4, 64), **change})
