"""Save some of GPT-2's layers, with their inputs on the sample text, for `bench.real_layers`. Needs no GPU."""

import sys

import gguf
import numpy as np

from examples.gpt2_gguf import linear_layers, load

# This layer produces the largest activations in the model.
DENSE = ("transformer.h.2.mlp.c_proj",)
QUANTIZED = ("lm_head", "transformer.h.2.mlp.c_fc", "transformer.h.2.mlp.c_proj")


def main(path: str) -> None:
    model, tokens = load("openai-community/gpt2")
    layers, arrays = linear_layers(model), {}
    for name in QUANTIZED:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, name=name: arrays.update({f"x {name}": inputs[0][0].numpy()})
        )
        values = np.ascontiguousarray(layers[name].numpy())
        arrays[f"q4_0 {name}"] = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
        if name in DENSE:
            arrays[f"f32 {name}"] = values
    model(tokens)
    np.savez(path, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
