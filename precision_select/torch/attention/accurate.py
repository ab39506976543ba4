"""Float32 attention and its gradients on our kernels. Compiled code has them as two operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...algorithms.attention.planner import STATISTICS, Behaviour, attention_plan
from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import MEMORY_ERRORS, TORCH, placement, without_autocast
from ...caches import KIB, cached
from ...device.bound_plans import BoundPlan
from ...device.resources import resources_of
from ...device.views import VECTOR_BYTES, View
from ...dtypes import F32, I8, I32
from .arguments import Attention

_TYPES = {torch.float32: F32, torch.bool: I8, torch.int32: I32}
_own_attention = internals.native_at(f"{internals.NN_FUNCTIONS}:scaled_dot_product_attention")

_library = torch.library.Library("precision_select", "FRAGMENT")
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_SETTINGS = "float scale, bool is_causal, bool is_fused"
_library.define(f"attention({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
_library.define(
    f"attention_backward({_INPUTS}, Tensor out, Tensor statistics, Tensor doubts, Tensor gradient, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)


class _Settings(NamedTuple):
    scale: float
    is_causal: bool
    # Whether PyTorch would use its fused kernel, whose result has the heads side by side in memory. See `Behaviour`.
    is_fused: bool


def attend(call: Attention, is_fused: bool) -> tuple[Any, Any]:
    """The result, and for each key head whether it was doubted. The inputs have three or four axes."""
    query, key, value = inputs = [x if x.ndim == 4 else x[None] for x in call.inputs]
    scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
    settings = _Settings(float(scale), bool(call.is_causal), is_fused)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        out, doubts = _DifferentiableAttention.apply(*inputs, call.attn_mask, settings)
        out = out if is_fused else out.clone()  # PyTorch's would not be saved, so the program may change it
    else:
        out, _, doubts = _forward(query, key, value, call.attn_mask, settings)
    return out if call.query.ndim == 4 else out[0], doubts


def imitate(call: Attention, fused: Callable[..., Any]) -> Any:
    """On the host: PyTorch's own attention, on inputs that have lost the one bit that two FP16 parts cannot hold."""
    lost = ((x.detach() - (x.detach().view(torch.int32) & -2).view(torch.float32)).nan_to_num(0) for x in call.inputs)
    return call.run_on([x - bit for x, bit in zip(call.inputs, lost, strict=True)], call.attn_mask, fused)


class _DifferentiableAttention(internals.SingleLevelFunction):  # type: ignore[misc]
    """It saves what PyTorch's fused kernel does: the inputs, the result, and a few numbers for each query."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any, settings: _Settings) -> tuple[Any, Any]:
        out, statistics, doubts = _forward(query, key, value, mask, settings)
        ctx.settings = settings
        ctx.save_for_backward(query, key, value, mask, out, statistics, doubts)
        ctx.mark_non_differentiable(doubts)
        return out, doubts

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Any, _: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        if internals.is_only_compiled() and internals.is_intercepted():
            found = torch.ops.precision_select.attention_backward(*saved, gradient, *ctx.settings)
        elif torch.is_grad_enabled() or internals.is_intercepted() or not placement(gradient)[0]:
            found = _by_pytorch(saved[:3], saved[3], gradient, ctx.settings)
        else:
            found = _run_backward(*saved, gradient, *ctx.settings)
        return *found, None, None


def _by_pytorch(inputs: Sequence[Any], mask: Any, gradient: Any, settings: _Settings) -> list[Any]:
    """Gradients that can be differentiated or batched wherever PyTorch's own can."""
    records, is_grouped = torch.is_grad_enabled(), inputs[0].shape[1] != inputs[1].shape[1]
    with torch.enable_grad(), without_autocast(gradient):
        inputs = [x.view_as(x) for x in inputs]  # one tensor may be several of them
        out = _own_attention(*inputs, mask, is_causal=settings.is_causal, scale=settings.scale, enable_gqa=is_grouped)
    found = iter(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], gradient, create_graph=records))
    return [next(found) if x.requires_grad else None for x in inputs]


