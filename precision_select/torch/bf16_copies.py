"""BF16 copies of float32 tensors, for operands and gradients that take part in several products.

Only BF16 can serve them all. An FP16 copy is scaled along K, and K is another axis in each of those products.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..algorithms.passes.conversions import convert_rows
from ..arrays.base import SignatureKey, parse_signature
from ..arrays.torch_internals import empty_strided, is_compiled, is_intercepted, parameter_behind
from ..arrays.torch_tensors import TORCH
from ..caches import KIB, Cache, cached
from ..device.bound_plans import BoundPlan
from ..device.plans import Plan
from ..device.resources import resources_of
from ..device.views import Slot, dense_view
from ..dtypes import BF16, F32
from ..errors import HiddenValuesError, PrecisionSelectError
from ..policies.decisions import Decision
from ..precisions import Guard
from ..runtime.lookup import route_by_outline
from ..runtime.operands import Operands
from ..runtime.routes import Route
from ..specs import Shape
from ..weights.device_views import stored_view
from ..weights.weight import Weight
from .calls import Call
from .recomputation import is_journaled

_LARGEST = torch.finfo(torch.bfloat16).max
_answers = Cache(KIB // 2)


def reads_bf16(route: Route) -> bool:
    """Whether the product is the same on BF16 copies. A check needs the originals, and so does centring."""
    method = route.decision._method
    traits, is_centred = method.traits, route.problem.is_centred_in(method.precision)
    return traits.input_dtype == BF16 and traits.guard is Guard.NONE and not (route.has_tolerance or is_centred)


def bf16_gradient(a: Any, b: Any, call: Call, forward: Route) -> Decision | None:
    """The decision for the product's gradients, if they can run on BF16 copies."""
    if forward.has_tolerance or forward.decision._method.traits.input_dtype.itemsize > BF16.itemsize:
        return None
    if (answer := _answers[key := (forward, call.keywords, call.settings)]) is None:
        gradient, answer = call.of_gradient(), False
        a, b = (x if torch.is_tensor(x) else x._thawed() for x in (a, b))
        with contextlib.suppress(PrecisionSelectError):  # the backward pass will raise it, if there is one
            route = route_by_outline(Operands(a, b, linear=call.linear), gradient.keywords, gradient.settings)
            answer = reads_bf16(route) and route.decision
        _answers[key] = answer
    return answer or None


def copies_to_save(a: Any, b: Any, call: Call) -> tuple[Any, Any]:
    """The copies that a product saves for its gradients, each None where it saves the operand itself, or nothing.

    The program may keep an operand alive, and then a copy is extra memory that nothing can free. So a caught call
    saves one only where autocast would: for an operand that is not a parameter. A compiler decides for itself.
    """
    is_caught, is_under_autocast = call.keywords.baseline is not None, call.keywords.out_dtype is not None

    def copy(operand: Any, other: Any) -> Any:
        if not getattr(other, "requires_grad", False) or is_journaled.get():
            return None  # an operand is saved only for the gradient of the other one
        if is_caught and not is_compiled() and not (is_under_autocast and parameter_behind(operand) is None):
            return None
        return bf16_copy(operand)

    return copy(a, b), copy(b, a)


def bf16_copy(tensor: Any) -> Any:
    """Rounded as a product rounds it, so nothing finite overflows. It keeps its orientation and has no history.

    None for what is not a float32 matrix, and on a GPU for rows that are better left to a conversion that pads them.
    """
    if type(tensor) is Weight or tensor.dtype is not torch.float32:
        return None
    if tensor.is_cuda and not is_intercepted():
        with contextlib.suppress(HiddenValuesError):
            key, address = TORCH.describe(tensor)
            return (convert := _converter(key)) and convert(address)
    if tensor.ndim < 2:
        return None
    is_transposed = _is_transposed(tensor.stride())
    if tensor.is_cuda and not _is_whole_octets(TORCH.shape(tensor), is_transposed):
        return None
    tensor = tensor.detach() if tensor.requires_grad else tensor  # vectorized gradients cannot be detached
    return rounded_to_bf16(tensor.mT).mT if is_transposed else rounded_to_bf16(tensor)


def rounded_to_bf16(tensor: Any) -> Any:
    """By PyTorch's operators, which only the compiler makes one pass of. Nothing finite overflows."""
    if tensor.dtype is torch.float32:
        tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-_LARGEST, _LARGEST))
    return tensor.to(torch.bfloat16)


def in_bf16_if_able(tensor: Any) -> Any:
    return tensor if (copy := bf16_copy(tensor)) is None else copy


def _is_transposed(strides: tuple[Any, ...]) -> bool:
    row_step, column_step = (step if type(step) is int else None for step in strides[-2:])
    return row_step == 1 != column_step


def _is_whole_octets(shape: Shape, is_transposed: bool) -> bool:
    return 0 not in shape and shape[-2 if is_transposed else -1] % 8 == 0


@cached(4 * KIB)
def _converter(key: SignatureKey) -> Callable[[int], Any] | None:
    signature = parse_signature(key)
    steps = tuple(stride // F32.itemsize for stride in signature.strides)
    if len(steps) < 2 or not _is_whole_octets(signature.shape, is_transposed := _is_transposed(steps)):
        return None
    assert signature.device is not None
    source = stored_view(Slot.A, signature).T if is_transposed else stored_view(Slot.A, signature)
    target, device = dense_view(Slot.B, BF16, source.shape), resources_of(signature.device)
    plan = BoundPlan(Plan((convert_rows(source, target),)), device)
    strides = tuple(stride // BF16.itemsize for stride in (target.T if is_transposed else target).strides)

    def convert(address: int) -> Any:
        with device.made_current():
            copy = empty_strided(signature.shape, strides, torch.bfloat16)
            plan.enqueue(TORCH, {"a": address, "b": copy.data_ptr()}, 1, 1)
        return copy

    return convert
