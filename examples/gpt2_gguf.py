"""Quantize GPT-2's linear layers to a GGUF file, run the model through `ps.linear`, and print its perplexity.

Needs torch, transformers and gguf. The model runs on the host, which imitates each precision's rounding.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import precision_select as ps

TEXT = Path(__file__).with_name("sample_text.txt")


class GgufLinear(torch.nn.Module):
    def __init__(self, name: str, weight: ps.Weight, bias: Any) -> None:
        super().__init__()
        self.name, self.weight, self.bias = name, weight, bias

    def forward(self, x: Any) -> Any:
        return ps.linear(x, self.weight, self.bias, op=self.name)


def load(name: str) -> tuple[Any, Any]:
    """The model, and the sample text as its tokens."""
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False), tokens


def linear_layers(model: Any) -> dict[str, Any]:
    """Each layer's weight, as a view of shape (n, k). GPT-2's Conv1D stores the transpose."""
    return {
        name: module.weight.T if isinstance(module, Conv1D) else module.weight
        for name, module in model.named_modules()
        if isinstance(module, Conv1D | torch.nn.Linear)
    }


def write_gguf(path: str, layers: dict[str, Any], format: str) -> None:
    kind, writer = gguf.GGMLQuantizationType[format.upper()], gguf.GGUFWriter(path, "gpt2")
    for name, weight in layers.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.ascontiguousarray(weight.numpy()), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def perplexity(model: Any, tokens: Any) -> float:
    logits = model(tokens).logits[0, :-1]
    return math.exp(torch.nn.functional.cross_entropy(logits.double(), tokens[0, 1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--format", default="q8_0", choices=["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
    parser.add_argument("--output", default="gpt2.gguf")
    options = parser.parse_args()

    model, tokens = load(options.model)
    print(f"{tokens.shape[1]} tokens; perplexity before quantizing: {perplexity(model, tokens):.4f}")
    layers = linear_layers(model)
    write_gguf(options.output, layers, options.format)
    weights = ps.load_gguf(options.output, device="cpu")

    # The reference: the same quantized weights, multiplied by PyTorch in FP32.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)  # untie it
    for name, weight in linear_layers(model).items():
        weight.copy_(torch.from_numpy(weights[f"{name}.weight"].dequantize()))
    print(f"{options.format} weights, PyTorch in FP32: {perplexity(model, tokens):.4f}")

    for name in layers:
        model.set_submodule(name, GgufLinear(name, weights[f"{name}.weight"], model.get_submodule(name).bias))
    for precision in ps.Precision:
        with ps.override(f"force:{precision}"):
            print(f"{precision}: {perplexity(model, tokens):.4f}", flush=True)
    for gpu in ("geforce", "professional"):
        with ps.override(gpu=gpu):
            print(f"automatic, as on a {gpu} card: {perplexity(model, tokens):.4f}", flush=True)


if __name__ == "__main__":
    main()
