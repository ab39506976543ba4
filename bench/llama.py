"""Inference in a Hugging Face Llama with random FP32 weights: plain, under autocast, and converted."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from precision_select.torch import convert

from .harness import print_table, race

CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


def without_linear_layers(model: Any) -> Any:
    """Each returns values made in advance, which leaves the time that no choice of precision can save."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            ready = torch.randn(4096, module.out_features, device="cuda")
            module.forward = lambda x, ready=ready: ready.view(*x.shape[:-1], -1)
    return model


@torch.inference_mode()
def measure(plain: Any, converted: Any, hollow: Any, sequences: int) -> list[Any]:
    ids = torch.randint(CONFIG["vocab_size"], (sequences, 4096 // sequences), device="cuda")

    def logits(model: Any) -> Any:
        return model(ids, use_cache=False).logits

    contestants = {
        "plain": lambda: logits(plain),
        "autocast": torch.autocast("cuda", torch.bfloat16)(lambda: logits(plain)),
        "converted": lambda: logits(converted),
        "hollow": lambda: logits(hollow),
    }
    exact = logits(plain)
    errors = [float((contestants[name]() - exact).norm() / exact.norm()) for name in ("converted", "autocast")]
    times = race(contestants, 3)
    return [
        plain.config.num_key_value_heads,
        f"{sequences} x {4096 // sequences}",
        *(f"{times[name] / 1000:.1f}" for name in contestants),
        f"{times['plain'] / times['converted']:.2f}",
        *(f"{value:.1e}" for value in errors),
    ]


def rows() -> Iterator[list[Any]]:
    # With shared key-value heads, PyTorch has no fused FP32 attention, and attention takes most of the time.
    for key_value_heads, batches in ((32, (8, 4, 2, 1)), (8, (8, 1))):
        torch.manual_seed(0)
        with torch.device("cuda"):
            plain = LlamaForCausalLM(LlamaConfig(**CONFIG, num_key_value_heads=key_value_heads)).eval()
        converted, hollow = convert(copy.deepcopy(plain)), without_linear_layers(plain)
        yield from (measure(plain, converted, hollow, sequences) for sequences in batches)


def main() -> None:
    header = ["Key-value heads", "Sequences x tokens", "FP32, ms", "Autocast, ms", "Converted, ms"]
    header += ["Without linear layers, ms", "Over FP32"]
    print_table("Llama", [*header, "Logit error, converted", "Logit error, autocast"], rows())


if __name__ == "__main__":
    main()
