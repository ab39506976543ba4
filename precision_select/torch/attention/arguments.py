"""The arguments of `scaled_dot_product_attention`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ...arrays.torch_tensors import without_autocast


@dataclasses.dataclass(slots=True)
class Attention:
    """A call of `scaled_dot_product_attention`, which has these parameters."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    _: dataclasses.KW_ONLY
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[Any, Any, Any]:
        return self.query, self.key, self.value

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.inputs if self.attn_mask is None else (*self.inputs, self.attn_mask)

    def run_on(self, inputs: Sequence[Any], mask: Any, fused: Callable[..., Any]) -> Any:
        with without_autocast(self.query):
            return fused(*inputs, mask, self.dropout_p, self.is_causal, scale=self.scale, enable_gqa=self.enable_gqa)

    def trimmed(self) -> "Attention":
        """The same call without what need not be converted: a mask's repeats, and keys after the last causal query."""
        mask, queries = self.attn_mask, self.query.shape[-2]
        if self.is_causal and self.key.shape[-2] > queries:
            return dataclasses.replace(self, key=self.key[..., :queries, :], value=self.value[..., :queries, :])
        if mask is None or mask.requires_grad or 0 not in mask.stride()[:-1]:
            return self
        once = tuple([slice(1 if stride == 0 else None) for stride in mask.stride()[:-1]])
        return dataclasses.replace(self, attn_mask=mask[once])

    @property
    def has_added_mask(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.is_floating_point()
