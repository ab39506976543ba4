"""What belongs to a tensor but lies elsewhere: other shards, a scale, a true shape."""

import json
import pickle
import shutil
import warnings

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main

from ...support import ROOT, error, gguf_values, limit, normal, on_host_and_devices, random_blocks, to_host, wide

gguf = pytest.importorskip("gguf")
from bench.gguf_writing import write_gguf  # noqa: E402

WRITTEN_BY_LLAMA_CPP = ROOT / "tests/data/llama.cpp"
UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"


def load(place, path, **keywords):
    return ps.load_gguf(path, device="cpu" if place.is_host else 0, **keywords)


@pytest.fixture
def shards(tmp_path):
    """The first holds only metadata."""
    return sorted(shutil.copytree(WRITTEN_BY_LLAMA_CPP, tmp_path / "a-00001-of-00009").glob("*.gguf"))


def test_any_shard_opens_them_all(shards, capsys):
    theirs = {tensor.name: tensor for shard in shards for tensor in gguf.GGUFReader(shard).tensors}
    assert len(shards) == 4 and len(theirs) == 11
    for shard in shards:
        weights = ps.load_gguf(shard, device="cpu")
        assert list(weights) == list(theirs) and weights.metadata["llama.block_count"] == 1
    for name, tensor in theirs.items():
        values = weights[name].dequantize() if len(tensor.shape) > 1 else weights[name]
        np.testing.assert_array_equal(values, gguf.dequantize(tensor.data, tensor.tensor_type))
    assert main(["explain", str(shards[1]), "--gpu", "geforce", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["weights"]) == 8


@pytest.mark.parametrize("missing", [0, 3])
def test_a_missing_shard_is_named(shards, missing):
    shards[missing].unlink()
    with pytest.raises(FileNotFoundError, match=f"shard {missing + 1} of 4 is missing.*{shards[missing].name}"):
        ps.load_gguf(shards[1], device="cpu")


def test_shards_that_are_linked_or_renamed(shards, tmp_path):
    (tmp_path / "latest.gguf").symlink_to(shards[0])
    assert len(ps.load_gguf(tmp_path / "latest.gguf", device="cpu")) == 11
    for index, shard in enumerate(shards):
        (tmp_path / f"{shard.stem} (1).GGUF").symlink_to(shard.rename(tmp_path / f"blob{index}"))
    assert len(ps.load_gguf(tmp_path / f"{shards[2].stem} (1).GGUF", device="cpu")) == 11
    with pytest.raises(ValueError, match=r"blob1: it is shard 2 of 4; .* must end in -00002-of-00004\.gguf"):
        ps.load_gguf(tmp_path / "blob1", device="cpu")


def test_shards_that_do_not_belong_together(shards):
    last = shards[3].read_bytes()
    shards[3].write_bytes(last[:-100])
    with pytest.raises(ValueError, match=f"{shards[3].name}: tensor .* is truncated"):
        ps.load_gguf(shards[0], device="cpu")
    shutil.copy(shards[2], shards[3])
    with pytest.raises(ValueError, match="it is named as shard 4 of 4, but is shard 3 of 4"):
        ps.load_gguf(shards[0], device="cpu")
    write_gguf(shards[3], "llama", {"split.no": 3, "split.count": 4}, [])
    with pytest.raises(ValueError, match="its 4 shards hold 8 tensors, not 11"):
        ps.load_gguf(shards[0], device="cpu")


def test_merged_shards_are_one_file(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama", {"split.no": 0, "split.count": 0}, [("w", normal(3))])
    assert list(ps.load_gguf(path, device="cpu")) == ["w"]


def scaled_file(path, format="nvfp4", scale="blk.0.ffn_up.scale"):
    tensors = {
        UP: (random_blocks(format, 24, 256), format) if format else normal(24, 256, dtype=np.float16),
        scale: np.float32([3e-4]),
        EXPERTS: (random_blocks("nvfp4", 3, 8, 64), "nvfp4"),
        "blk.0.ffn_up_exps.scale": np.float32([1e-3, -2, 500]),
        "router.weight": normal(8, 64),
        "router.scale": normal(64),
    }
    unscaled = gguf_values(*tensors[UP]) if format else tensors[UP]
    return write_gguf(path, "llama", {}, tensors.items()), wide(unscaled)


@pytest.mark.parametrize("scale", ["blk.0.ffn_up.scale", f"{UP}.scale"])
@pytest.mark.filterwarnings("error")
def test_a_scale_is_applied_unless_the_program_says_not_to(tmp_path, scale):
    path, unscaled = scaled_file(tmp_path / "m.gguf", scale=scale)
    weights = ps.load_gguf(path, device="cpu")
    assert error(weights[UP].dequantize(), 3e-4 * unscaled) < 1e-7 and scale not in weights
    weights = pickle.loads(pickle.dumps(ps.load_gguf(path, "cpu", apply_scales=False)))
    np.testing.assert_array_equal(weights[UP].dequantize(), unscaled)
    assert weights[scale] == np.float32(3e-4)
    with pytest.raises(TypeError, match="apply_scales must be True or False; got 'no'"):
        ps.load_gguf(path, "cpu", apply_scales="no")


@on_host_and_devices
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["nvfp4", None])
def test_an_applied_scale_reaches_every_use(place, tmp_path, format):
    path, unscaled = scaled_file(tmp_path / "m.gguf", format)
    weights, values = pickle.loads(pickle.dumps(load(place, path))), unscaled * np.float32(3e-4)
    weight, bias = weights[UP], (normal(24) * np.abs(values).mean()).astype("f")
    assert list(weights) == [UP, EXPERTS, "router.weight", "router.scale"]
    assert weight.nbytes == load(place, path, apply_scales=False)[UP].nbytes
    for copy in (weight, pickle.loads(pickle.dumps(weight.to("cpu"))), ps.prepare(weight, precision="f32").to("cpu")):
        assert error(copy.T.dequantize(), values.T) < 1e-7 and error(copy[[5, 2, 3]], values[[5, 2, 3]]) < 1e-7
    for tokens, precision in ((2, "f32_f32"), (20, "f16_f32"), (130, "bf16_f32"), (130, "f16_f16")):
        x = normal(tokens, 256)
        for w in (weight, ps.prepare(weight, precision=precision)):
            result = ps.linear(place.put(x), w, place.put(bias), precision=precision)
            assert error(result, wide(x) @ values.T + bias) < limit(precision)
    assert error(ps.gemm(weight, weight.T, alpha=3, precision="f32", out_dtype="f32"), 3 * values @ values.T) < 1e-6
    assert error(ps.matmul(weight, place.put(x.T), tolerance=1e-2, precision="bf16"), values @ wide(x).T) < 1e-2

    experts = wide(gguf_values(random_blocks("nvfp4", 3, 8, 64), "nvfp4")) * np.reshape([1e-3, -2, 500], (3, 1, 1))
    assert error(weights[EXPERTS].dequantize(), experts, axis=(1, 2)) < 1e-7
    assert error(ps.linear(place.put(x[:2, :64]), weights[EXPERTS][-1]), wide(x[:2, :64]) @ experts[2].T) < 1e-6


def test_a_scale_that_is_not_understood_is_not_passed_over(tmp_path):
    tensors = [("w.weight", (random_blocks("nvfp4", 4, 64), "nvfp4")), ("w.scale", normal(7))]
    weights = ps.load_gguf(write_gguf(tmp_path / "m.gguf", "llama", {}, tensors), "cpu")
    with pytest.raises(ValueError, match=r"'w\.scale' must hold one number, or one for each expert"):
        weights["w.weight"]


def reshaped_file(path, format, shape):
    stored = random_blocks(format, 400, 256) if format else normal(400, 256)
    tensors = [("w", (stored, format) if format else stored), ("other", normal(2, 2))]
    values = gguf_values(stored, format) if format else stored
    return write_gguf(path, "sd1", {"comfy.gguf.orig_shape.w": list(shape)}, tensors), values


@on_host_and_devices
@pytest.mark.parametrize(
    ("format", "shape", "stays"),
    [(None, (320, 320), True), ("q8_0", (320, 320), True), ("q4_k", (320, 320), False), ("q8_0", (4096, 25), False)],
)
def test_comfyui_layers_have_their_true_shape(place, tmp_path, capsys, format, shape, stays):
    path, values = reshaped_file(tmp_path / "m.gguf", format, shape)
    with warnings.catch_warnings(record=True, action="always") as warned:
        weight, values = load(place, path)["w"], values.reshape(shape)
    assert ["blocks run across rows" in str(warning.message) for warning in warned] == [True] * (not stays)
    np.testing.assert_array_equal(to_host(weight.dequantize()), values)
    for tokens in (2, 20):
        x = normal(tokens, shape[1])
        assert error(ps.linear(place.put(x), weight), wide(x) @ wide(values).T) < limit("bf16_f32")
    assert main(["explain", str(path), "--gpu", "geforce"]) == 0
    assert f"{shape[0]} x {shape[1]}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*blocks run across rows")
def test_comfyui_convolutions_and_shapes_that_do_not_fit(tmp_path):
    path, values = reshaped_file(tmp_path / "m.gguf", "q4_0", (320, 320, 1, 1))
    np.testing.assert_array_equal(ps.load_gguf(path, "cpu")["w"].dequantize(), values.reshape(320, 320, 1, 1))
    weights = ps.load_gguf(reshaped_file(tmp_path / "bad.gguf", "q4_0", (320, 321))[0], "cpu")
    assert weights["other"].shape == (2, 2)
    with pytest.raises(ValueError, match=r"'w' of shape \(400, 256\) does not fit comfy.*\[320, 321\]"):
        weights["w"]
