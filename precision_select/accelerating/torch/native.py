"""How PyTorch would run a product, and which ones we take from it."""

from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...caches import cached
from ...policies.overrides import AUTO
from ...policies.request import Baseline
from ...precisions import TRAITS, Precision
from ...runtime.routes import Route
from ...runtime.settings.options import Options
from ...text import tell
from ...torch.flags import PRECISIONS, has_narrow_reductions, pytorch_precision
from .. import gains
from ..catching import Caller
from ..verdicts import Native
from ..witnesses import witnesses
from .fp32_requests import is_highest

_CAST_BY_AUTOCAST = {torch.float16, torch.bfloat16, torch.float32}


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
    if dtype not in PRECISIONS:
        return None
    is_on_card = kind == "cuda" or caller.options.code_gpu is not None
    return Native(pytorch_precision(dtype, is_on_card), dtype, by_autocast, is_on_card and has_narrow_reductions(dtype))


def baseline_for(caller: Caller, native: Native, tensor: Any, is_layer: bool) -> Baseline:
    is_asked = native.dtype is torch.float32 and ("cuda" if tensor.is_cuda else "cpu") in caller.origin.asks_for_fp32
    if is_asked and caller.fast and is_highest() and not _names_a_precision(caller.options):
        _say_that_fast_is_cancelled()
    return caller.baseline(is_layer, is_asked, native.by_autocast)


def _names_a_precision(options: Options) -> bool:
    rule = options.rule
    return rule is not None and rule.value != AUTO and rule.tolerance is None


@cached()
def _say_that_fast_is_cancelled() -> None:
    text = (
        'the program sets allow_tf32 = False, or a matmul precision of "highest", so fast does not lower its float32 '
        "products; PRECISION_SELECT=class lowers them all the same"
    )
    tell(text)
    for witness in witnesses:
        witness.note(text)


def outlook_for(route: Route, native: Native, has_gradients: bool) -> gains.Outlook:
    decision = route.decision
    replaces_autocast = native.by_autocast and decision.precision is not native.precision
    if replaces_autocast and not route.insists and gains.is_good_enough(route, native):
        bits = TRAITS[decision.precision].input_bits
        if decision.source == "shape" or (
            native.dtype is torch.float16 and bits < TRAITS[Precision.F16_F32].input_bits
        ):
            return gains.Outlook.NO_GAIN
    return gains.outlook_for(route, native, has_gradients)
