"""A validated call as the planner sees it."""

from typing import NamedTuple

from ..arrays.base import Signature
from ..cuda.views import EXPONENT, Slot, View, dense_view
from ..planning.product import Product
from ..weights.device_views import EXPONENT_SLOTS, stored_view, value_view
from .overlaps import NO_OVERLAPS, Overlaps
from .validation import Arguments, Validated, is_encoded


class Circumstances(NamedTuple):
    """What a route depends on that no signature shows."""

    has_alpha: bool = False
    alpha_is_zero: bool = False
    beta_is_zero: bool = False  # as in BLAS, c may then hold anything
    has_complex_factor: bool = False
    overlaps: Overlaps = NO_OVERLAPS


def product_of(arguments: Arguments, validated: Validated, circumstances: Circumstances, as_values: bool) -> Product:
    """`as_values`: show a prepared weight by its values even where cuBLAS could read it as it is stored."""
    geometry, reads_c = validated.geometry, not circumstances.beta_is_zero
    assert isinstance(arguments.a, Signature) and isinstance(arguments.b, Signature)
    encoding, weight = validated.encoding, validated.weight_slot
    is_ready = bool(encoding and encoding.prepared and not encoding.thawed and validated.along_rows)
    is_ready = is_ready and not (as_values or validated.problem.is_complex)
    a, b = (
        (stored_view if is_ready and slot is weight else value_view)(slot, signature)
        for slot, signature in ((Slot.A, arguments.a), (Slot.B, arguments.b))
    )
    a = _with_axis(a, 0) if len(a.shape) == 1 else a
    b = b.T if arguments.linear else _with_axis(b, 1) if len(b.shape) == 1 else b

    def as_result(view: View) -> View:
        view = view.broadcast(geometry.result)
        view = _with_axis(view, len(view.shape)) if len(arguments.b.shape) == 1 else view
        return _with_axis(view, len(view.shape) - 1) if len(arguments.a.shape) == 1 else view

    fresh = dense_view(Slot.OUT, validated.problem.out_dtype, geometry.result)
    product = Product(
        a=a.broadcast((*geometry.batch, geometry.m, geometry.k)),
        b=b.broadcast((*geometry.batch, geometry.k, geometry.n)),
        out=as_result(stored_view(Slot.OUT, arguments.out) if arguments.out else fresh),
        c=as_result(stored_view(Slot.C, arguments.c)) if arguments.c and reads_c else None,
        bias=as_result(stored_view(Slot.BIAS, arguments.bias)) if arguments.bias else None,
        has_alpha=circumstances.has_alpha or bool(validated.weights_with_factor),
        alpha_is_zero=circumstances.alpha_is_zero,
        overlapped=circumstances.overlaps.inputs,
        c_is_out=circumstances.overlaps.c_is_out and reads_c,
        b_is_quantized=validated.problem.is_quantized,
        # As they stand once a lone weight is on the right.
        a_is_encoded=is_encoded(arguments.a) and is_encoded(arguments.b),
        b_is_encoded=is_encoded(arguments.a) or is_encoded(arguments.b),
    )
    product = product.transposed() if validated.swapped else product
    if is_ready:
        exponents = View(EXPONENT_SLOTS[weight], EXPONENT, (1, product.b.columns), (0, EXPONENT.itemsize))
        product = product._replace(
            b_is_prepared=True, b_exponents=exponents if weight in validated.scaled_weights else None
        )
    return product if 0 in geometry.result else product.simplified()


def _with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))
