"""A mixture of experts whose weights stay quantized."""

import math
import weakref
from typing import Any

import torch

from ... import api
from ...arrays.torch_internals import never_compiled
from ...arrays.torch_tensors import TORCH
from ...device.resources import resources_of
from ...device.views import VECTOR_BYTES
from ...dtypes import parse_dtype
from ...precisions import Precision
from ...runtime.recording.recorders import is_recorded
from ...weights.routing import routed_product
from ...weights.weight import Weight
from ..calls import weight_of
from .layers import HeldWeight, KeepsBits, WeightLayer

# A GeForce reads about this many values in the time that the host needs for one expert's product.
_VALUES_PER_CALL = 2**26

_members: weakref.WeakKeyDictionary[Weight, list[Weight]] = weakref.WeakKeyDictionary()


class Mixture(torch.nn.Module):  # type: ignore[misc]
    """In place of transformers' block, which multiplies by its router and its experts as dense tensors."""

    def __init__(self, router: Any, experts: dict[str, "ExpertLinear"], top_k: int) -> None:
        super().__init__()
        self.gate, self.experts, self.top_k = router, torch.nn.ModuleDict(experts), top_k

    def forward(self, hidden_states: Any) -> Any:
        x, experts = hidden_states.flatten(0, -2), self.experts
        # In 16 bits, logits that are close would choose other experts.
        logits, chosen = self.gate(x.to(torch.promote_types(x.dtype, torch.float32))).topk(self.top_k)
        inner = torch.nn.functional.silu(experts["gate_proj"](x, chosen)) * experts["up_proj"](x, chosen)
        results = experts["down_proj"](inner.flatten(0, 1), chosen.reshape(-1, 1)).view(*chosen.shape, x.shape[1])
        return (results * logits.softmax(-1)[..., None]).sum(1).to(x.dtype).view(hidden_states.shape)


class ExpertLinear(WeightLayer, KeepsBits):
    """It takes x of (tokens, k) and the experts of each token, (tokens, choices), and gives (tokens, choices, n)."""

    def __init__(self, stack: Weight, op: str) -> None:
        super().__init__(HeldWeight(Weight(*stack._parts()._replace(factors=()))))
        self.op, factors = op, torch.tensor(stack._factors, dtype=torch.float32, device="cpu")
        bits = factors.expand(stack.shape[0]).clone().view(torch.int32).clone() if stack._factors else None
        self.register_buffer("factor_bits", bits, persistent=False)

    def forward(self, x: Any, chosen: Any) -> Any:
        results = self.held(_chosen_products, x, chosen, self.op)
        if self.factor_bits is None:
            return results
        return (results * self.factor_bits.view(torch.float32)[chosen, None]).to(x.dtype)


def _chosen_products(stack: Weight, x: Any, chosen: Any, op: str) -> Any:
    if torch.is_grad_enabled() and x.requires_grad:
        return _expert_by_expert(stack, x, chosen, op)
    return (
        _EXPERTS(x, chosen, stack._handle, op) if torch.compiler.is_compiling() else _by_best_way(stack, x, chosen, op)
    )


def _by_best_way(stack: Weight, x: Any, chosen: Any, op: str) -> Any:
    if not (x.is_cuda and x.numel()):
        return _expert_by_expert(stack, x, chosen, op)
    is_captured = resources_of(x.device.index).is_capturing(TORCH)
    if (
        stack._encoding.blocks
        and x.dtype is not torch.float64
        and (is_captured or _is_for_one_launch(stack, x, chosen, op))
    ):
        x = (
            x
            if x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0
            else x.clone(memory_format=torch.contiguous_format)
        )
        return routed_product(x, parse_dtype(x.dtype, "the dtype"), stack, chosen.contiguous(), TORCH)
    if is_captured and not stack._encoding.blocks:
        return api.matmul(x[:, None, None], stack._data[chosen].mT, op=op, out_dtype=x.dtype).squeeze(2)
    return _expert_by_expert(stack, x, chosen, op)


def _is_for_one_launch(stack: Weight, x: Any, chosen: Any, op: str) -> bool:
    """That launch reads an expert once for each token, runs in FP32 alone, and would be missing from a recording."""
    size, pairs = math.prod(stack.shape[1:]), chosen.numel()
    if is_recorded() or pairs * size > min(pairs, stack.shape[0]) * max(2 * size, _VALUES_PER_CALL):
        return False
    return api.select(x[:1], _members_of(stack)[0].T, op=op).precision is Precision.F32_F32


def _members_of(stack: Weight) -> list[Weight]:
    if stack not in _members:
        _members[stack] = [stack[expert] for expert in range(stack.shape[0])]
    return _members[stack]


@never_compiled
def _expert_by_expert(stack: Weight, x: Any, chosen: Any, op: str) -> Any:
    """The host has to know each expert's number of tokens, and so waits for the GPU."""
    order, counts = chosen.ravel().argsort(), chosen.ravel().bincount(minlength=stack.shape[0]).tolist()
    groups = zip(x[order // chosen.shape[1]].split(counts), _members_of(stack), strict=True)
    results = [api.linear(rows, expert, op=op, out_dtype=x.dtype) for rows, expert in groups if len(rows)]
    shape = (*chosen.shape, stack.shape[1])
    return torch.cat(results)[order.argsort()].view(shape) if results else x.new_empty(shape)


# The compiler could follow neither way.
_library = torch.library.Library("precision_select", "FRAGMENT")
_library.define("_experts(Tensor x, Tensor chosen, str stack, str op) -> Tensor")
_library.impl(
    "_experts", lambda x, chosen, stack, op: _by_best_way(weight_of(stack), x, chosen, op), "CompositeExplicitAutograd"
)
_EXPERTS = torch.ops.precision_select._experts.default


@torch.library.register_fake(_EXPERTS, lib=_library)
def _shape_rule(x: Any, chosen: Any, stack: str, op: str) -> Any:
    return x.new_empty((*chosen.shape, weight_of(stack).shape[1]))