def _forward(query: Any, key: Any, value: Any, mask: Any, settings: _Settings) -> tuple[Any, Any, Any]:
    if internals.is_intercepted():
        return torch.ops.precision_select.attention(query, key, value, mask, *settings)
    return _run_forward(query, key, value, mask, *settings, may_raise=True)


def _results(query: Any, key: Any, value: Any, mask: Any, scale: float, is_causal: bool, is_fused: bool) -> Any:
    batch, heads, queries, _ = query.shape
    shape = batch, heads, queries, value.shape[-1]
    out = _with_heads_side_by_side(query, shape) if is_fused else query.new_empty(shape)
    doubts = query.new_empty((batch, key.shape[1], 1, 1), dtype=torch.int32)
    return out, query.new_empty((batch, heads, STATISTICS, queries)), doubts


def _gradients(query: Any, key: Any, value: Any, *_: Any) -> Any:
    return tuple([_with_heads_side_by_side(x, x.shape) for x in (query, key, value)])


def _with_heads_side_by_side(like: Any, shape: Any) -> Any:
    """As models hold their heads, so that their own reshaping stays free."""
    _, heads, rows, width = shape
    return like.new_empty_strided(shape, (rows * heads * width, width, heads * width, 1))


def _run_forward(query: Any, key: Any, value: Any, mask: Any, *settings: Any, may_raise: bool = False) -> Any:
    out, statistics, doubts = results = _results(query, key, value, mask, *settings)
    tensors = {"query": query, "key": key, "value": value, "out": out, "statistics": statistics, "doubts": doubts}
    _run(tensors, mask, _Settings(*settings), may_raise)
    return results


def _run_backward(
    query: Any, key: Any, value: Any, mask: Any, out: Any, statistics: Any, doubts: Any, gradient: Any, *settings: Any
) -> Any:
    results = _gradients(query, key, value)
    tensors = {"query": query, "key": key, "value": value, "out": out, "gradient": gradient}
    tensors |= dict(zip(("of_query", "of_key", "of_value"), results, strict=True))
    _run({**tensors, "statistics": statistics.contiguous(), "doubts": doubts.clone()}, mask, _Settings(*settings))
    return results


def _run(tensors: dict[str, Any], mask: Any, settings: _Settings, may_raise: bool = False) -> None:
    """Without memory for the parts, it computes every head in FP32, unless the caught call can fall back whole."""
    tensors = {name: x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous() for name, x in tensors.items()}
    if mask is not None:
        tensors["mask"] = mask.expand(*tensors["query"].shape[:3], tensors["key"].shape[2])
    try:
        return enqueue(tensors, settings, has_parts=True)
    except MEMORY_ERRORS:
        if may_raise:
            raise
    tensors["doubts"].fill_(1)
    enqueue(tensors, settings, has_parts=False)


def enqueue(tensors: dict[str, Any], settings: _Settings, has_parts: bool) -> None:
    addresses = {name: x.data_ptr() for name, x in tensors.items()}
    layouts = tuple(
        [(name, x.dtype, x.shape, x.stride(), addresses[name] % VECTOR_BYTES) for name, x in tensors.items()]
    )
    bound = _bound(
        layouts, Behaviour(settings.is_causal, not settings.is_fused), has_parts, tensors["query"].get_device()
    )
    bound.run(TORCH, addresses, settings.scale * math.log2(math.e))


@cached(16 * KIB)
def _bound(layouts: tuple[Any, ...], behaviour: Behaviour, has_parts: bool, index: int) -> BoundPlan:
    arrays = {
        name: View(name, _TYPES[dtype], tuple(shape), tuple(x * dtype.itemsize for x in strides), 0, misalignment)
        for name, dtype, shape, strides, misalignment in layouts
    }
    device = resources_of(index)
    return BoundPlan(attention_plan(arrays, behaviour, device.capability, has_parts), device)


_library.impl("attention", _run_forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("precision_select::attention", _results, lib=_library)
torch.library.register_fake("precision_select::attention_backward", _gradients, lib=_library)
