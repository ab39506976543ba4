"""A validated call as the planner sees it."""

from ..algorithms.product import Product
from ..arrays.base import Signature
from ..device.views import EXPONENT, Slot, View, dense_view
from ..weights.device_views import EXPONENT_SLOTS, stored_view, value_view
from .operands import Flags
from .validation import Signatures, Validated, is_encoded


def product_of(
    signatures: Signatures, validated: Validated, flags: Flags, as_values: bool, may_centre: bool
) -> Product:
    """With `as_values`, a prepared weight is described by its values even where cuBLAS could read it as stored."""
    geometry, reads_c = validated.geometry, not flags.beta_is_zero
    assert isinstance(signatures.a, Signature) and isinstance(signatures.b, Signature)
    encoding, weight = validated.encoding, validated.weight_slot
    is_ready = bool(encoding and encoding.prepared and not encoding.thawed and validated.along_rows)
    is_ready = is_ready and not (as_values or validated.problem.is_complex)
    a, b = (
        (stored_view if is_ready and slot is weight else value_view)(slot, signature)
        for slot, signature in ((Slot.A, signatures.a), (Slot.B, signatures.b))
    )
    a = _with_axis(a, 0) if len(a.shape) == 1 else a
    b = b.T if signatures.linear else _with_axis(b, 1) if len(b.shape) == 1 else b

    def as_result(view: View) -> View:
        view = view.broadcast(geometry.result)
        view = _with_axis(view, len(view.shape)) if len(signatures.b.shape) == 1 else view
        return _with_axis(view, len(view.shape) - 1) if len(signatures.a.shape) == 1 else view

    fresh = dense_view(Slot.OUT, validated.problem.out_dtype, geometry.result)
    product = Product(
        a=a.broadcast((*geometry.batch, geometry.m, geometry.k)),
        b=b.broadcast((*geometry.batch, geometry.k, geometry.n)),
        out=as_result(stored_view(Slot.OUT, signatures.out) if signatures.out else fresh),
        c=as_result(stored_view(Slot.C, signatures.c)) if signatures.c and reads_c else None,
        bias=as_result(stored_view(Slot.BIAS, signatures.bias)) if signatures.bias else None,
        has_alpha=flags.has_alpha or bool(validated.weights_with_factor),
        alpha_is_zero=flags.alpha_is_zero,
        overlapped=flags.overlaps.inputs,
        c_is_out=flags.overlaps.c_is_out and reads_c,
        b_is_quantized=validated.problem.is_quantized,
        # These two describe the product after a lone weight on the left has been moved to the right.
        a_is_encoded=is_encoded(signatures.a) and is_encoded(signatures.b),
        b_is_encoded=is_encoded(signatures.a) or is_encoded(signatures.b),
        may_centre=may_centre,
    )
    if flags.share_start and not (encoding or is_encoded(signatures.a)):
        product = product._replace(is_gram=_described(product.a) == _described(product.b.T) and geometry.m > 1)
    product = product.transposed() if validated.swapped else product
    if is_ready:
        exponents = View(EXPONENT_SLOTS[weight], EXPONENT, (1, product.b.columns), (0, EXPONENT.itemsize))
        product = product._replace(
            b_is_prepared=True, b_exponents=exponents if weight in validated.scaled_weights else None
        )
    return product if 0 in geometry.result else product.simplified()


def _described(view: View) -> View:
    """Equal for views that reach the same elements from one address."""
    strides = (stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return view._replace(slot="", strides=tuple(strides))


def _with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))
