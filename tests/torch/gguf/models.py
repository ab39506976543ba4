"""Small models, and their GGUF files. Import it once torch, gguf and transformers are known to be there."""

import gguf
import numpy as np
import torch
import transformers

import precision_select as ps
from bench.gguf_architectures import SIZES
from bench.gguf_writing import architecture_of, model_metadata, model_tensors, write_gguf

from ...torch_support import miss

IDS = torch.tensor(np.random.default_rng(0).integers(70, size=(2, 40)))
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def original(architecture="llama", **settings):
    """Its matrices are what Q8_0 holds exactly, and large enough for attention to depend on positions."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **{**SIZES, "vocab_size": 70, **settings}),
        attn_implementation="eager",
    )
    for parameter in model.requires_grad_(False).parameters():
        values = parameter.normal_(0, 0.3 if parameter.ndim > 1 else 1).numpy()
        if parameter.ndim > 1:
            values[...] = gguf.dequantize(gguf.quantize(values, Q8_0), Q8_0)
    return model.eval()


def in_q8_0(name, values):
    return gguf.quantize(values, Q8_0), "q8_0"


def save(path, model, metadata=(), tensors=(), stored=in_q8_0):
    """None removes a key or a tensor."""
    metadata = {**model_metadata(model.config), **dict(metadata)}
    tensors = {**dict(model_tensors(model, stored)), **dict(tensors)}
    metadata, tensors = ({key: x for key, x in given.items() if x is not None} for given in (metadata, tensors))
    return write_gguf(path, architecture_of(model.config), metadata, tensors.items())


def logits_miss(ours, theirs):
    with ps.override("f32"):
        return miss(ours(IDS.to(ours.device)).logits.cpu(), theirs(IDS).logits, -1)
