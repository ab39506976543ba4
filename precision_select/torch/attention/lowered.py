"""PyTorch's fused attention in another type than its inputs have."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...arrays.torch_internals import is_intercepted
from ...arrays.torch_tensors import without_autocast
from .arguments import Attention

_ABSORBING = 2.0**25  # beside this, FP32 keeps no bit of an ordinary score
_MASKING = -1000  # so far under its row's largest, an added value masks its key
_LOG2_E = math.log2(math.e)
_matmul = torch.ops.aten.matmul.default  # the public name has our replacement


def in_type(call: Attention, fused: Callable[..., Any], dtype: Any, out_dtype: Any) -> Any:
    """In bfloat16, float32 or float64, all of which have float32's range."""
    (query, key, value), mask, is_narrow = call.inputs, call.attn_mask, dtype is torch.bfloat16
    if call.has_added_mask:
        mask, has_scores = _shifted(call, out_dtype)
        key = _centred(key, _used_slots(mask.detach() > _MASKING, key)) if is_narrow else key.to(dtype)
        # An unused slot may hold FP32's largest values, which round to infinity. Halving takes no look at the mask.
        inputs = _times(query, has_scores, dtype), key, _times(value, 0.5, dtype)
        return _times(call.run_on(inputs, _as_mask(mask, dtype), fused), 2, out_dtype)
    if not is_narrow:
        return call.run_on([x.to(dtype) for x in call.inputs], mask, fused).to(out_dtype)
    if mask is None:
        return call.run_on([query.to(dtype), _centred(key, None), value.to(dtype)], mask, fused).to(out_dtype)
    used = _used_slots(mask, key)  # PyTorch gives cuDNN only -65504 for False, which a large key would outweigh
    result = call.run_on([query.to(dtype), _centred(key, used), _times(value, used, dtype)], mask, fused)
    return _times(result, _has_keys(mask), out_dtype)


def _centred(key: Any, used: Any) -> Any:
    """The keys in bfloat16, less the mean of those that are `used`, and with zeros for the others.

    That shifts all scores of a query alike, so it changes neither the softmax nor any gradient.
    """
    values = key.detach().float()
    if used is None:
        return _in_one_pass(torch.sub, key, values.mean(-2, keepdim=True).nan_to_num(0, 0, 0), torch.bfloat16)
    with without_autocast(key):
        mean = _matmul((used / used.sum(-2, keepdim=True).clamp(min=1)).mT, values)
    return _times(key - mean.nan_to_num(0, 0, 0), used, torch.bfloat16)


def _times(x: Any, factor: Any, dtype: Any) -> Any:
    return _in_one_pass(torch.mul, x, factor, dtype)


def _in_one_pass(operation: Callable[..., Any], x: Any, other: Any, dtype: Any) -> Any:
    """The result is formed in float32, and stored in this type. Tracers and autograd take the plain form."""
    if is_intercepted() or type(x) is not torch.Tensor or (x.requires_grad and torch.is_grad_enabled()):
        return operation(x, other).to(dtype)
    return operation(x, other, out=torch.empty_like(x, dtype=dtype))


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


def _used_slots(is_kept: Any, key: Any) -> Any:
    """Whether any query attends to each key, as (batch, key heads, keys, 1). The others may hold anything."""
    used = is_kept.any(-2, keepdim=True)
    if used.ndim > 2 and used.shape[-3] > (key_heads := key.shape[-3]):
        used = used.unflatten(-3, (key_heads, -1)).any(-3)
    return used.mT.expand(*key.shape[:-1], 1)


def _as_mask(mask: Any, dtype: Any) -> Any:
    """The fused kernels take only a mask whose rows are contiguous."""
    return mask.to(dtype, memory_format=torch.contiguous_format)
