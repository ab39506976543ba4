"""What the verdict on a call of PyTorch may rest on."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...arrays.torch_internals import (
    accumulates_in_fp16,
    bf16_reductions,
    fp16_reductions,
    fp32_precision,
    has_function_mode,
    is_any_autocast_enabled,
    is_intercepted,
)
from ...arrays.torch_tensors import PLAIN_TENSORS
from ..measuring import flattened

_CONSTANTS = {type(None), bool, int, float, str}
_is_cast, _cast_to, _records = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_grad_enabled
_is_deterministic = torch.are_deterministic_algorithms_enabled


def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """None where a mode, a tracer or a subclass is involved, which has to be looked at each time."""
    if has_function_mode() or is_intercepted():
        return None
    casts = is_any_autocast_enabled() and (_is_cast("cuda") and _cast_to("cuda"), _is_cast("cpu") and _cast_to("cpu"))
    key: list[Hashable] = [
        fp32_precision(),
        accumulates_in_fp16(),
        fp16_reductions(),
        bf16_reductions(),
        casts,
        _is_deterministic(),
        *keywords,
    ]
    records = _records()
    for value in (*arguments, *keywords.values()) if keywords else arguments:
        if (kind := type(value)) in PLAIN_TENSORS and not value.is_nested:
            key += value.shape, value.dtype, value.device, records and value.requires_grad
        elif kind in _CONSTANTS:
            key.append(value)
        elif kind in (tuple, list) and (of_items := key_of(tuple(value), {})):
            key.append(of_items)
        else:
            return None
    return tuple(key)


def layouts_of(arguments: Sequence[Any]) -> Hashable:
    """For a call that has a key: the tensors' strides, and whether the first and the last start at one address."""
    # Only `einsum` and `multi_dot` have their tensors in a list, and for the others a generator would cost time.
    tensors = [x for x in arguments if type(x) in PLAIN_TENSORS] or [*filter(torch.is_tensor, flattened(arguments))]
    try:
        return tensors[0].data_ptr() == tensors[-1].data_ptr(), *[x.stride() for x in tensors]
    except RuntimeError:  # a sparse one
        return None
