"""From llama.cpp's metadata to transformers' configuration."""

from fnmatch import fnmatchcase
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
# These do not reach the text model's arithmetic, or say only what the tensors' shapes do.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "pooling_type", "attention.layer_norm_epsilon", "expert_used_count"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "vision.*", "mm.*", "classifier.*"),
)
# Keys of other architectures, with the values at which they do nothing. llama.cpp reads 0 as not set.
_NEUTRAL = {
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), (0,)),
    **dict.fromkeys(("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("use_parallel_residual", "expert_shared_count", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale", "rope.freq_scale"), (0, 1)),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count", "expert_group_used_count"), (0, 1)),
}


def refuse_unknown_keys(own: Metadata) -> None:
    """Call it once all that we follow has been read."""
    for key in own.unasked():
        is_whole_window = key == "attention.sliding_window" and own.number(key, 0) >= own.number("context_length")
        if not (is_whole_window or own[key] in _NEUTRAL.get(key, ()) or any(fnmatchcase(key, x) for x in _HARMLESS)):
            raise own.refusal(key, "absent, as it could change the results and we do not follow it")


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
