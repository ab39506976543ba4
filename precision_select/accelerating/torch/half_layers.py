"""A 16-bit layer whose forward product has short FP16 sums. Its casts and its gradients stay PyTorch's."""

import dataclasses
import functools
from typing import Any

import torch

from ...algorithms.f16_sums.method import ShortF16Sums
from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import without_autocast
from ...policies.request import Baseline
from ...runtime.lookup import route_by_outline
from ...runtime.operands import Operands
from ...runtime.routes import Route
from ...runtime.settings.options import Keywords
from ...torch.calls import Call
from ...torch.gradients import Forward, differentiable, requires_grad
from ...torch.products import repeater
from ..catching import Caller, Function
from ..verdicts import UNSUPPORTED, Native
from .handover import is_eager_or_compiled

# The public names have our replacements.
_matmul, _einsum = torch.ops.aten.matmul.default, torch.ops.aten.einsum.default


def keywords_of_layer(caller: Caller, native: Native, operands: Operands, keywords: Keywords) -> Keywords | None:
    """Those with which the card's class decides for it. None if it is no 16-bit layer, or the program has objected."""
    if native.dtype.itemsize != 2 or not (operands.linear or caller.origin.has_parameter) or operands.b.ndim < 2:
        return None
    is_lowered = keywords.baseline in (Baseline.FAST, Baseline.CLASS)
    if not (is_lowered or native.has_narrow_reductions) or not is_eager_or_compiled():
        return None
    return keywords._replace(baseline=Baseline.CLASS, out_dtype=None, is_layer=True)


def route_of_layer(caller: Caller, native: Native, operands: Operands, keywords: Keywords) -> Route:
    """By the types that the operands have once autocast has cast them."""
    a, b, c, bias = (
        x if x is None or x.dtype is native.dtype else x.new_empty((), dtype=native.dtype).expand(x.shape)
        for x in operands.inputs
    )
    return route_by_outline(dataclasses.replace(operands, a=a, b=b, c=c, bias=bias), keywords, caller.settings)


def has_short_sums(route: Route) -> bool:
    return isinstance(route.decision._method, ShortF16Sums) and not route.has_tolerance


def runner(caller: Caller, native: Native, operands: Operands, keywords: Keywords) -> Function:
    """What runs calls like this one."""
    ours, call = repeater(keywords, caller.settings), Call.of(operands, keywords, caller.settings)
    trains = torch.is_grad_enabled() and requires_grad(*operands.inputs)

    def run(operands: Operands) -> Any:
        if operands.a.layout is not torch.strided or operands.b.layout is not torch.strided:
            return UNSUPPORTED
        if native.by_autocast:
            operands = call.operands(*[x if x is None else _cast(x, native.dtype) for x in operands.inputs])
        if not trains:
            return ours(operands)
        return differentiable(*operands.inputs, Forward(call, functools.partial(ours, operands), _by_pytorch))

    return run


def _cast(tensor: Any, dtype: Any) -> Any:
    """Autocast keeps its copy of a parameter for further calls. An `einsum` that changes nothing fetches that copy."""
    if tensor.dtype is not dtype and tensor.is_leaf and tensor.requires_grad and not internals.is_intercepted():
        tensor = _einsum("...", [tensor])
    return tensor.to(dtype)


def _by_pytorch(a: Any, b: Any, call: Call) -> Any:
    with without_autocast(a):
        return _matmul(a, b) if call.alpha == 1 else call.alpha * _matmul(a, b)
