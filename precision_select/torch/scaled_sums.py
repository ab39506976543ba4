"""A layer with FP16 accumulation in compiled code. Our kernels guard it, and PyTorch's operators finish it.

The compiler fuses those into whatever reads the result, which saves the pass that would eat much of a GeForce's gain.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..algorithms.f16_sums.method import F16Sums
from ..algorithms.f16_sums.planner import scaled_sums_plan
from ..arrays.base import SignatureKey, parse_signature
from ..arrays.torch_internals import unsafe_view
from ..arrays.torch_tensors import TORCH, torch_dtype
from ..caches import KIB, cached
from ..device.backends import first_accepted
from ..device.bound_plans import BoundPlan
from ..device.resources import resources_of
from ..device.views import EXPONENT, Slot, ceil_div, dense_view
from ..policies.decisions import Decision
from ..precisions import TRAITS, Precision
from ..runtime.routes import Route
from ..runtime.settings.options import resolve
from ..weights.device_views import stored_view
from .calls import Call

_MOST_PIECES = 4  # each takes 2 bytes for an element of the result

_library = torch.library.Library("precision_select", "FRAGMENT")
_library.define(
    "scaled_sums(Tensor x, Tensor w, str precision, int piece, str backend) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def suits(route: Route) -> bool:
    decision, problem = route.decision, route.problem
    if route.device is None or route.has_tolerance or not TRAITS[decision.precision].has_narrow_sums:
        return False
    piece = TRAITS[decision.precision].longest_piece or 0
    is_short = decision._method == F16Sums(decision.precision, piece) and problem.k <= _MOST_PIECES * piece
    return is_short and not (problem.own_precision or problem.is_centred_in(decision.precision))


def multiply(decision: Decision, call: Call, x: Any, w: Any, bias: Any) -> Any:
    backend = resolve(call.settings, call.keywords).backend
    pieces, of_rows, of_columns = torch.ops.precision_select.scaled_sums(
        x.flatten(0, -2), w if call.linear else w.t(), decision.precision.value, decision._method.stored_number, backend
    )
    sums = functools.reduce(torch.add, (piece.float() for piece in pieces.unbind()))
    # As `PowerOfTwo` in device/kernels/values.cuh: one factor alone could be out of range.
    exponents = (of_rows + of_columns.t()).clamp(-252, 252)
    for part in (half := exponents >> 1, exponents - half):
        sums = sums * ((part + 127) << 23).view(torch.float32)
    sums = sums if bias is None else sums + bias
    return unsafe_view(sums.to(torch_dtype(decision.out_dtype)), (*x.shape[:-1], -1))


def _shape_rule(x: Any, w: Any, precision: str, piece: int, backend: str) -> tuple[Any, Any, Any]:
    (m, k), n, dtype = x.shape, w.shape[0], torch_dtype(Precision(precision).accumulate_dtype)
    exponents = (x.new_empty((lines, 1), dtype=torch.int32) for lines in (m, n))
    return x.new_empty((ceil_div(k, piece), m, n), dtype=dtype), *exponents


def _run(x: Any, w: Any, precision: str, piece: int, backend: str) -> tuple[Any, ...]:
    (of_x, x_at), (of_w, w_at) = TORCH.describe(x), TORCH.describe(w)
    bound, allocators = _bound(of_x, of_w, precision, piece, backend)
    with bound.device.made_current():
        sums, of_rows, of_columns = made = tuple([allocate() for allocate in allocators])
        filled = {"out": sums.data_ptr(), "a_exponents": of_rows.data_ptr(), "b_exponents": of_columns.data_ptr()}
        bound.enqueue(TORCH, {"a": x_at, "b": w_at, **filled}, 1, 1)
    return made


@cached(8 * KIB)
def _bound(
    of_x: SignatureKey, of_w: SignatureKey, precision: str, piece: int, backend: str
) -> tuple[BoundPlan, list[Callable[[], Any]]]:
    """The plan, and what allocates each array that it fills."""
    x, w = stored_view(Slot.A, signature := parse_signature(of_x)), stored_view(Slot.B, parse_signature(of_w))
    named, device = Precision(precision), signature.device
    assert device is not None
    sums = dense_view(Slot.OUT, named.accumulate_dtype, (ceil_div(x.columns, piece), x.rows, w.rows))
    of_rows = dense_view(Slot.A_EXPONENTS, EXPONENT, (x.rows, 1))
    of_columns = dense_view(Slot.B_EXPONENTS, EXPONENT, (w.rows, 1))
    plan = scaled_sums_plan(x, w, named, sums, of_rows, of_columns)
    _, bound = first_accepted(lambda asked: plan if asked.api else None, named, backend, resources_of(device))
    return bound, [TORCH.allocator(view.shape, view.dtype, device) for view in (sums, of_rows, of_columns)]


_library.impl("scaled_sums", _run, "CUDA")
torch.library.register_fake("precision_select::scaled_sums", _shape_rule, lib=_library)
