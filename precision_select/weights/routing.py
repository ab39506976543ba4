"""A few tokens times the experts that each has chosen, in one launch and with no wait for the GPU."""

from typing import Any

from ..algorithms.quantized.weight_plans import routed_plan
from ..arrays.base import Library, Signature
from ..caches import KIB, cached
from ..device.bound_plans import BoundPlan
from ..device.resources import DeviceResources, resources_of
from ..device.views import Addresses, Slot
from ..dtypes import DType
from .device_views import stored_view
from .weight import Weight


def routed_product(x: Any, dtype: DType, stack: Weight, chosen: Any, library: Library) -> Any:
    """(tokens, choices, n), for x of (tokens, k) and int64 indices of (tokens, choices), both dense and aligned.

    The stack is quantized and on a GPU. Its factors are not applied.
    """
    signature = stack._signature
    assert signature.device is not None
    (tokens, choices), device = chosen.shape, resources_of(signature.device)
    out = library.empty((tokens, choices, stack.shape[1]), dtype, device.index)
    addresses: Addresses = {Slot.A: library.address(x), Slot.B: stack._address, Slot.C: library.address(chosen)}
    _bound(signature, dtype, tokens, choices, device).run(library, {**addresses, Slot.OUT: library.address(out)})
    return out


@cached(4 * KIB)
def _bound(stack: Signature, dtype: DType, tokens: int, choices: int, device: DeviceResources) -> BoundPlan:
    return BoundPlan(routed_plan(stored_view(Slot.B, stack), dtype, tokens, choices, device.capability), device)
