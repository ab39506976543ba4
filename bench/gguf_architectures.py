"""A small random model of each architecture: the perplexity of `from_gguf` beside llama.cpp's and transformers'.

llama.cpp's programs must be on the PATH. It needs no GPU.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
import transformers

from precision_select.torch import from_gguf

from .gguf_quality import CONTEXT, TEXT, perplexity, run
from .gguf_writing import architecture_of, model_metadata, model_tensors, write_gguf
from .tables import print_table

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 257,
    "max_position_embeddings": 512,
    "pad_token_id": None,
}


class Sample(NamedTuple):
    model_type: str
    settings: dict[str, Any]
    keys: tuple[tuple[str, Any], ...] = ()  # of the file, beyond what the settings give
    fuses_qkv: bool = False


_GEMMA = {"head_dim": 32, "sliding_window": 24}
_YARN = ("rope.scaling.type", "yarn"), ("rope.scaling.factor", 4.0), ("rope.scaling.original_context_length", 128)
_LONG = ("rope.scaling.original_context_length", 128), ("rope.scaling.attn_factor", 1.2)
SAMPLES = {
    "Llama, YaRN": Sample("llama", {}, _YARN),
    "Llama, fused QKV": Sample("llama", {}, fuses_qkv=True),
    "Qwen2, fused QKV": Sample("qwen2", {}, fuses_qkv=True),
    "Mixtral": Sample("mixtral", {"num_local_experts": 4}),
    "Qwen3-MoE": Sample("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}),
    "Gemma 2": Sample("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "Gemma 2, as deep as 27B": Sample("gemma2", {**_GEMMA, "num_hidden_layers": 46}),
    "Gemma 3": Sample("gemma3_text", {**_GEMMA, "num_hidden_layers": 7}, (("rope.scaling.factor", 8.0),)),
    "Gemma 3, as deep as 27B": Sample("gemma3_text", {**_GEMMA, "num_hidden_layers": 62}),
    "Phi-3": Sample("phi3", {"sliding_window": 24}),
    "Phi-3, long context": Sample("phi3", {"partial_rotary_factor": 0.75}, _LONG),
}


def random_model(model_type: str, **settings: Any) -> Any:
    """Its values depend on NumPy's generator alone, and are large enough for every detail to show."""
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random, mean_of_norms = np.random.default_rng(0), float("gemma" not in model_type)
    for name, parameter in sorted(model.requires_grad_(False).named_parameters()):
        mean, spread = (mean_of_norms, 0.2) if "norm" in name else (0, 0.2)
        parameter.copy_(torch.from_numpy(random.normal(mean, spread, parameter.shape)))
    return model.eval()


def byte_vocabulary() -> dict[str, Any]:
    """Each byte is the token of its own number. llama.cpp wants one merge, which no text here contains."""
    letters = gguf.vocab.bytes_to_unicode()
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": [*map(letters.get, range(256)), letters[0] * 2]}
    own.update(merges=[f"{letters[0]} {letters[0]}"], add_bos_token=False, bos_token_id=1, eos_token_id=2)
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write_sample(path: Path, sample: Sample) -> Path:
    model = random_model(sample.model_type, **sample.settings)
    architecture, tensors = architecture_of(model.config), dict(model_tensors(model))
    for name in [name for name in tensors if sample.fuses_qkv and ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{x}.")) for x in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)
    if sample.keys is _LONG:
        tensors.update(
            {"rope_factors_short.weight": np.ones(6, "f"), "rope_factors_long.weight": np.arange(1, 7, dtype="f")}
        )
    keys = {f"{architecture}.{key}": value for key, value in sample.keys}
    return write_gguf(
        path, architecture, {**model_metadata(model.config), **keys, **byte_vocabulary()}, tensors.items()
    )


def text_ids() -> Any:
    return torch.tensor(list(TEXT.read_bytes()[: 2 * CONTEXT]))


def by_llama_cpp(path: Path) -> float:
    exactly = "--chunks", 2, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    report = run("llama-perplexity", "--model", path, "--file", TEXT, "--ctx-size", CONTEXT, *exactly)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])


def by_transformers(path: Path) -> str:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype="float32")
        return f"{perplexity(model, text_ids()):.2f}"
    except Exception as error:
        return type(error).__name__


def rows(folder: Path, found: dict[str, float]) -> Iterator[list[Any]]:
    for name, sample in SAMPLES.items():
        whole, quantized = write_sample(folder / "F32.gguf", sample), folder / "Q8_0.gguf"
        run("llama-quantize", whole, quantized, "Q8_0")
        found[name] = by_llama_cpp(whole)
        ours = (f"{perplexity(from_gguf(path), text_ids()):.2f}" for path in (whole, quantized))
        yield [
            name,
            f"{found[name]:.2f}",
            next(ours),
            f"{by_llama_cpp(quantized):.2f}",
            next(ours),
            by_transformers(quantized),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="where to write llama.cpp's figures for F32, as the tests read them")
    options, found = parser.parse_args(), {}
    header = ["Model", "F32: llama.cpp", "`from_gguf`", "Q8_0: llama.cpp", "`from_gguf`", "transformers' load"]
    with tempfile.TemporaryDirectory() as folder:
        print_table("Perplexity", header, list(rows(Path(folder), found)))
    if options.save:
        options.save.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()
