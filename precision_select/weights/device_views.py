"""Arrays and weights on a GPU, as the planner sees them."""

from ..algorithms.quantized.weight_plans import packing_of
from ..arrays.base import Signature
from ..device.views import Slot, View
from ..dtypes import F8, parse_dtype, working_dtype
from ..formats import Format
from ..specs import Folding
from .encoding import Encoding

EXPONENT_SLOTS = {Slot.A: Slot.A_EXPONENTS, Slot.B: Slot.B_EXPONENTS}


def stored_view(slot: str, signature: Signature) -> View:
    """For a prepared weight, the view has the stored numbers without their scales and further parts."""
    is_fp8 = isinstance(signature.detail, Encoding) and signature.detail.is_in_bytes
    return View(
        slot,
        F8 if is_fp8 else parse_dtype(signature.dtype, "the dtype"),
        signature.shape,
        signature.strides,
        base_misalignment=signature.misalignment,
        format=signature.detail.blocks if isinstance(signature.detail, Encoding) else None,
        folding=signature.detail if isinstance(signature.detail, Folding) else None,
    )


def value_view(slot: Slot, signature: Signature) -> View:
    view, encoding = stored_view(slot, signature), signature.detail
    if not isinstance(encoding, Encoding) or encoding.prepared is None:
        return view
    assert not isinstance(encoding.type, Format)
    exponents = EXPONENT_SLOTS[slot] if encoding.scaled else None
    packing = packing_of(view.T if encoding.transposed else view, encoding.prepared, exponents)
    return view._replace(dtype=working_dtype(encoding.type), packing=packing) if packing else view
