"""BF16 copies of float32 tensors, for operands and gradients that take part in several products.

Only BF16 can serve them all. FP16 is scaled along K, which is another axis in each.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..arrays.base import parse_signature
from ..arrays.torch_internals import empty_strided, is_intercepted
from ..arrays.torch_tensors import TORCH
from ..backends.program import Program
from ..backends.resources import resources_of
from ..cuda.conversions import convert_rows
from ..cuda.views import Slot, dense_view
from ..dtypes import BF16
from ..errors import HiddenValuesError, PrecisionSelectError
from ..planning.plan import Plan
from ..precisions import TRAITS, Guard
from ..runtime.lookup import CACHED_ROUTES, foresee
from ..runtime.route_building import Prospect
from ..specs import Shape
from ..weights.device_views import stored_view
from ..weights.weight import Weight
from .calls import Call

_LARGEST = torch.finfo(torch.bfloat16).max
_OTHER_SLOTS = [0] * (len(Slot) - 2)


def reads_bf16(prospect: Prospect) -> bool:
    """Whether the product is the same on BF16 copies. With a tolerance it is not: the check needs the originals."""
    traits = TRAITS[prospect.decision.precision]
    return traits.input_dtype == BF16 and traits.guard is Guard.NONE and not prospect.has_tolerance


def gradients_read_bf16(a: Any, b: Any, call: Call, forward: Prospect) -> bool:
    if forward.has_tolerance or TRAITS[forward.decision.precision].input_dtype.itemsize > BF16.itemsize:
        return False
    if (answer := forward.notes.get(key := (call.keywords, call.settings))) is None:
        _, _, _, keywords, settings = call.of_gradient()
        operands = (a if torch.is_tensor(a) else a._thawed(), b if torch.is_tensor(b) else b._thawed())
        try:
            answer = reads_bf16(foresee((*operands, None, None, None, 1.0, 1.0), call.linear, keywords, settings)[0])
        except PrecisionSelectError:  # which the backward pass will raise, if there is one
            answer = False
        forward.notes[key] = answer
    return answer


def narrowed(tensor: Any) -> Any:
    """Rounded as a product rounds it, so nothing finite overflows. It keeps its orientation and has no history.

    None for what is not a float32 matrix, and on a GPU for rows that are better left to a conversion that pads them.
    """
    if type(tensor) is Weight or tensor.dtype is not torch.float32:
        return None
    if tensor.is_cuda and not is_intercepted():
        with contextlib.suppress(HiddenValuesError):
            described, address = TORCH.describe(tensor)
            return (convert := _converter(described)) and convert(address)
    if tensor.ndim < 2:
        return None
    is_transposed = _is_transposed(tensor.stride())
    if tensor.is_cuda and not _is_whole_octets(TORCH.outline(tensor)[1], is_transposed):
        return None
    rows = tensor.detach().mT if is_transposed else tensor.detach()
    rows = torch.where(rows.isinf(), rows, rows.clamp(-_LARGEST, _LARGEST)).to(torch.bfloat16)
    return rows.mT if is_transposed else rows


def narrowed_if_able(tensor: Any) -> Any:
    return tensor if (copy := narrowed(tensor)) is None else copy


def _is_transposed(strides: tuple[Any, ...]) -> bool:
    row_step, column_step = (step if type(step) is int else None for step in strides[-2:])
    return row_step == 1 != column_step


def _is_whole_octets(shape: Shape, is_transposed: bool) -> bool:
    return 0 not in shape and shape[-2 if is_transposed else -1] % 8 == 0


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _converter(described: tuple[Any, ...]) -> Callable[[int], Any] | None:
    signature = parse_signature(described)
    if len(signature.shape) < 2 or not _is_whole_octets(signature.shape, is_transposed := _is_transposed(described[2])):
        return None
    assert signature.device is not None
    source = stored_view(Slot.A, signature).T if is_transposed else stored_view(Slot.A, signature)
    target, device = dense_view(Slot.B, BF16, source.shape), resources_of(signature.device)
    program = Program(Plan((convert_rows(source, target),)), device)
    strides = tuple(stride // BF16.itemsize for stride in (target.T if is_transposed else target).strides)

    def convert(address: int) -> Any:
        with device.made_current():
            copy = empty_strided(signature.shape, strides, torch.bfloat16)
            program.enqueue(TORCH, [address, copy.data_ptr(), *_OTHER_SLOTS], 1, 1)
        return copy

    return convert
