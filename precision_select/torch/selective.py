"""Selective checkpointing asks a policy which operators' results to keep, and a policy names PyTorch's operators.

So there a product of ours is dispatched as the `mm`, `addmm`, `bmm` or `baddbmm` that it replaces. Its arguments are
stand-ins with the right shapes, whose class then runs our product.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..arrays import torch_internals as internals
from ..runtime.operands import Operands
from .calls import result_shape

_aten = torch.ops.aten


class _StandIn(torch.Tensor):  # type: ignore[misc]
    compute: Callable[[], Any]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator.overloadpacket not in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm):
            return NotImplemented  # it has no values
        return arguments[0].compute()


def shown_as_pytorchs(operands: Operands, compute: Callable[[], Any]) -> Any:
    """The result of `compute`, or what the policy has kept of it."""
    a, b, has_addend = operands.a, operands.b, operands.c is not None or operands.bias is not None
    shape, k = result_shape(a, b, operands.linear), a.shape[-1]
    n = shape[-1] if len(b.shape) > 1 else 1
    if len(b.shape) <= 2:
        operator, batch, m = _aten.addmm if has_addend else _aten.mm, [], math.prod(a.shape[:-1])
    else:
        operator, m = _aten.baddbmm if has_addend else _aten.bmm, math.prod(a.shape[-2:-1])
        batch = [math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))]
    like, flat = next(filter(torch.is_tensor, operands.inputs)), (*batch, m, n)
    shapes = *[flat] * has_addend, (*batch, m, k), (*batch, k, n)
    stand_ins = [internals.without_values(_StandIn, sizes, like) for sizes in shapes]
    stand_ins[0].compute = lambda: internals.unsafe_view(compute(), flat)
    result = operator.default(*stand_ins)
    return result if len(a.shape) == len(b.shape) == 2 else internals.unsafe_view(result, shape)
