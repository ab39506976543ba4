"""transformers' model of a GGUF file, with its weights as the file has them."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...arrays.torch_internals import children_of
from ...arrays.torch_tensors import torch_dtype
from ...dtypes import is_complex, parse_dtype
from ...errors import BadTypeError, BadValueError, UnavailableError, must_be, optional_import
from ...text import printable
from ...weights.gguf.file import parse_path
from ...weights.gguf.header import Header
from ...weights.gguf.scales import with_scales_applied
from ...weights.gguf.shards import Entries, read_model
from ...weights.places import parse_device
from .architectures import Architecture, architecture_of, head_size
from .configs import configuration_fields, refuse_unknown_keys, special_tokens
from .experts import ExpertLinear, Mixture
from .layers import HeldWeight, WeightEmbedding, WeightLinear
from .rotary import rotary_embedding
from .tensor_table import TensorTable

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def from_gguf(path: str | os.PathLike[str], device: Any = "cpu", dtype: Any = torch.float32) -> Any:
    """Load a GGUF file, or any of its shards, as a causal language model of transformers.

    The weights stay quantized, and each linear layer's path is its `op`. `dtype` is the type of the activations, norms
    and biases.
    """
    name, index = parse_path(path), parse_device("cpu" if device is None else device)
    if is_complex(parsed := parse_dtype(torch.float32 if dtype is None else dtype, "dtype")):
        raise BadTypeError(must_be("dtype", "a real type", dtype))
    header, entries = read_model(name, writable=True)  # PyTorch has no read-only tensors
    try:
        model = _model(header, with_scales_applied(entries, name))
    except BadValueError as error:
        prefix = printable(f"{name}: ")
        raise BadValueError(prefix + printable(error).removeprefix(prefix)) from None
    model.config.dtype = torch_dtype(parsed)
    return model.to("cpu" if index is None else index, torch_dtype(parsed)).eval()


def _model(header: Header, entries: Entries) -> Any:
    architecture, own = architecture_of(header)
    transformers = optional_import("transformers", "from_gguf", "transformers")
    tensors = TensorTable(entries, head_size(own) if architecture.pairs_rows else None)
    tensors.entry(f"blk.{own.number('block_count') - 1}.attn_norm.weight")  # before so many layers are built
    vocabulary, fields = tensors.entry(_EMBEDDING).shape[0], configuration_fields(transformers, architecture, own)
    fields.update(special_tokens(header, vocabulary), vocab_size=vocabulary, tie_word_embeddings=_HEAD not in tensors)
    rotary, rope_parameters = rotary_embedding(architecture, own, tensors)
    refuse_unknown_keys(own)
    try:
        config = transformers.AutoConfig.for_model(architecture.model_type, **fields)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except Exception as error:  # its checks have no common type
        raise BadValueError(f"transformers cannot build a model of its metadata: {error}") from error
    model.model.rotary_emb, model.config.rope_parameters = rotary, rope_parameters
    _fill(model, architecture, tensors, _tensor_names(header["general.architecture"], config.num_hidden_layers))
    if unused := tensors.unused():
        raise BadValueError(f"transformers' {type(model).__name__} has no place for its tensor {unused[0]!r}")
    # Programs read a model's type off its first parameter, so the norm has to come before any quantized bytes.
    for name in ("embed_tokens", "layers"):
        children_of(model.model)[name] = children_of(model.model).pop(name)
    model.tie_weights, model.save_pretrained = _stay_tied, _refuse_saving
    # A reference to the model itself would keep its memory until the next collection of cycles.
    model.num_parameters = functools.partial(_count_parameters, children_of(model))
    if getattr(rotary, "long_from", None):
        model.prepare_inputs_for_generation = functools.partial(_inputs_across_the_switch, model)
    return model


def _tensor_names(architecture: str, layers: int) -> Callable[[str], str]:
    """From a module's path to llama.cpp's name, by the table that transformers and llama.cpp's converter both use."""
    gguf = optional_import("gguf", "from_gguf", "gguf")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, layers)
    return lambda path: "output" if path == "lm_head" else table.get_name(path) or path  # Gemma 2's has no head


