"""PyTorch's fused attention on 16-bit inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

# Powers of two. What is kept under the first stays finite in FP16 after any rounding.
_TOP = 15
# The values' largest. It leaves room for dropout's factor, and the gradient of the result can then be small.
_VALUES = 10
# The keys' gradient is a sum over all queries, and the queries' only an average over the keys. Keys that are this much
# larger than the queries shrink the first, so that one scale for the backward pass suits both.
_KEYS_LEAD = 6
_REACH = 100  # of any scale, so that it and its inverse are normal float32 numbers


class Attention(NamedTuple):
    """A call of `scaled_dot_product_attention`."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def run_on(self, inputs: Sequence[Any], mask: Any, fused: Callable[..., Any]) -> Any:
        with torch.autocast(self.query.device.type, enabled=False):
            return fused(*inputs, mask, self.dropout_p, self.is_causal, scale=self.scale, enable_gqa=self.enable_gqa)

    @property
    def has_added_mask(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.is_floating_point()


def unscaled(call: Attention, fused: Callable[..., Any], dtype: Any, out_dtype: Any) -> Any:
    """In a type that has float32's range."""
    mask = _shifted(call.attn_mask).to(dtype) if call.has_added_mask else call.attn_mask
    return call.run_on([x.to(dtype) for x in call[:3]], mask, fused).to(out_dtype)


def in_guarded_f16(call: Attention, fused: Callable[..., Any], out_dtype: Any) -> Any:
    """Each channel of a head is scaled: the queries' against the keys', and the values' against the result's."""
    query, key, value, mask = call[:4]
    group = query.shape[-3] // key.shape[-3]
    mask = _shifted(mask) if call.has_added_mask else mask
    scales = _scales(query.detach(), key.detach(), value.detach(), call.scale, group)
    call = call._replace(scale=1.0)
    learns_mask = call.has_added_mask and mask.requires_grad
    if not (torch.is_grad_enabled() and (learns_mask or any(x.requires_grad for x in call[:3]))):
        mask = mask.half() if call.has_added_mask else mask
        result = call.run_on(_narrowed(query, key, value, scales), mask, fused)
        return _times(result, scales.result, out_dtype)
    learned = mask.expand(*query.shape[:-1], key.shape[-2]) if learns_mask else None
    *inputs, learned, token = _Narrowing.apply(query, key, value, learned, scales, group)
    mask = learned if learns_mask else mask.half() if call.has_added_mask else mask
    result = call.run_on(inputs, mask, fused)
    largest = [_largest(x.detach(), (-2, -1)) for x in inputs[:2]]
    return _Widening.apply(result, token, scales.result, *largest, group, call.dropout_p, out_dtype)


def _shifted(mask: Any) -> Any:
    """With each row's largest at 0, which softmax ignores. What matters then keeps its bits, and no row overflows."""
    return mask - mask.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)


class _Scales(NamedTuple):
    query: Any  # for each channel
    damping: Any  # for each query
    key: Any
    value: Any
    result: Any


def _largest(x: Any, axes: int | tuple[int, ...]) -> Any:
    return torch.linalg.vector_norm(x, math.inf, axes, keepdim=True).float()


def _exponent(size: Any) -> Any:
    """Of the power of two that is no less. Nothing is gained by scaling zeros, or what is not finite."""
    return size.log2().ceil().nan_to_num(0, 0, 0).clamp(-_REACH, _REACH)


def _by_key_head(x: Any, group: int) -> Any:
    """From (heads, rows, columns) to (key heads, all their queries' rows, columns)."""
    return x if group == 1 else x.unflatten(-3, (-1, group)).flatten(-3, -2)


def _by_query_head(x: Any, group: int) -> Any:
    return x if group == 1 else x.unsqueeze(-3).expand(*x.shape[:-2], group, *x.shape[-2:]).flatten(-4, -3)


