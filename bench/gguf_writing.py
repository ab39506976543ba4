"""Writing transformers' models as GGUF files. conda-forge's llama.cpp comes without its converter."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

# Where each format keeps its FP16 scales, in bytes from the start of a block, and what gives values of about 0.02.
_SCALES = {"q4_0": {0: 4e-3}, "q4_k": {0: 8e-5, 2: 6e-4}, "q6_k": {208: 1.5e-5}, "q8_0": {0: 3e-4}}
_DISTINCT_BLOCKS = 100_003
_OF_SOME_MODELS = {
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


@functools.cache
def _distinct_blocks(format: str) -> Any:
    kind, random = gguf.GGMLQuantizationType[format.upper()], np.random.default_rng(1)
    blocks = random.integers(0, 256, (_DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if format not in _SCALES:  # then those whose scales happen to be moderate
        with np.errstate(all="ignore"):
            largest = abs(gguf.dequantize(blocks[:8192], kind)).max(axis=1)
        return blocks[:8192][(largest > 1e-2) & (largest < 1e3)]
    # With both signs, no format's values have a mean.
    factors = random.uniform(0.5, 1.5, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    for offset, scale in _SCALES[format].items():
        blocks[:, offset : offset + 2] = (factors * scale).astype(np.float16).view(np.uint8)
    return blocks


@functools.cache
def random_blocks(format: str, n: int, k: int) -> Any:
    values, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    blocks, random = _distinct_blocks(format), np.random.default_rng(1)
    return blocks[random.integers(len(blocks), size=n * k // values)].reshape(n, -1)


def write_gguf(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Iterable[tuple[str, Any]]) -> Path:
    """A tensor is an array, or a pair of blocks and their format's name."""
    writer, kinds = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
    for key, value in metadata.items():
        writer.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))
    for name, tensor in tensors:
        data, format = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=format and gguf.GGMLQuantizationType[format.upper()])
    finish(writer)
    return path


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def architecture_of(config: Any) -> str:
    return {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}.get(
        config.model_type, config.model_type
    )


def model_metadata(config: Any) -> dict[str, Any]:
    """The keys that llama.cpp's converter writes, but for scaled positions."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    own = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        **{key: getattr(config, field, None) for key, field in _OF_SOME_MODELS.items()},
    }
    return {f"{architecture_of(config)}.{key}": value for key, value in own.items() if value is not None}


def vocabulary_metadata(tokenizer: Any, splitting: str) -> dict[str, Any]:
    """For a byte-pair tokenizer. `splitting` is llama.cpp's name for the way it cuts text into words."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    own = {
        "model": "gpt2",
        "pre": splitting,
        "tokens": tokens,
        "token_type": [int(kinds.get(index, gguf.TokenType.NORMAL)) for index in range(len(tokens))],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
    }
    of_chats = {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return {**{f"tokenizer.ggml.{key}": value for key, value in own.items()}, **of_chats}


def tensor_names(model: Any) -> dict[str, str]:
    """llama.cpp's name for each parameter."""
    architecture = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(model.config))
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    return {path: names.get_name(path, (".weight", ".bias")) for path, _ in model.named_parameters()}


def model_tensors(model: Any, stored: Callable[[str, Any], Any] | None = None) -> Iterable[tuple[str, Any]]:
    """In llama.cpp's names and order of rows. `stored` turns a matrix into what `write_gguf` is to store."""
    config, names = model.config, tensor_names(model)
    for path, parameter in model.named_parameters():
        name, values = names[path], parameter.detach().float().numpy()
        parts = {name: values}
        if architecture_of(config) == "llama" and ("q_proj" in path or "k_proj" in path):
            halves = np.arange(len(values)).reshape(-1, 2, model.model.layers[0].self_attn.head_dim // 2)
            parts = {name: values[np.stack([halves[:, 0], halves[:, 1]], axis=-1).ravel()]}
        elif "gemma" in config.model_type and values.ndim == 1:
            parts = {name: values + 1}
        elif values.ndim == 3:
            kinds = path.rpartition(".")[2].split("_")[:-1]
            names_of_parts = (f"blk.{path.split('.')[2]}.ffn_{kind}_exps.weight" for kind in kinds)
            parts = dict(zip(names_of_parts, map(np.copy, np.split(values, len(kinds), axis=1)), strict=True))
        for name, values in parts.items():
            yield name, stored(name, values) if stored and values.ndim > 1 and "gate_inp" not in name else values
