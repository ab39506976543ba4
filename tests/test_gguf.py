import json
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.dtypes import BF16

from .support import error, gguf_values, limit, normal, on_host_and_devices, random_blocks, to_host, wide

gguf = pytest.importorskip("gguf")
UP = "blk.0.ffn_up.weight"
BLOCKS = {
    UP: ("q4_k", (24, 512)),
    "blk.0.ffn_up_exps.weight": ("q8_0", (3, 8, 64)),
    "output.weight": ("q6_k", (8192, 512)),
}
DENSE = {
    "blk.0.ffn_gate_inp.weight": normal(8, 64),
    "blk.0.attn_q.weight": normal(8, 64, dtype=np.float16),
    "blk.0.attn_k.weight": normal(8, 64, dtype=BF16),
    "output_norm.weight": normal(64),
}


def write(path, blocks=BLOCKS, dense=DENSE):
    writer, kinds = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType
    writer.add_array("tokenizer.ggml.tokens", ["a", "é"])
    for name, (format, shape) in blocks.items():
        writer.add_tensor(name, random_blocks(format, *shape), raw_dtype=kinds[format.upper()])
    for name, values in dense.items():
        if values.dtype == BF16:
            writer.add_tensor(name, values.view(np.uint8), raw_dtype=kinds.BF16)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf")


@on_host_and_devices
def test_every_kind_of_tensor(place, model):
    weights = ps.load_gguf(model, device="cpu" if place.is_host else None)
    assert list(weights) == [*BLOCKS, *DENSE] and weights[UP] is weights[UP]
    assert weights.metadata == {"general.architecture": "llama", "tokenizer.ggml.tokens": ["a", "é"]}
    np.testing.assert_array_equal(to_host(weights["output_norm.weight"]), DENSE["output_norm.weight"])
    experts = gguf_values(random_blocks("q8_0", 3, 8, 64), "q8_0")
    for weight, values in (
        (weights[UP], gguf_values(random_blocks("q4_k", 24, 512), "q4_k")),
        (weights["blk.0.ffn_up_exps.weight"][2], experts[2]),
        *((weights[name], values) for name, values in DENSE.items() if values.ndim == 2),
    ):
        x = normal(12, values.shape[1])
        assert error(ps.linear(place.put(x), weight), wide(x) @ wide(values).T) < limit("bf16_f32")
        np.testing.assert_array_equal(to_host(weight[[1, 0]]), wide(values)[[1, 0]])
    assert weights.get("absent") is None
    with pytest.raises(KeyError, match="absent"):
        weights["absent"]


def test_the_file_is_mapped_and_not_read(model, no_gpu):
    ps.load_gguf(model)
    tracemalloc.start()
    weight = ps.load_gguf(model)["output.weight"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 10


def test_a_format_without_a_decoder_warns_with_the_tensors_name(tmp_path, emulate):
    emulate()
    weights = ps.load_gguf(write(tmp_path / "small.gguf", {"w": ("iq2_xs", (4, 256))}, {}), device="cuda:0")
    with pytest.warns(UserWarning, match="iq2_xs has no GPU decoder, so tensor 'w'"):
        assert weights["w"].nbytes == 4 * 256 * 4


def patched(content, offset, format, value):
    """With one field of UP's entry changed. After its name come a rank, K, N, a type and an offset."""
    changed = bytearray(content)
    struct.pack_into(format, changed, content.index(UP.encode()) + len(UP) + offset, value)
    return changed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-2_000_000], "tensor 'output.weight' is truncated"),
        (lambda content: content[:100], "truncated: it ends at byte 100, inside its header"),
        (lambda content: b"", "not a GGUF file"),
        (lambda content: b"version https://git-lfs", "not a GGUF file"),
        (lambda content: content[:4] + b"\x09" + content[5:], "version 9"),
        (lambda content: patched(content, 4, "<Q", 500), f"K of tensor '{UP}' must be a multiple .* 256; got 500"),
        (lambda content: patched(content, 12, "<Q", 25), f"tensor '{UP}' has the wrong block count"),
        (lambda content: patched(content, 12, "<Q", 23), f"tensor '{UP}' has the wrong block count"),
        (lambda content: patched(content, 20, "<I", 999), f"tensor '{UP}' has the unknown type 999"),
        (lambda content: patched(content, 20, "<I", 15), f"tensor '{UP}' has the type Q8_K, which cannot be"),
    ],
)
def test_damaged_files(model, capsys, damage, message):
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}") as raised:
        ps.load_gguf(model, device="cpu")
    assert main(["explain", str(model)]) == 2
    assert capsys.readouterr().err == f"precision-select: {raised.value}\n"


def test_any_damage_to_the_header_is_a_clear_error_or_harmless(tmp_path):
    path = write(tmp_path / "small.gguf", {UP: BLOCKS[UP]})
    content, refused = path.read_bytes(), 0
    for position in range(420):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x81]) + content[position + 1 :])
        try:
            weights = ps.load_gguf(path, device="cpu")
            assert weights.metadata and all(weight.shape for weight in weights.values())
        except ps.PrecisionSelectError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("device", "kind", "message"), [("tpu", ValueError, "device must be"), (0, RuntimeError, "needs an NVIDIA GPU")]
)
def test_bad_devices_and_paths(model, no_gpu, device, kind, message):
    with pytest.raises(kind, match=message):
        ps.load_gguf(model, device=device)
    with pytest.raises(FileNotFoundError) as raised:
        ps.load_gguf(model.with_name("absent.gguf"))
    assert isinstance(raised.value, ps.PrecisionSelectError)


def test_explain_lists_each_weight(tmp_path, no_gpu, capsys):
    path = write(tmp_path / "m.gguf", {**BLOCKS, "[b]\x1b[31m\n$x$": ("q4_0", (8192, 4096))})
    assert main(["explain", str(path), "--tokens", "4096", "--gpu", "RTX 4090", "--json"]) == 0
    listed = {
        w["name"]: (w["type"], w["shape"], w["precision"]) for w in json.loads(capsys.readouterr().out)["weights"]
    }
    assert len(listed) == 7 and listed["output.weight"] == ("q6_k", [8192, 512], "bf16_f32")
    assert listed["blk.0.ffn_gate_inp.weight"] == ("float32", [8, 64], "f32_f32")
    assert main(["explain", str(path), "--gpu", "geforce"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if r"[b]\x1b[31m\n$x$" in line)
    assert line.split()[1:7] == ["q4_0", "8192", "x", "4096", "f16_f16", "class:"]


@pytest.mark.parametrize(("name", "kind"), [("absent.gguf", FileNotFoundError), (".", OSError)])
def test_a_file_error_can_be_pickled(tmp_path, name, kind):
    with pytest.raises(kind) as raised:
        ps.load_gguf(tmp_path / name, device="cpu")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert type(copy) is type(raised.value) and isinstance(copy, ps.PrecisionSelectError)
    assert (copy.filename, copy.errno) == (raised.value.filename, raised.value.errno)
