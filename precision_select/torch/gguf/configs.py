"""From llama.cpp's metadata to transformers' configuration."""

from typing import Any

from ...weights.gguf.header import Header
from .architectures import Architecture, Fields, head_size
from .metadata import Metadata

_REQUIRED = (
    *("context_length", "block_count", "embedding_length", "feed_forward_length"),
    *("attention.head_count", "attention.layer_norm_rms_epsilon"),
)
# Many files name one ending, and leave the end of a turn to be known by its text.
_ENDINGS = frozenset(
    (
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|end_of_turn|>"),
        *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    )
)


def configuration_fields(transformers: Any, architecture: Architecture, own: Metadata) -> Fields:
    """All that the model's own keys tell, but for positions. One that the model would not follow is an error."""
    table = transformers.integrations.GGUF_CONFIG_MAPPING[architecture.table]
    fields = {table[key]: own.number(key) for key in _REQUIRED}
    own.allow_only("attention.value_length", head_size(own))
    own.allow_only("attention.causal", True)
    return {
        **fields,
        "head_dim": head_size(own),
        "num_key_value_heads": own.number("attention.head_count_kv", fields["num_attention_heads"]),
        **architecture.further_fields(own),
    }


def special_tokens(header: Header, vocabulary: int) -> Fields:
    """An id outside the vocabulary stands for none."""

    def named(name: str) -> int | None:
        found = header.get(f"tokenizer.ggml.{name}_token_id")
        return found if type(found) is int and 0 <= found < vocabulary else None

    found = *map(named, ("eos", "eot", "eom")), *header.places_in("tokenizer.ggml.tokens", _ENDINGS)
    endings = [token for token in dict.fromkeys(found) if token is not None and token < vocabulary]
    return {
        "bos_token_id": named("bos"),
        "pad_token_id": named("padding"),
        "eos_token_id": endings if len(endings) > 1 else next(iter(endings), None),
    }
