"""`generate` with random weights in the shape of Llama 3 8B: `from_gguf`, beside the same values in BF16."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from precision_select.torch import from_gguf

from .gguf_writing import model_metadata, random_blocks, tensor_names, write_gguf
from .tables import print_table

CONFIG = transformers.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
)
PROMPT, NEW_TOKENS, ROUNDS = 64, 192, 3
WAYS = {"eager": {}, "compiled": {"cache_implementation": "static"}}  # as in examples/generate.py
GIB = 2**30


def format_of(name: str) -> str:
    """About the mix of Q4_K_M."""
    is_finer = ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2 == 0
    return "q6_k" if is_finer or name == "output.weight" else "q4_k"


def quantized_model() -> Any:
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(CONFIG)
    shapes = {name: empty.get_parameter(path).shape for path, name in tensor_names(empty).items()}
    tensors = (
        (name, (random_blocks(format_of(name), *shape), format_of(name)) if len(shape) == 2 else np.ones(shape, "f"))
        for name, shape in shapes.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(Path(folder, "8b.gguf"), "llama", model_metadata(CONFIG), tensors)
        start = time.perf_counter()
        model = from_gguf(path, device="cuda", dtype=torch.bfloat16)
        print(f"A file of {path.stat().st_size / GIB:.2f} GiB reached the GPU in {time.perf_counter() - start:.1f} s.")
    return model


def dense_model(quantized: Any, dtype: Any) -> Any:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=dtype).eval().requires_grad_(False)
    for path, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.copy_(quantized.get_submodule(path.removesuffix(".weight")).weight.dequantize())
    return model


def seconds_to_generate(model: Any, ids: Any, way: str) -> float:
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None, **WAYS[way]).tolist()
    return time.perf_counter() - start


@torch.no_grad()
def rows() -> Iterator[list[Any]]:
    ours = quantized_model()
    ids = torch.randint(CONFIG.vocab_size, (1, PROMPT), generator=torch.Generator().manual_seed(0)).cuda()
    exact = dense_model(ours, torch.float32)(ids).logits
    models = {"`from_gguf`": ours, "BF16": dense_model(ours, torch.bfloat16)}
    first = {name: seconds_to_generate(model, ids, "compiled") for name, model in models.items()}
    turns = [(name, way) for way in WAYS for name in models]
    times = [{turn: seconds_to_generate(models[turn[0]], ids, turn[1]) for turn in turns} for _ in range(ROUNDS)]
    for name, model in models.items():
        rates = (f"{NEW_TOKENS / statistics.median(found[name, way] for found in times):.0f}" for way in WAYS)
        error = (model(ids).logits - exact).norm() / exact.norm()
        yield [name, *rates, f"{first[name]:.0f}", f"{model.get_memory_footprint() / GIB:.2f}", f"{error:.1e}"]


def main() -> None:
    header = ["Model", "Eager", "Compiled", "First call, s", "Weights, GiB", "Error against FP32"]
    print_table("Tokens a second", header, list(rows()))


if __name__ == "__main__":
    main()