def _fill(model: Any, architecture: Architecture, tensors: TensorTable, name_of: Callable[[str], str]) -> None:
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.self_attn, "q_proj"):
            _split_attention(layer.self_attn, f"blk.{index}", tensors)
        if hasattr(layer.mlp, "experts"):
            layer.mlp = _mixture(model.config, index, tensors)
    for path, module in list(model.named_modules()):
        empty = dict(module.named_parameters(recurse=False)).get("weight")
        if empty is None:
            continue
        name = f"{name_of(path)}.weight"
        if isinstance(module, torch.nn.Embedding):
            scale = math.sqrt(module.embedding_dim) if hasattr(module, "embed_scale") else None  # Gemma's
            model.set_submodule(path, WeightEmbedding(HeldWeight(tensors.take(name, empty.shape)), scale))
        elif isinstance(module, torch.nn.Linear):
            is_tied = name == _HEAD and model.config.tie_word_embeddings
            held = model.get_input_embeddings().held if is_tied else HeldWeight(tensors.take(name, empty.shape))
            of_bias = f"{name_of(path)}.bias"
            bias = _frozen(tensors.values(of_bias, empty.shape[:1])) if of_bias in tensors else None
            model.set_submodule(path, WeightLinear(held, bias, path))
        else:
            module.weight = _frozen(tensors.values(name, empty.shape) - architecture.norm_offset)


def _frozen(values: Any) -> Any:
    return torch.nn.Parameter(values, requires_grad=False)


def _split_attention(attention: Any, block: str, tensors: TensorTable) -> None:
    for kind in ("weight", "bias"):
        if (fused := f"{block}.attn_qkv.{kind}") in tensors:
            tensors.split(
                fused, {f"{block}.attn_{x}.{kind}": getattr(attention, f"{x}_proj").out_features for x in "qkv"}
            )


def _mixture(config: Any, index: int, tensors: TensorTable) -> Mixture:
    count, hidden, path = config.num_experts, config.hidden_size, f"model.layers.{index}.mlp"
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    router = HeldWeight(tensors.take(f"blk.{index}.ffn_gate_inp.weight", (count, hidden)))
    experts = {
        f"{name}_proj": ExpertLinear(
            tensors.take(f"blk.{index}.ffn_{name}_exps.weight", (count, *shape)), f"{path}.experts.{name}_proj"
        )
        for name, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width)))
    }
    return Mixture(WeightLinear(router, None, f"{path}.gate"), experts, config.num_experts_per_tok)


# Saved models name the functions from here on.


def _count_parameters(children: dict[str, Any], only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """As transformers' `num_parameters`, with a quantized weight's values in place of its bytes."""
    modules = list(torch.nn.ModuleDict(children).modules())
    sizes = {
        id(x): x.numel() for module in modules for x in module.parameters(False) if x.requires_grad >= only_trainable
    }
    for module in modules:
        if isinstance(module, HeldWeight) and not only_trainable:
            sizes[id(module.data)] = math.prod(module.shape)
    embeddings = {id(module.held.data) for module in modules if isinstance(module, WeightEmbedding)}
    return sum(size for key, size in sizes.items() if not (exclude_embeddings and key in embeddings))


def _inputs_across_the_switch(model: Any, input_ids: Any, inputs_embeds: Any = None, **keywords: Any) -> Any:
    """Phi-3 drops its cache where its angles change. Some versions of transformers then give it only one token."""
    if input_ids.shape[1] == model.config.original_max_position_embeddings + 1:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        of_all = {"next_sequence_length": None, "cache_position": positions}
        keywords.update({name: value for name, value in of_all.items() if name in keywords})
    return type(model).prepare_inputs_for_generation(model, input_ids, inputs_embeds=inputs_embeds, **keywords)


def _restore_frequencies(module: Any, _: object) -> None:
    """The hook of an earlier release's rotary embedding."""
    if module.inv_freq_bits.dtype is not torch.int32:
        raise UnavailableError("type() has spoiled this saved model's positions; load it again, and use to() instead")
    module.inv_freq = module.inv_freq_bits.view(torch.float32).clone()  # torch.save refuses views of another type


def _stay_tied(*_: object, **__: object) -> None:
    """transformers ties dense weights. These layers have none, and share theirs from the start."""


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    raise UnavailableError(
        "from_pretrained could not read this model's weights back; keep the GGUF file, or torch.save"
    )
