"""How PyTorch would run a product, and which ones we take from it."""

from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...dtypes import SHORT_NAMES
from ...policies.request import Baseline
from ...precisions import TRAITS, Precision, native_precision
from ...runtime.routes import Route
from .. import gains
from ..catching import Caller
from ..verdicts import Native

_CAST_BY_AUTOCAST = {torch.float16, torch.bfloat16, torch.float32}
_PRECISIONS = {getattr(torch, dtype.name): native_precision(dtype) for dtype in SHORT_NAMES}


def native_for(caller: Caller, *tensors: Any) -> Native | None:
    """None for operands that are not ours to multiply, or that PyTorch would refuse for their types."""
    dtypes = set()
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or internals.is_wrapper(tensor):
            return None
        dtypes.add(tensor.dtype)
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    by_autocast = torch.is_autocast_enabled(kind) and dtypes <= _CAST_BY_AUTOCAST
    dtype = torch.get_autocast_dtype(kind) if by_autocast else dtypes.pop() if len(dtypes) == 1 else None
    if dtype not in _PRECISIONS:
        return None
    imitates = caller.options.code_gpu is not None
    is_lowered = _PRECISIONS[dtype] is Precision.F32_F32 and internals.fp32_precision() == "tf32"
    # The flag does nothing on the host, unless a card is imitated there.
    return Native(
        Precision.TF32_F32 if is_lowered and (kind == "cuda" or imitates) else _PRECISIONS[dtype], dtype, by_autocast
    )


def baseline_for(caller: Caller, native: Native, tensor: Any, is_layer: bool) -> Baseline:
    is_asked = native.dtype is torch.float32 and ("cuda" if tensor.is_cuda else "cpu") in caller.origin.asks_for_fp32
    return caller.baseline(is_layer or native.by_autocast, is_asked)


def takes(route: Route, native: Native, has_gradients: bool) -> bool:
    decision = route.decision
    if native.by_autocast and not route.insists and decision.precision is not native.precision:
        bits = TRAITS[decision.precision].input_bits
        if decision.source == "shape" or (
            native.dtype is torch.float16 and bits < TRAITS[Precision.F16_F32].input_bits
        ):
            return False
    return gains.takes(route, native, has_gradients)
