"""Decoding with random weights in the shape of Llama 3 8B: `from_gguf`, beside the same values in BF16."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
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
BATCHES, PROMPT, STEPS, ROUNDS = (1, 16, 64), 64, 16, 3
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
        model = from_gguf(path).to("cuda", torch.bfloat16)
        print(f"A file of {path.stat().st_size / GIB:.2f} GiB reached the GPU in {time.perf_counter() - start:.1f} s.")
    return model


def dense_model(quantized: Any, dtype: Any) -> Any:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=dtype).eval().requires_grad_(False)
    for path, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.copy_(quantized.get_submodule(path.removesuffix(".weight")).weight.dequantize())
    return model


class Decoder:
    def __init__(self, model: Any, ids: Any) -> None:
        self._model, self._prompt, self._token = model, ids[:, :PROMPT], ids[:, PROMPT:].clone()
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + STEPS)
        self._positions = torch.full_like(self._token[:1], PROMPT)

    def start(self) -> None:
        self._cache.reset()
        self._positions.fill_(PROMPT)
        self._model(self._prompt, past_key_values=self._cache, logits_to_keep=1)

    def step(self) -> Any:
        logits = self._model(self._token, position_ids=self._positions, past_key_values=self._cache).logits
        self._positions += 1
        return logits

    def captured_step(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay

    def tokens_a_second(self, step: Callable[[], object]) -> float:
        self.start()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return STEPS * len(self._token) / (time.perf_counter() - start)


def measure(models: dict[str, Any], ids: Any, exact: Any) -> Iterator[list[Any]]:
    facts, ways = {}, {}
    for name, model in models.items():
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - model.get_memory_footprint()
        decoder = Decoder(model, ids)
        decoder.start()
        logits = decoder.step()
        peak = torch.cuda.max_memory_allocated() - others
        memory = f"{model.get_memory_footprint() / GIB:.2f}", f"{peak / GIB:.2f}"
        facts[name] = *memory, f"{(logits - exact).norm() / exact.norm():.1e}"
        ways[name, "eager"], ways[name, "graph"] = (decoder, decoder.step), (decoder, decoder.captured_step())
    rounds = [{way: decoder.tokens_a_second(step) for way, (decoder, step) in ways.items()} for _ in range(ROUNDS)]
    for name in models:
        rates = (statistics.median(found[name, how] for found in rounds) for how in ("eager", "graph"))
        yield [len(ids), name, *(f"{rate:.0f}" for rate in rates), *facts[name]]


@torch.no_grad()
def rows() -> Iterator[list[Any]]:
    ours = quantized_model()
    ids = torch.randint(
        CONFIG.vocab_size, (max(BATCHES), PROMPT + 1), generator=torch.Generator().manual_seed(0)
    ).cuda()
    exact = dense_model(ours, torch.float32)(ids, logits_to_keep=1, use_cache=False).logits
    models = {"`from_gguf`": ours, "BF16": dense_model(ours, torch.bfloat16)}
    for batch in BATCHES:
        yield from measure(models, ids[:batch], exact[:batch])


def main() -> None:
    header = ["Batch", "Model", "Eager", "From a graph", "Weights, GiB", "Peak, GiB", "Error against FP32"]
    print_table("Tokens a second", header, list(rows()))


if __name__ == "__main__":
    main()
