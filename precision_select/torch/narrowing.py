"""BF16 copies of float32 tensors, for operands and gradients that take part in several products.

Only BF16 can serve them all. FP16 is scaled along K, which is another axis in each.
"""

import functools
from typing import Any

import torch

from ..arrays.base import parse_signature
from ..arrays.torch_internals import is_intercepted, likely_size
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


def can_narrow(tensor: Any) -> bool:
    """On a GPU, a row that is not whole octets is better left to a conversion that pads it."""
    if type(tensor) is Weight or tensor.dtype is not torch.float32 or len(shape := tensor.shape) < 2:
        return False
    if not tensor.is_cuda:
        return True
    return likely_size(shape[-2 if _is_transposed(tensor) else -1]) % 8 == 0 and likely_size(tensor.numel()) > 0


def narrowed(tensor: Any) -> Any:
    """Rounded as a product rounds it, so nothing finite overflows. It keeps its orientation and has no history."""
    if _is_transposed(tensor):
        return narrowed(tensor.mT).mT
    if tensor.is_cuda and not is_intercepted():
        try:
            described, address = TORCH.describe(tensor)
        except HiddenValuesError:
            pass
        else:
            program, allocate = _narrowing(described)
            copy = allocate()
            program.run(TORCH, [address, copy.data_ptr(), *_OTHER_SLOTS])
            return copy
    tensor = tensor.detach()
    return torch.where(tensor.isinf(), tensor, tensor.clamp(-_LARGEST, _LARGEST)).to(torch.bfloat16)


def _is_transposed(tensor: Any) -> bool:
    *_, row_step, column_step = tensor.stride()
    return type(row_step) is int and row_step == 1 and not (type(column_step) is int and column_step == 1)


@functools.lru_cache(maxsize=CACHED_ROUTES)
def _narrowing(described: tuple[Any, ...]) -> tuple[Program, Any]:
    source = parse_signature(described)
    assert source.device is not None
    step = convert_rows(stored_view(Slot.A, source), dense_view(Slot.B, BF16, source.shape))
    return Program(Plan((step,)), resources_of(source.device)), TORCH.allocator(source.shape, BF16, source.device)
