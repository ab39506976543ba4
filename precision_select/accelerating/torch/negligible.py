"""Quick tests for products that could gain nothing. They ask neither NVML nor CuPy.

Between a model's kernels Python runs cold, and each look at a tensor costs about a microsecond. So they take few.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...algorithms.problem import Operand, Problem
from ...arrays.torch_internals import accumulates_in_fp16, is_any_autocast_enabled
from ...arrays.torch_tensors import PLAIN_TENSORS
from ...caches import KIB, Cache
from ...dtypes import parse_dtype
from ...hardware.catalogue import typical_rates
from ...hardware.gpu import classify
from ...policies.estimates import NOMINAL_SIZE
from ...policies.request import Baseline
from ...precisions import Precision
from ...runtime.requests import chooser_for
from ...runtime.settings.options import Keywords, resolve
from ...runtime.settings.snapshots import is_silent
from ..catching import Caller
from ..gains import negligible_work

_WITH_GRADIENTS = 3  # times as many, as taking their products adds more
_TENSOR = torch.Tensor

# So many are left to PyTorch in any type and on any card here. It is known from the first product on a GPU.
_negligible_anywhere = 0.0
# By 16-bit type, whether every card here leaves all aligned products to PyTorch, in any block.
_settled = Cache(KIB)
_recently_settled = _settled.get


def negligible_from(first: int, is_linear: bool = False) -> Callable[[tuple[Any, ...]], bool]:
    """The test for a function that has its two factors from this place on."""

    def is_negligible(arguments: tuple[Any, ...]) -> bool:
        try:
            a, b = arguments[first], arguments[first + 1]
            if type(a) not in PLAIN_TENSORS or type(b) not in PLAIN_TENSORS:
                return not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
            of_b, dtype = b.shape, a.dtype
            limit = _negligible_work(a.get_device(), dtype)
            if limit is math.inf or type(of_b[-1]) is not int:  # under `torch.jit.trace` sizes are tensors
                return True
            if accumulates_in_fp16() and (dtype is torch.float16 or is_any_autocast_enabled()):
                return False  # its op may have a floor
            if _recently_settled(dtype) and b.dtype is dtype and not (of_b[-1] % 8 or of_b[-2] % 8):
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


_negligible_linear = negligible_from(0, is_linear=True)


def negligible_layer(arguments: tuple[Any, ...]) -> bool:
    """The test for `linear`, which first tries the two commonest answers."""
    try:
        x, weight, _ = arguments
        n, k = weight.shape
        if (
            type(x) is _TENSOR
            and type(n) is int
            and not accumulates_in_fp16()
            and (x.numel() * n < _negligible_anywhere or (_recently_settled(weight.dtype) and not (n | k) % 8))
        ):
            return True
    except (AttributeError, ValueError, RuntimeError):  # it is not called as `nn.Linear` calls it
        pass
    return _negligible_linear(arguments)


def note_if_settled(caller: Caller, tensor: Any) -> None:
    """Call it with an operand of each product that is being decided, as by then the cards are known."""
    if tensor.is_cuda and tensor.dtype.itemsize == 2 and is_silent(caller.settings) and _settled[tensor.dtype] is None:
        operand = Operand(dtype := parse_dtype(tensor.dtype, "the dtype"))
        problem = Problem(operand, operand, 1, NOMINAL_SIZE, NOMINAL_SIZE, NOMINAL_SIZE, dtype)
        options, cards = resolve(caller.settings, Keywords(baseline=Baseline.FAST)), range(torch.cuda.device_count())
        choices = (chooser_for(problem, card, options, any_shape=True).choose()[0] for card in cards)
        _settled[tensor.dtype] = all(choice.precision is problem.native_precision for choice in choices)


@functools.cache
def _negligible_work(device: int, dtype: Any) -> float:
    global _negligible_anywhere
    if device < 0:
        return math.inf
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    rates = [typical_rates(classify(x.name, compute_capability=(x.major, x.minor))) for x in properties]
    _negligible_anywhere = min(negligible_work(x, Precision.F32_F32, is_complex=True) for x in rates)
    # A 16-bit product may be far from its type's rate, if its sizes are odd.
    precision = Precision.F64_F64 if dtype in (torch.float64, torch.complex128) else Precision.F32_F32
    return negligible_work(rates[device], precision, dtype.is_complex)
