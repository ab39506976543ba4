"""What a checked and decided call does each time that it is repeated."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .checking import Call, Checked, encoding_of
from .dtypes import parse_dtype
from .errors import BadValueError
from .execution import host
from .execution.launches import EXPONENT
from .execution.product import Product
from .execution.program import product_program
from .execution.views import Slot, View, dense_view
from .libraries import Library, Signature
from .policies.problem import Decision
from .weights.weight import Weight

# Takes (a, b, c, bias, out), the slots' addresses, alpha and beta.
Route: TypeAlias = Callable[[tuple[Any, ...], list[int], complex, complex], Any]


class Circumstances(NamedTuple):
    """What a plan depends on that no signature shows."""

    has_alpha: bool = False
    alpha_is_zero: bool = False
    has_complex_factor: bool = False
    overlapped: frozenset[Slot] = frozenset()
    c_is_out: bool = False


def device_route(
    call: Call,
    checked: Checked,
    decision: Decision,
    circumstances: Circumstances,
    library: Library,
    backend: str,
) -> Route:
    device, shape, dtype = checked.device, checked.geometry.result, decision.out_dtype
    assert device is not None
    product = _product(call, checked, circumstances)
    run = product_program(product, decision.precision, decision._piece, backend, device).run
    empty, address, out_slot = library.empty, library.address, int(Slot.OUT)
    scaled_weight = (0 if checked.swapped else 1) if product.b_exponents else None

    def route(operands: tuple[Any, ...], slots: list[int], alpha: complex, beta: complex) -> Any:
        out = operands[4]
        if out is None:
            out = empty(shape, dtype, device)
            slots[out_slot] = address(out)
        else:
            library.written(out)
        if scaled_weight is not None:
            slots[Slot.WEIGHT_EXPONENTS] = operands[scaled_weight]._exponents_address
        run(library, slots, alpha, beta)
        return out

    return route


def _product(call: Call, checked: Checked, circumstances: Circumstances) -> Product:
    geometry = checked.geometry
    assert isinstance(call.a, Signature) and isinstance(call.b, Signature)
    a, b = _view(Slot.A, call.a), _view(Slot.B, call.b)
    a = _with_axis(a, 0) if len(a.shape) == 1 else a
    b = b.T if call.linear else _with_axis(b, 1) if len(b.shape) == 1 else b
    full = (*geometry.batch, geometry.m, geometry.n)

    def as_result(view: View) -> View:
        view = view.broadcast(geometry.result)
        view = _with_axis(view, len(view.shape)) if len(call.b.shape) == 1 else view
        return _with_axis(view, len(view.shape) - 1) if len(call.a.shape) == 1 else view

    fresh = dense_view(Slot.OUT, checked.problem.out_dtype, geometry.result)
    product = Product(
        a.broadcast((*full[:-1], geometry.k)),
        b.broadcast((*geometry.batch, geometry.k, geometry.n)),
        as_result(_view(Slot.OUT, call.out) if call.out else fresh),
        as_result(_view(Slot.C, call.c)) if call.c else None,
        as_result(_view(Slot.BIAS, call.bias)) if call.bias else None,
        circumstances.has_alpha,
        circumstances.alpha_is_zero,
        circumstances.overlapped,
        circumstances.c_is_out,
        b_is_quantized=checked.problem.is_quantized,
    )
    product = product.transposed() if checked.swapped else product
    if checked.encoding and checked.encoding.prepared:
        exponents = View(Slot.WEIGHT_EXPONENTS, EXPONENT, (1, product.b.columns), (0, EXPONENT.itemsize))
        product = replace(product, b_is_prepared=True, b_exponents=exponents if checked.encoding.scaled else None)
    return product


def _view(slot: Slot, signature: Signature) -> View:
    encoding = encoding_of(signature)
    dtype = parse_dtype(signature.dtype, "the dtype")
    blocks = encoding.blocks if encoding else None
    return View(slot, dtype, tuple(signature.shape), signature.strides, 0, signature.misalignment, blocks)


def _with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return replace(view, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))


def host_route(call: Call, checked: Checked, decision: Decision, library: Library) -> Route:
    precision, piece, dtype = decision.precision, decision._piece, decision.out_dtype

    def values(operand: Any) -> Any:
        if operand is None or isinstance(operand, Weight):
            return operand and operand._host_values()
        array = library.to_numpy(operand)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def slabs(b: Any) -> Iterable[Any]:
        if isinstance(b, Weight):
            return (b.T if call.linear else b)._host_slabs()
        b = values(b).T if call.linear else values(b)
        return [b[:, None] if b.ndim == 1 else b]

    def route(operands: tuple[Any, ...], slots: list[int], alpha: complex, beta: complex) -> Any:
        a, b, c, bias, out = operands
        if out is not None and not library.is_writable(out):
            raise BadValueError("out must be writable; got a read-only or broadcast array")
        a = np.atleast_2d(values(a))
        parts = [host.multiply(a, slab, precision, piece, dtype) for slab in slabs(b)]
        sums = (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)).reshape(checked.geometry.result)
        result = host.finish(sums, alpha, beta, values(c), values(bias), dtype)
        if out is None:
            return library.from_numpy(result)
        library.written(out)
        library.to_numpy(out)[...] = result
        return out

    return route
