import json
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.dtypes import BF16

from ...support import error, gguf_values, limit, normal, on_host_and_devices, random_blocks, to_host, wide

gguf = pytest.importorskip("gguf")
from bench.gguf_writing import finish, write_gguf  # noqa: E402

UP = "blk.0.ffn_up.weight"
HUGE = struct.pack("<Q", 2**60)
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
    finish(writer)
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
        (lambda content: content[:4] + b"\0\0\0\3" + content[8:], "its byte order is not this machine's"),
        (lambda content: content[:8] + HUGE + content[16:], f"counts {2**60} tensors"),
        (lambda content: content[:16] + HUGE + content[24:], f"counts {2**60} keys"),
        (
            lambda content: content.replace(b"\x08\0\0\0\2" + bytes(7), b"\x08\0\0\0" + HUGE, 1),
            f"counts {2**60} items in metadata 'tokenizer.ggml.tokens'",
        ),
    ],
)
def test_damaged_files(model, capsys, damage, message):
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}") as raised:
        ps.load_gguf(model, device="cpu")
    assert main(["explain", str(model)]) == 2
    assert capsys.readouterr().err == f"precision-select: {raised.value}\n"


@pytest.mark.parametrize(("code", "message"), [(999, "the unknown type 999"), (15, "the type Q8_K, which cannot be")])
def test_a_type_that_cannot_be_decoded_hides_no_other_tensor(model, capsys, code, message):
    model.write_bytes(patched(model.read_bytes(), 20, "<I", code))
    weights = ps.load_gguf(model, device="cpu")
    assert list(weights) == [*BLOCKS, *DENSE] and weights["output.weight"].shape == (8192, 512)
    with pytest.raises(ValueError, match=f"model.gguf: tensor '{UP}' has {message}"):
        weights[UP]
    assert main(["explain", str(model), "--gpu", "geforce"]) == 0
    printed = capsys.readouterr()
    assert "5 weights" in printed.out and f"tensor '{UP}' has {message}" in printed.err


def test_text_that_is_not_utf8_hides_nothing_else(model):
    content = model.read_bytes().replace("é".encode(), b"\xff\xfe", 1).replace(b"attn_q", b"attn_\xff")
    model.write_bytes(content)
    weights = ps.load_gguf(model, device="cpu")
    tokens = weights.metadata["tokenizer.ggml.tokens"]
    assert (weights.metadata["general.architecture"], len(tokens), tokens[0], tokens[:1]) == ("llama", 2, "a", ["a"])
    for ask in (lambda: tokens[-1], lambda: tokens[:], lambda: list(tokens)):
        with pytest.raises(ValueError, match=r"model.gguf: metadata 'tokenizer.ggml.tokens'\[1\] is not UTF-8: b'.xff"):
            ask()
    assert weights[UP].shape == (24, 512)
    with pytest.raises(ValueError, match=r"the name of tensor .* is not UTF-8"):
        weights[r"blk.0.attn_\xff.weight"]

    model.write_bytes(content.replace(b"llama", b"ll\xe4ma", 1))
    metadata = ps.load_gguf(model, device="cpu").metadata
    assert metadata["tokenizer.ggml.tokens"][0] == "a" and "general.architecture" in metadata
    with pytest.raises(ValueError, match=r"'general\.architecture' is not UTF-8"):
        metadata.get("general.architecture")


def test_metadata_of_every_type_is_what_the_gguf_package_reads(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "Ġé\0", "B": True, "F": -0.1, "I": -100, "U": 200}[kind.name[0]]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("w", normal(3, 5))
    finish(writer)
    weights, fields = ps.load_gguf(path, device="cpu"), gguf.GGUFReader(path).fields
    theirs = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert json.dumps(weights.metadata) == json.dumps({**theirs, "nested": [[1, 2], [3]]})
    np.testing.assert_array_equal(weights["w"].dequantize(), normal(3, 5))


def test_a_vocabulary_is_not_decoded_until_it_is_asked_for(tmp_path):
    tokens = [f"Ġ{index}" for index in range(50_000)]
    path = write_gguf(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.tokens": tokens}, [])
    tracemalloc.start()
    weights = ps.load_gguf(path, device="cpu")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(tokens) and weights.metadata["tokenizer.ggml.tokens"] == tokens


@on_host_and_devices
def test_an_opened_file_can_be_pickled(place, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    weights = ps.load_gguf(model.name, device="cpu" if place.is_host else 0)
    values, stored = to_host(weights[UP].dequantize()), pickle.dumps(weights)
    monkeypatch.chdir("/")
    copy = pickle.loads(stored)
    assert len(stored) < 1000 and copy.metadata == weights.metadata and repr(copy[UP]) == repr(weights[UP])
    np.testing.assert_array_equal(to_host(copy[UP].dequantize()), values)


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