def _scales(query: Any, key: Any, value: Any, scale: float | None, group: int) -> _Scales:
    """Softmax's own factor goes into the queries, as some kernels would round a gradient after applying it."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    of_query = _by_key_head(_largest(query, -2), group).amax(-2, keepdim=True) * abs(scale)
    queries, keys = _exponent(torch.stack([of_query, _largest(key, -2)]))
    shift = (((queries + keys) / 2 + _KEYS_LEAD).floor().clamp(max=_TOP) - keys).clamp(-_REACH, _REACH)
    for_key, for_value = shift.exp2(), (_VALUES - _exponent(_largest(value, -2))).exp2()
    for_query = _by_query_head(scale / for_key, group)
    # A query is damped only where a term of its scores may pass 2^30. Its softmax picks a single key, also after that.
    damping = (2.0**_TOP / _largest(query * for_query, -1)).nan_to_num(1).clamp(2.0**-_REACH, 1)
    return _Scales(for_query, damping, for_key, for_value, _by_query_head(1 / for_value, group))


def _times(x: Any, factor: Any, dtype: Any) -> Any:
    """One pass, in which the product is formed in float32. Tracers and compilers take the plain form."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor:
        return (x * factor).to(dtype)
    return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))


def _narrowed(query: Any, key: Any, value: Any, scales: _Scales) -> list[Any]:
    pairs = (query * scales.query, scales.damping), (key, scales.key), (value, scales.value)
    return [_times(x, factor, torch.float16) for x, factor in pairs]


class _Narrowing(torch.autograd.Function):  # type: ignore[misc]
    """Its last output is a token. That one's gradient is the factor which undoes `_Widening`'s scale."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any, scales: _Scales, group: int) -> Any:
        ctx.save_for_backward(*scales[:4])
        ctx.dtypes, ctx.group = [x if x is None else x.dtype for x in (query, key, value, mask)], group
        token = scales.key.new_zeros((*key.shape[:-2], 1, 1))
        return *_narrowed(query, key, value, scales), None if mask is None else mask.half(), token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_query: Any, of_key: Any, of_value: Any, of_mask: Any, undo: Any) -> tuple[Any, ...]:
        for_query, damping, for_key, for_value = ctx.saved_tensors
        by_query = _by_query_head(undo, ctx.group)
        factors = by_query * for_query, undo * for_key, undo * for_value, by_query
        found = zip((of_query * damping, of_key, of_value, of_mask), factors, ctx.dtypes, strict=True)
        return *(None if dtype is None else _times(x, factor, dtype) for x, factor, dtype in found), None, None


class _Widening(torch.autograd.Function):  # type: ignore[misc]
    """Scales the gradient of each key head to be as large as it can be without any overflow in the kernel."""

    @staticmethod
    def forward(
        ctx: Any, result: Any, token: Any, factor: Any, queries: Any, keys: Any, group: int, dropout: float, dtype: Any
    ) -> Any:
        ctx.save_for_backward(factor, queries, keys)
        ctx.group, ctx.kept = group, max(1 - dropout, 2.0**-20)
        return _times(result, factor, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        factor, queries, keys = ctx.saved_tensors
        gradient = gradient * factor
        rows = _by_key_head(torch.linalg.vector_norm(gradient, 1, -1, keepdim=True), ctx.group)
        queries = _by_key_head(queries, ctx.group).amax(-2, keepdim=True)
        # A score's gradient is at most its probability times its row's sum times this.
        spread = 2.0 ** (_VALUES + 1)
        of_queries = rows.amax(-2, keepdim=True) * spread * keys.clamp(min=1)
        of_keys = rows.sum(-2, keepdim=True) * (spread * queries).clamp(min=1)
        scale = (_TOP - _exponent(torch.maximum(of_queries, of_keys) / ctx.kept)).exp2()
        return _times(gradient, _by_query_head(scale, ctx.group), torch.float16), 1 / scale, *[None] * 6
