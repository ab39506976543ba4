"""Products that cannot go straight to a route: something has to see them, or their values are out of reach."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH, out_refused
from ..errors import BadValueError, must_be
from ..runtime.lookup import foresee
from ..runtime.options import Keywords, checked_options
from ..runtime.route_building import Prospect
from ..weights.weight import Weight
from .calls import Call
from .foreign import own_product
from .gradients import requires_grad
from .narrowing import narrowed_if_able, reads_bf16
from .operator import result_dtype, through_operator

# Whether a decided call, with these keywords, is ours to run.
Takes: TypeAlias = Callable[[Prospect, tuple[Any, ...]], bool]


def with_hidden_values(operands: tuple[Any, ...], call: Call, takes: Takes | None) -> Any:
    tensors = [x for x in operands[:5] if torch.is_tensor(x)]
    a, b, c, bias, out = operands[:5]
    if out is not None and (out.is_conj() or out.is_neg()):
        raise out_refused()
    if takes:
        return NotImplemented
    if any(map(internals.is_stand_in, tensors)):
        return seen_by_pytorch(operands, call, None)
    for tensor in filter(internals.is_freed, tensors):
        TORCH.describe(tensor)  # which raises, where PyTorch's own product may crash
    return stored(own_product(a, b, c, bias, _for_out(call, out)), out)


def seen_by_pytorch(operands: tuple[Any, ...], call: Call, takes: Takes | None) -> Any:
    a, b, c, bias, out = operands[:5]
    if any(torch.is_tensor(x) and internals.is_wrapper(x) for x in operands[:5]):
        return NotImplemented if takes else stored(own_product(a, b, c, bias, _for_out(call, out)), out)
    if out is not None and torch.is_grad_enabled() and requires_grad(*operands[:5]):
        raise out_refused()
    call = _for_out(call, out)
    is_compiled = internals.is_compiled() and not internals.is_transformed()
    if takes or is_compiled:
        prospect, keywords = foresee(operands, call.linear, call.keywords, call.settings)
        if takes and not takes(prospect, keywords):
            return NotImplemented
        # The compiler can fuse a conversion into what made the operand, and share it among layers.
        if is_compiled and reads_bf16(prospect) and not (torch.is_grad_enabled() and requires_grad(a, b, c, bias)):
            a, b = narrowed_if_able(a), narrowed_if_able(b)
            call = call.with_result(prospect.decision.out_dtype)
    elif not all(x is None or torch.is_tensor(x) or type(x) is Weight for x in (a, b, c, bias)):
        result_dtype(a, b, c, bias, call)  # which raises
    return stored(through_operator(a, b, c, bias, call), out)


def _for_out(call: Call, out: Any) -> Call:
    asked = checked_options(call.settings, Keywords(*call.keywords)).out_dtype
    return call if out is None or asked is not None else call.with_result(out.dtype)


def stored(result: Any, out: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        expected = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
        raise BadValueError(must_be("out", expected, (out.dtype, tuple(out.shape))))
    return out.copy_(result)
