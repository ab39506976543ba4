"""The architectures that we run, and what transformers' tables of GGUF keys miss of each. llama.cpp is the standard."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...errors import BadValueError, must_be, one_of
from .metadata import Metadata

Fields = dict[str, Any]  # of transformers' configuration


class Architecture(NamedTuple):
    model_type: str
    table: str  # its entry in transformers' GGUF_CONFIG_MAPPING
    further_fields: Callable[[Metadata], Fields] = lambda _: {}
    pairs_rows: bool = False  # the file has the rows of Q and K that turn together side by side
    norm_offset: float = 0.0  # which the file has added to the norms' weights, and the model adds again
    has_long_rope: bool = False  # it may turn part of a head, and by other angles beyond its original context
    has_local_rope: bool = False  # layers with a window have frequencies of their own


def head_size(own: Metadata) -> int:
    return own.number("attention.key_length", own.number("embedding_length") // own.number("attention.head_count"))


def _gemma(own: Metadata, window: int | None, period: int, layers_of_27b: int) -> Fields:
    layers, pattern = own.number("block_count"), "attention.sliding_window_pattern"
    is_windowed = own.get(pattern)
    if not isinstance(is_windowed, list):
        is_windowed = [(i + 1) % own.number(pattern, period) for i in range(layers)]
    elif len(is_windowed) != layers:
        raise own.refusal(pattern, "a number, or a list with an entry for each layer")
    # No key holds the attention's scale. Only the model of 27B has another than its heads' size gives.
    width = own.number("embedding_length") // own.number("attention.head_count")
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else head_size(own),
        "sliding_window": window or own.number("context_length"),
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in is_windowed],
    }


def _gemma2(own: Metadata) -> Fields:
    own.allow_only("rope.freq_base_swa", own.number("rope.freq_base", 10000.0))
    return {
        **_gemma(own, own.number("attention.sliding_window", 4096), period=2, layers_of_27b=46),
        "attn_logit_softcapping": float(own.number("attn_logit_softcapping", 50)),
        "final_logit_softcapping": float(own.number("final_logit_softcapping", 30)),
        "attn_implementation": "eager",  # some versions of transformers would otherwise leave out the first cap
    }


def _gemma3(own: Metadata) -> Fields:
    # These are Ollama's names, and its default for the global base.
    own.respell("rope.global.freq_base", "rope.freq_base")
    own.respell("rope.local.freq_base", "rope.freq_base_swa")
    if "rope.local.freq_base" in own:
        own.setdefault("rope.freq_base", 1e6)
    return {
        **_gemma(own, own.number("attention.sliding_window", None), period=6, layers_of_27b=62),
        "final_logit_softcapping": own.number("final_logit_softcapping", None),
    }


def _phi3(own: Metadata) -> Fields:
    """llama.cpp leaves out its window, which files often state wrongly."""
    own.get("attention.sliding_window")
    original = own.number("rope.scaling.original_context_length", own.number("context_length"))
    return {"original_max_position_embeddings": original, "sliding_window": None}


def _experts(own: Metadata) -> Fields:
    own.allow_only("expert_weights_scale", 1, 0)
    own.allow_only("expert_weights_norm", True)
    own.allow_only("expert_gating_func", 1, 0)  # a softmax, or the default, which is that too
    if (used := own.number("expert_used_count")) > own.number("expert_count"):
        raise own.refusal("expert_used_count", "at most the number of experts")
    return {"num_experts": own.number("expert_count"), "num_experts_per_tok": used}


def _qwen3_moe(own: Metadata) -> Fields:
    width = own.number("feed_forward_length") // own.number("expert_used_count")
    width = own.number("expert_feed_forward_length", width)
    return {**_experts(own), "moe_intermediate_size": width, "norm_topk_prob": True}


_MIXTRAL = Architecture("mixtral", "llama", _experts, pairs_rows=True)
ARCHITECTURES = {
    "llama": Architecture("llama", "llama", pairs_rows=True),
    "qwen2": Architecture("qwen2", "qwen2"),
    "qwen3": Architecture("qwen3", "qwen3"),
    "qwen3moe": Architecture("qwen3_moe", "qwen3_moe", _qwen3_moe),
    "gemma2": Architecture("gemma2", "gemma2", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", "gemma3", _gemma3, norm_offset=1, has_local_rope=True),
    "phi3": Architecture("phi3", "phi3", _phi3, has_long_rope=True),
}


def architecture_of(pairs: Mapping[str, Any]) -> tuple[Architecture, Metadata]:
    architecture = pairs.get("general.architecture")
    if not (isinstance(architecture, str) and architecture in ARCHITECTURES):
        names = ["llama (which Mistral, Mixtral and SmolLM2 are too)", *list(ARCHITECTURES)[1:]]
        raise BadValueError(must_be("its architecture", one_of(names), architecture))
    own = Metadata(pairs, architecture)
    if architecture == "llama" and own.number("expert_count", 0):
        return _MIXTRAL, own
    if architecture != "qwen3moe":
        own.allow_only("expert_count", 0)
    return ARCHITECTURES[architecture], own
