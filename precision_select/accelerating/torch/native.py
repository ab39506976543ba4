"""How PyTorch would run a product, and which ones we take from it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import PLAIN_TENSORS
from ...caches import KIB, Cache
from ...dtypes import SHORT_NAMES, parse_dtype
from ...policies.estimates import NOMINAL_SIZE
from ...policies.problem import Operand, Problem
from ...policies.request import Baseline
from ...precisions import TRAITS, Precision, native_precision
from ...runtime.requests import chooser_for
from ...runtime.routes import Route
from ...runtime.settings.options import Keywords, resolve
from ...runtime.settings.snapshots import is_silent
from .. import gains
from ..active_blocks import current_block
from ..catching import Caller
from ..verdicts import Native

_CAST_BY_AUTOCAST = {torch.float16, torch.bfloat16, torch.float32}
_PRECISIONS = {getattr(torch, dtype.name): native_precision(dtype) for dtype in SHORT_NAMES}
# For each multiprocessor, so many multiplications take less time than taking them would add.
_NEGLIGIBLE_WORK = 2**21
_WITH_GRADIENTS = 3  # times as many, as taking their products adds more
_FAST_FP64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
# By device and 16-bit type, the most daring baseline under which the class's choice is PyTorch's own.
_settled = Cache(KIB)
_recently_settled = _settled.get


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


def note_if_settled(caller: Caller, tensor: Any) -> None:
    """Tell the quick test if this card leaves all aligned products of the tensor's type to PyTorch."""
    place = tensor.get_device(), tensor.dtype
    if tensor.is_cuda and tensor.dtype.itemsize == 2 and is_silent(caller.settings) and _settled[place] is None:
        operand = Operand(dtype := parse_dtype(tensor.dtype, "the dtype"))
        problem = Problem(operand, operand, 1, NOMINAL_SIZE, NOMINAL_SIZE, NOMINAL_SIZE, dtype)

        def is_native(baseline: Baseline) -> bool:
            chooser = chooser_for(
                problem, place[0], resolve(caller.settings, Keywords(baseline=baseline)), any_shape=True
            )
            return chooser.choose()[0].precision is problem.native_precision

        _settled[place] = next(filter(is_native, (Baseline.FAST, Baseline.CLASS)), False)


def negligible_from(first: int, is_linear: bool = False) -> Callable[[tuple[Any, ...]], bool]:
    """The quick test for a function that has its two factors from this place on. It asks neither NVML nor CuPy."""

    def is_negligible(arguments: tuple[Any, ...]) -> bool:
        try:
            a, b = arguments[first], arguments[first + 1]
            if type(a) not in PLAIN_TENSORS or type(b) not in PLAIN_TENSORS:
                return not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
            of_b, device, dtype = b.shape, a.get_device(), a.dtype
            if (limit := _negligible_work(device, dtype)) is math.inf or type(of_b[-1]) is not int:  # or it is traced
                return True
            if (settled := _recently_settled((device, dtype))) and b.dtype is dtype:
                is_kept = settled is Baseline.FAST or not ((block := current_block()) and block.fast)
                if is_kept and not (of_b[-1] % 8 or of_b[-2] % 8):
                    return True
            if is_linear:
                work = a.numel() * of_b[0]
            elif len(of_b) > 2 and len(of_a := a.shape) > 2:
                work = max(a.numel() * of_b[-1], b.numel() * of_a[-2])
            else:
                work = a.numel() * b.numel() / max(a.shape[-1], 1)
            return work < limit or (work < _WITH_GRADIENTS * limit and b.requires_grad and torch.is_grad_enabled())
        except (IndexError, RuntimeError):  # keywords, scalars and nested tensors
            return False

    return is_negligible


@functools.cache
def _negligible_work(device: int, dtype: Any) -> float:
    if device < 0:
        return math.inf
    card = torch.cuda.get_device_properties(device)
    if dtype in (torch.float64, torch.complex128) and (card.major, card.minor) in _FAST_FP64:
        return math.inf
    return card.multi_processor_count * _NEGLIGIBLE_WORK / (4 if dtype.is_complex else 1)
