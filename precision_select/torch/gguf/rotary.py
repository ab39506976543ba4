"""The angles by which positions turn Q and K, as llama.cpp works them out from a file."""

import math
from typing import Any

import torch

from .architectures import Architecture, Fields, head_size
from .layers import KeepsBits
from .metadata import Metadata
from .tensor_table import TensorTable

_DEFAULT_BASE = 10000.0
_SCALING = "rope.scaling."
_FOLLOWED = (
    *("type", "factor", "attn_factor", "original_context_length", "finetuned"),
    *("yarn_beta_fast", "yarn_beta_slow", "yarn_ext_factor", "yarn_attn_factor", "yarn_log_multiplier"),
)


class Rotary(KeepsBits):
    """In place of transformers' own, which has no partial YaRN and lets `.to()` round its frequencies."""

    bits: Any

    def __init__(self, frequencies: Any, magnitude: float, long_from: int | None = None) -> None:
        """With `long_from`, a second row of frequencies serves every sequence that reaches that position."""
        super().__init__()
        self.attention_scaling, self.long_from = magnitude, long_from
        self.register_buffer("bits", frequencies.view(torch.int32).clone(), persistent=False)

    @property
    def inv_freq(self) -> Any:
        return self.bits.view(torch.float32)

    def forward(self, x: Any, position_ids: Any) -> tuple[Any, Any]:
        frequencies = self.inv_freq.to(x.device)
        if self.long_from is not None:
            frequencies = torch.where(position_ids.max() >= self.long_from, frequencies[1], frequencies[0])
        halves = position_ids[..., None].float() * frequencies
        angles = torch.cat((halves, halves), dim=-1)
        return (angles.cos() * self.attention_scaling).to(x.dtype), (angles.sin() * self.attention_scaling).to(x.dtype)


class RotaryByLayerType(torch.nn.ModuleDict):  # type: ignore[misc]
    def forward(self, x: Any, position_ids: Any, layer_type: str) -> tuple[Any, Any]:
        return self[layer_type](x, position_ids)


def rotary_embedding(architecture: Architecture, own: Metadata, tensors: TensorTable) -> tuple[Any, Fields]:
    """The module, and as much of it as transformers' `rope_parameters` can say."""
    size, parameters = own.number("rope.dimension_count", head_size(own)), _parameters(architecture, own)
    if not architecture.has_long_rope:
        own.allow_only("rope.dimension_count", head_size(own))
    elif size % 2 or size > head_size(own):
        raise own.refusal("rope.dimension_count", "even, and at most the size of a head")
    frequencies, overall = _frequencies(size, parameters, _ramp_share(own)), own.number(f"{_SCALING}attn_factor", 1.0)
    magnitude, long_from = overall * parameters.get("attention_factor", 1.0), None
    if "rope_freqs.weight" in tensors:  # how Llama 3.1's longer context is stored
        frequencies /= tensors.values("rope_freqs.weight", frequencies.shape)
    elif architecture.has_long_rope and "rope_factors_long.weight" in tensors:
        divisors = [tensors.values(f"rope_factors_{kind}.weight", frequencies.shape) for kind in ("short", "long")]
        frequencies, long_from = frequencies / torch.stack(divisors), _original_context(own)
    module = Rotary(frequencies, magnitude, long_from)
    if not architecture.has_local_rope:
        return module, parameters
    local = {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", _DEFAULT_BASE)}
    modules = {"full_attention": module, "sliding_attention": Rotary(_frequencies(size, local, 0), overall)}
    return RotaryByLayerType(modules), {"full_attention": parameters, "sliding_attention": local}


def _original_context(own: Metadata) -> int:
    return own.number(f"{_SCALING}original_context_length", own.number("context_length"))


def _ramp_share(own: Metadata) -> float:
    """How far YaRN leaves the fast frequencies unscaled. A negative number means that it is not set."""
    key = f"{_SCALING}yarn_ext_factor"
    return 1.0 if key not in own or (type(own[key]) in (int, float) and own[key] < 0) else own.number(key, 0.0)


def _parameters(architecture: Architecture, own: Metadata) -> Fields:
    kinds, kind = (
        ["none", "linear", "yarn", *["longrope"] * architecture.has_long_rope],
        own.get(f"{_SCALING}type", "linear"),
    )
    if kind not in kinds:
        raise own.refusal(f"{_SCALING}type", "none, linear or yarn")
    for name in _FOLLOWED:  # some have no effect under this kind of scaling
        own.get(_SCALING + name)
    plain = {"rope_type": "default", "rope_theta": own.number("rope.freq_base", _DEFAULT_BASE)}
    factor = own.number(f"{_SCALING}factor", own.number("rope.scale_linear", None))
    if kind not in ("linear", "yarn") or factor is None:
        return plain
    scaled = {**plain, "rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaled
    growth = 0.1 * math.log(max(factor, 1))
    usual = (1 + growth) / (1 + growth * own.number(f"{_SCALING}yarn_log_multiplier", 0)) if _ramp_share(own) else 1.0
    return {
        **scaled,
        "original_max_position_embeddings": _original_context(own),
        "beta_fast": own.number(f"{_SCALING}yarn_beta_fast", 32.0),
        "beta_slow": own.number(f"{_SCALING}yarn_beta_slow", 1.0),
        "attention_factor": own.number(f"{_SCALING}yarn_attn_factor", usual),
    }


def _frequencies(size: int, parameters: Fields, ramp_share: float) -> Any:
    base, pairs, unscaled = parameters["rope_theta"], torch.arange(size // 2, dtype=torch.float32, device="cpu"), 0.0
    if parameters["rope_type"] == "yarn":
        # The pairs that make so many turns within the original context.
        turns = parameters["original_max_position_embeddings"] / (2 * math.pi)
        fast, slow = (size / 2 * math.log(turns / parameters[name], base) for name in ("beta_fast", "beta_slow"))
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        unscaled = ramp_share * (1 - ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1))
    return (unscaled + (1 - unscaled) / parameters.get("factor", 1)) / base ** (2 * pairs / size)
