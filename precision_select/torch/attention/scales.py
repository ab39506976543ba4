"""Attention's inputs, scaled into FP16. Each channel of a head has its own factors.

The queries' undo the keys', so the scores stay as they are, and the result's undo the values'. Our kernels do it in
few passes; PyTorch's operators do the same on the host, and where a tracer has to see them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...algorithms.passes.head_scaling import (
    KEYS_LEAD,
    LARGEST_VALUE,
    MOST_CHANNELS,
    REACH,
    TOP,
    narrow_heads,
    widen_heads,
)
from ...arrays.base import Signature, SignatureKey, parse_signature
from ...arrays.torch_internals import empty_strided, is_intercepted
from ...arrays.torch_tensors import TORCH, placement
from ...caches import KIB, cached
from ...device.bound_plans import BoundPlan
from ...device.plans import Plan, PlanBuilder
from ...device.resources import resources_of
from ...device.views import View, dense_view
from ...dtypes import F32, I8, parse_dtype
from ...specs import Shape
from ...weights.device_views import stored_view

# The slots of the plans here.
_INPUTS, _COPIES = ("query", "key", "value"), ("f16_query", "f16_key", "f16_value")
_NARROWING_SLOTS = *_INPUTS, *_COPIES, "factors", "damping", "used"


class Scales(NamedTuple):
    # For the queries, keys, values and result: each (..., key heads, 1, channels), or as the rows of one tensor.
    factors: Any
    damping: Any  # a further factor for each query, which is 1 unless its scores are huge
    group: int  # heads that share a key head

    def factor(self, kind: int) -> Any:
        factor = self.factors[kind] if isinstance(self.factors, list) else self.factors[..., kind : kind + 1, :]
        return factor if kind in (KEYS, VALUES) else by_query_head(factor, self.group)


QUERIES, KEYS, VALUES, RESULT = range(4)


def narrow(inputs: Sequence[Any], scale: float, used: Any) -> tuple[list[Any], Scales]:
    """Softmax's `scale` goes into the queries, as some kernels would round a gradient after applying it.

    Keys and values where `used` is false count as zeros. It is None if all are used.
    """
    query, key, value = inputs
    group = query.shape[-3] // key.shape[-3]
    if not _suits_kernels(*inputs):
        return _narrow_by_pytorch(query.detach(), key.detach(), value.detach(), scale, group, used)
    keys, addresses = zip(*map(TORCH.describe, inputs), strict=True)
    bound, allocators = _narrowing(keys, group, None if used is None else used.stride())
    with bound.device.made_current():
        *narrowed, factors, damping = made = [allocate() for allocate in allocators]
        found = *addresses, *[x.data_ptr() for x in made], 0 if used is None else used.data_ptr()
        bound.enqueue(TORCH, dict(zip(_NARROWING_SLOTS, found, strict=True)), scale, 1)
    return narrowed, Scales(factors, damping, group)


def widen(result: Any, scales: Scales, dtype: Any) -> Any:
    if isinstance(scales.factors, list) or not _suits_kernels(result):
        return times(result, scales.factor(RESULT), dtype)
    key, address = TORCH.describe(result)
    bound, allocate = _widening(key, scales.group, dtype)
    with bound.device.made_current():
        wide = allocate()
        bound.enqueue(TORCH, {"result": address, "wide": wide.data_ptr(), "factors": scales.factors.data_ptr()}, 1, 1)
    return wide


def times(x: Any, factor: Any, dtype: Any) -> Any:
    """One pass, in which the product is formed in float32. Tracers and autograd take the plain form."""
    if is_intercepted() or type(x) is not torch.Tensor or (x.requires_grad and torch.is_grad_enabled()):
        return (x * factor).to(dtype)
    return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))


def largest(x: Any, axes: int | tuple[int, ...]) -> Any:
    return torch.linalg.vector_norm(x, math.inf, axes, keepdim=True).float()


def exponent_above(size: Any) -> Any:
    """The exponent of the next power of two. It is 0 for zeros and what is not finite, which no scale helps."""
    return (size.log2().floor() + 1).nan_to_num(0, 0, 0).clamp(-REACH, REACH)


def by_key_head(x: Any, group: int) -> Any:
    """From (heads, rows, columns) to (key heads, all their queries' rows, columns)."""
    return x if group == 1 else x.unflatten(-3, (-1, group)).flatten(-3, -2)


def by_query_head(x: Any, group: int) -> Any:
    return x if group == 1 else x.unsqueeze(-3).expand(*x.shape[:-2], group, *x.shape[-2:]).flatten(-4, -3)


def _narrow_by_pytorch(
    query: Any, key: Any, value: Any, scale: float, group: int, used: Any
) -> tuple[list[Any], Scales]:
    queries = exponent_above(by_key_head(largest(query, -2), group).amax(-2, keepdim=True) * scale)
    key, value = (x if used is None else x.where(used, 0) for x in (key, value))
    keys, values = exponent_above(largest(key, -2)), exponent_above(largest(value, -2))
    for_key = (((queries + keys) / 2 + KEYS_LEAD).floor().clamp(max=TOP) - keys).clamp(-REACH, REACH).exp2()
    for_value = (LARGEST_VALUE - values).exp2()
    query = query * by_query_head(scale / for_key, group)
    # A query is damped only where a term of its scores may pass 2^30. Its softmax picks a single key, also after that.
    damping = (2.0**TOP / largest(query, -1)).nan_to_num(1).clamp(2.0**-REACH, 1)
    narrowed = [times(x, f, torch.float16) for x, f in ((query, damping), (key, for_key), (value, for_value))]
    return narrowed, Scales([scale / for_key, for_key, for_value, 1 / for_value], damping, group)


def _suits_kernels(*tensors: Any) -> bool:
    if not tensors[0].is_cuda or is_intercepted():
        return False
    channels = tensors[0].shape[-1]
    return (
        channels % 8 == 0
        and channels <= MOST_CHANNELS
        and all(x.shape[-1] == channels and placement(x)[0] for x in tensors)
    )


def _by_heads(view: View, group: int) -> View:
    (*batch, heads, rows, channels), (*steps, head_step, row_step, channel_step) = view.shape, view.strides
    strides = *steps, head_step * group, head_step, row_step, channel_step
    return view._replace(shape=(*batch, heads // group, group, rows, channels), strides=strides)


def _like(signature: Signature, dtype: Any, slot: str) -> tuple[View, Callable[[], Any]]:
    """A dense array with its axes in the same order in memory, so that the model's own reshaping stays free."""
    shape, strides = signature.shape, signature.strides
    order = sorted(range(len(shape)), key=lambda axis: (axis == len(shape) - 1, -strides[axis]))
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    view = View(slot, parse_dtype(dtype, "the dtype"), tuple(shape), tuple(s * dtype.itemsize for s in strides))
    return view, functools.partial(empty_strided, tuple(shape), strides, dtype)


@cached(8 * KIB)
def _narrowing(
    keys: tuple[SignatureKey, ...], group: int, used_strides: Shape | None
) -> tuple[BoundPlan, list[Callable[[], Any]]]:
    """The plan, and what allocates each array that it fills."""
    signatures = list(map(parse_signature, keys))
    sources = list(map(stored_view, _INPUTS, signatures))
    targets, allocators = zip(*map(_like, signatures, [torch.float16] * 3, _COPIES), strict=True)
    (query, key, _), device, groups = sources, signatures[0].device, (group, 1, 1)
    assert device is not None
    factors = dense_view("factors", F32, (*key.shape[:-2], 4, key.columns))
    damping = dense_view("damping", F32, (*query.shape[:-1], 1))
    plan = PlanBuilder()
    inputs, copies = (list(map(_by_heads, views, groups)) for views in (sources, targets))
    used = None if used_strides is None else _by_heads(View("used", I8, (*key.shape[:-1], 1), used_strides), 1)
    plan.steps += narrow_heads(inputs, copies, _by_heads(factors, 1), _by_heads(damping, group), plan.reserve, used)
    further = [TORCH.allocator(view.shape, F32, device) for view in (factors, damping)]
    return BoundPlan(plan.build(), resources_of(device)), [*allocators, *further]


@cached(8 * KIB)
def _widening(key: SignatureKey, group: int, dtype: Any) -> tuple[BoundPlan, Callable[[], Any]]:
    signature = parse_signature(key)
    assert signature.device is not None
    source = _by_heads(stored_view("result", signature), group)
    target, allocate = _like(signature, dtype, "wide")
    factors = dense_view("factors", F32, (*source.shape[:-3], 1, 4, source.columns))
    step = widen_heads(source, _by_heads(target, group), factors)
    return BoundPlan(Plan((step,)), resources_of(signature.device)), allocate
