"""Tensors with no memory of their own, such as torchao's weights and DTensors. Only PyTorch can multiply them."""

from typing import Any

import torch

from ..arrays.torch_internals import is_wrapper
from ..arrays.torch_tensors import TORCH, torch_dtype
from ..runtime.options import resolve
from ..runtime.requests import warn_once
from ..weights.weight import Weight
from .calls import Call


def own_product(a: Any, b: Any, c: Any, bias: Any, call: Call) -> Any:
    options = resolve(call.settings, call.keywords)
    wrapper = next((x for x in (a, b, c, bias) if torch.is_tensor(x) and is_wrapper(x)), None)
    if wrapper is not None and (options.tolerance or options.precision or options.require or options.imposed):
        warn_once(
            f"PyTorch multiplies a {type(wrapper).__name__}, so no precision, requirement or tolerance holds for it"
        )
    a, b = (x._values(TORCH) if isinstance(x, Weight) else x for x in (a, b))
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = (x if x.dtype is dtype else x.to(dtype) for x in (a, b))
    if call.linear:
        result = torch.nn.functional.linear(a, b, bias if bias is None or bias.dtype is dtype else bias.to(dtype))
    else:
        result = torch.matmul(a, b) if call.alpha == 1 else call.alpha * torch.matmul(a, b)
        result = result if c is None or call.beta == 0 else (result + call.beta * c).to(result.dtype)
    return result if options.out_dtype is None else result.to(torch_dtype(options.out_dtype))
