"""Products that cannot go straight to a route: a tracer or mode has to see them, or their values are out of reach."""

import functools
from typing import Any

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH, out_refused, torch_dtype
from ..errors import BadValueError, must_be
from ..policies.requirements import strongest
from ..precisions import TRAITS
from ..runtime.lookup import route_by_outline
from ..runtime.operands import Operands
from ..runtime.requests import warn_once
from ..runtime.settings.options import Options, checked_options, resolve
from ..weights.weight import Weight
from .bf16_copies import in_bf16_if_able, reads_bf16
from .calls import Call
from .flags import pytorch_precision
from .gradients import requires_grad
from .operator import result_dtype, through_operator


def with_hidden_values(operands: Operands, call: Call) -> Any:
    tensors, out = list(filter(torch.is_tensor, operands.arrays)), operands.out
    if out is not None and (out.is_conj() or out.is_neg()):
        raise out_refused()
    if any(map(internals.is_fake, tensors)):
        return seen_by_pytorch(operands, call)
    for tensor in filter(internals.is_freed, tensors):
        TORCH.describe(tensor)  # this raises our error, where PyTorch's own product might crash
    return stored(_by_pytorch(*operands.inputs, _for_out(call, out)), out)


def seen_by_pytorch(operands: Operands, call: Call) -> Any:
    (a, b, c, bias), out = operands.inputs, operands.out
    if any(torch.is_tensor(x) and internals.is_wrapper(x) for x in operands.arrays):
        return stored(_by_pytorch(a, b, c, bias, _for_out(call, out)), out)
    if out is not None and torch.is_grad_enabled() and requires_grad(*operands.arrays):
        raise out_refused()
    call = _for_out(call, out)
    if internals.is_compiled() and not internals.is_transformed():
        route = route_by_outline(operands, call.keywords, call.settings)
        # The compiler can fuse a conversion into what made the operand, and share it among layers.
        if reads_bf16(route) and not (torch.is_grad_enabled() and requires_grad(a, b, c, bias)):
            a, b, call = in_bf16_if_able(a), in_bf16_if_able(b), call.with_result(route.decision.out_dtype)
    elif not all(x is None or torch.is_tensor(x) or type(x) is Weight for x in (a, b, c, bias)):
        result_dtype(a, b, c, bias, call)  # this raises the error that names the argument
    return stored(through_operator(a, b, c, bias, call), out)


def _by_pytorch(a: Any, b: Any, c: Any, bias: Any, call: Call) -> Any:
    """For tensors with no memory of their own, such as torchao's weights and DTensors."""
    options = resolve(call.settings, call.keywords)
    wrappers = [x for x in (a, b, c, bias) if torch.is_tensor(x) and internals.is_wrapper(x)]
    if wrappers:
        _require_what_was_asked(call.operands(a, b, c, bias), call, options, wrappers)
    a, b = (x._values(TORCH) if isinstance(x, Weight) else x for x in (a, b))
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = (x if x.dtype is dtype else x.to(dtype) for x in (a, b))
    if call.linear:
        result = torch.nn.functional.linear(a, b, bias if bias is None or bias.dtype is dtype else bias.to(dtype))
    else:
        result = torch.matmul(a, b) if call.alpha == 1 else call.alpha * torch.matmul(a, b)
        result = result if c is None or call.beta == 0 else (result + call.beta * c).to(result.dtype)
    return result if options.out_dtype is None else result.to(torch_dtype(options.out_dtype))


def _require_what_was_asked(operands: Operands, call: Call, options: Options, wrappers: list[Any]) -> None:
    """A DTensor is multiplied in its own type. Another class may use fewer bits than its type says, as torchao's do."""
    tolerances = [rule for rule in (options.code_rule, options.env_rule) if rule and rule.tolerance is not None]
    if not (
        options.tolerance or options.precision or options.accurate or options.require or options.imposed or tolerances
    ):
        return
    route = route_by_outline(operands, call.keywords, call.settings)
    request, name = route.chooser.request, type(wrappers[0]).__name__
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in (operands.a, operands.b) if torch.is_tensor(x)))
    theirs, floor = pytorch_precision(dtype, wrappers[0].is_cuda), strongest(request.require, request.imposed)
    is_opaque = not all(type(x).__module__.startswith("torch.distributed.tensor") for x in wrappers)
    if request.tolerance is not None and (is_opaque or TRAITS[theirs].tensor_cores or not route.allows(theirs)):
        asked = f"tolerance={request.tolerance:g}"
    elif floor and (not floor.admits(theirs) or (is_opaque and floor.needs_fp32_inputs)):
        asked = f"require={floor.requirement}"
    elif options.precision and TRAITS[theirs].accuracy < TRAITS[options.precision].accuracy:
        asked = f"precision={options.precision}"
    else:
        if options.precision not in (None, theirs) or (is_opaque and (options.precision or options.accurate)):
            warn_once(f"PyTorch multiplies a {name} in its own way, whatever precision is named")
        return
    raise BadValueError(
        f"PyTorch multiplies a {name} of {dtype} in its own way, which cannot be held to {asked}; "
        "pass a plain tensor, or ask for less"
    )


def _for_out(call: Call, out: Any) -> Call:
    asked = checked_options(call.settings, call.keywords).out_dtype
    return call if out is None or asked is not None else call.with_result(out.dtype)


def stored(result: Any, out: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        expected = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
        raise BadValueError(must_be("out", expected, (out.dtype, tuple(out.shape))))
    return out.copy_(result)
