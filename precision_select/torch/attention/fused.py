"""PyTorch's fused attention on 16-bit inputs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...algorithms.passes.head_scaling import LARGEST_VALUE, TOP
from ...arrays.torch_tensors import without_autocast
from . import scales as scaling
from .scales import Scales, by_key_head, by_query_head, exponent_above, largest, times

_ABSORBING = 2.0**25  # beside this, FP32 keeps no bit of an ordinary score
_LOG2_E = math.log2(math.e)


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


def unscaled(call: Attention, fused: Callable[..., Any], dtype: Any, out_dtype: Any) -> Any:
    """Run it in a type that has float32's range, and so needs no guard."""
    (query, key, value), mask = call.inputs, call.attn_mask
    if call.has_added_mask:
        mask, has_scores = _shifted(call, out_dtype)
        # An unused slot may hold FP32's largest values, which round to infinity. Halving takes no look at the mask.
        inputs = times(query, has_scores, dtype), key.to(dtype), times(value, 0.5, dtype)
        return times(call.run_on(inputs, _as_mask(mask, dtype), fused), 2, out_dtype)
    if mask is None or dtype is not torch.bfloat16:
        return call.run_on([x.to(dtype) for x in call.inputs], mask, fused).to(out_dtype)
    used = _used_slots(call)  # PyTorch gives cuDNN only -65504 for False, which a large key would outweigh
    result = call.run_on([query.to(dtype), times(key, used, dtype), times(value, used, dtype)], mask, fused)
    return times(result, _has_keys(mask), out_dtype)


def in_guarded_f16(call: Attention, fused: Callable[..., Any], out_dtype: Any) -> Any:
    """For a call whose mask, if it has one, is boolean."""
    (query, key, value), mask = call.inputs, call.attn_mask
    used = None if mask is None else _used_slots(call)
    inputs, scales = scaling.narrow(call.inputs, query.shape[-1] ** -0.5 if call.scale is None else call.scale, used)
    call = dataclasses.replace(call, scale=1.0)

    def attend(inputs: Sequence[Any]) -> Any:
        result = call.run_on(inputs, mask, fused)
        return result if mask is None else result * _has_keys(mask)

    if not (torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)):
        return scaling.widen(attend(inputs), scales, out_dtype)

    sizes = [largest(x, (-2, -1)) for x in inputs[:2]]
    *inputs, token = _Narrowing.apply(query, key, value, inputs, scales)
    return _Widening.apply(attend(inputs), token, scales, sizes, call.dropout_p, out_dtype)


def _shifted(call: Attention, native_dtype: Any) -> tuple[Any, Any]:
    """The mask with each row's largest shifted to 0, so that what matters keeps its bits; and which rows have scores.

    Softmax ignores such a shift, but PyTorch's rounding does not. In a row that is masked whole with a large number,
    adding that number wipes out the scores, and with a still larger one the row counts as masked with infinity.
    """
    mask, is_cuda = call.attn_mask, call.query.is_cuda
    top = mask.detach().amax(-1, keepdim=True)
    theirs = top.to(native_dtype).float()
    if is_cuda and not call.enable_gqa and torch.backends.cuda.mem_efficient_sdp_enabled():
        theirs = theirs * _LOG2_E  # that kernel works in powers of two
    return mask - torch.where(theirs == -math.inf, math.inf, top.nan_to_num(0, 0, 0)), top.abs() < _ABSORBING


def _has_keys(mask: Any) -> Any:
    """Whether each query has any key under a boolean mask. In FP32 one with none gives 0, but not in cuDNN's kernel."""
    return mask.any(-1, keepdim=True)


def _used_slots(call: Attention) -> Any:
    """Whether any query attends to each key, as (batch, key heads, keys, 1). The others may hold anything."""
    used = call.attn_mask.any(-2, keepdim=True)
    if used.ndim > 2 and used.shape[-3] > (key_heads := call.key.shape[-3]):
        used = used.unflatten(-3, (key_heads, -1)).any(-3)
    return used.mT.expand(*call.key.shape[:-1], 1)


def _as_mask(mask: Any, dtype: Any) -> Any:
    """The fused kernels take only a mask whose rows are contiguous."""
    return mask.to(dtype, memory_format=torch.contiguous_format)


class _Narrowing(torch.autograd.Function):  # type: ignore[misc]
    """The FP16 copies of the inputs, and an empty tensor whose gradient brings the factor that undoes `_Widening`'s."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, copies: list[Any], scales: Scales) -> Any:
        ctx.save_for_backward(scales.damping, *map(scales.factor, (scaling.QUERIES, scaling.KEYS, scaling.VALUES)))
        ctx.dtypes, ctx.group = [x.dtype for x in (query, key, value)], scales.group
        token = scales.damping.new_empty((*key.shape[:-2], 1, 1))
        return *copies, token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_query: Any, of_key: Any, of_value: Any, undo: Any) -> tuple[Any, ...]:
        damping, for_query, for_key, for_value = ctx.saved_tensors
        factors = by_query_head(undo, ctx.group) * for_query, undo * for_key, undo * for_value
        return *map(times, (of_query * damping, of_key, of_value), factors, ctx.dtypes), None, None


class _Widening(torch.autograd.Function):  # type: ignore[misc]
    """Scales the gradient of each key head to be as large as it can be without any overflow in the kernel."""

    @staticmethod
    def forward(ctx: Any, result: Any, token: Any, scales: Scales, sizes: list[Any], dropout: float, dtype: Any) -> Any:
        ctx.save_for_backward(scales.factor(scaling.RESULT), *sizes)
        ctx.group, ctx.kept = scales.group, max(1 - dropout, 2.0**-20)
        return scaling.widen(result, scales, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        factor, queries, keys = ctx.saved_tensors
        gradient = gradient * factor
        rows = by_key_head(torch.linalg.vector_norm(gradient, 1, -1, keepdim=True), ctx.group)
        queries = by_key_head(queries, ctx.group).amax(-2, keepdim=True)
        # A score's gradient is at most its probability times its row's sum times this.
        spread = 2.0 ** (LARGEST_VALUE + 1)
        of_queries = rows.amax(-2, keepdim=True) * spread * keys.clamp(min=1)
        of_keys = rows.sum(-2, keepdim=True) * (spread * queries).clamp(min=1)
        scale = (TOP - exponent_above(torch.maximum(of_queries, of_keys) / ctx.kept)).exp2()
        return times(gradient, by_query_head(scale, ctx.group), torch.float16), 1 / scale, *[None] * 4
