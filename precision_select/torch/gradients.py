"""A product's derivatives, backward and forward. They are products themselves."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.autograd.forward_ad import unpack_dual

from ..arrays.torch_internals import (
    SingleLevelFunction,
    carries_tangents,
    never_compiled,
    tangents_enabled,
    wanted_gradients,
)
from ..arrays.torch_tensors import MEMORY_ERRORS
from ..specs import Shape
from ..weights.weight import Weight
from .bf16_copies import in_bf16_if_able
from .calls import Call

# It gives alpha * a @ b under the call's own settings, whatever is in force on this thread.
Multiply: TypeAlias = Callable[[Any, Any, Call], Any]


@dataclass(slots=True)
class Forward:
    """What the autograd function gets beside the tensors."""

    call: Call
    compute: Callable[[], Any]  # gives the result
    multiply: Multiply  # runs the derivatives' products
    # Where the gradients run in BF16: the copies of `a` and `b` to be saved, each None if it has none.
    copies: tuple[Any, Any] | None = None


def requires_grad(*operands: Any) -> bool:
    """Whether any of them does. Each may also be None or a `Weight`."""
    for operand in operands:  # noqa: SIM110  (every call comes through here, and a generator is slower)
        if operand is not None and getattr(operand, "requires_grad", False):
            return True
    return False


def differentiable(a: Any, b: Any, c: Any, bias: Any, forward: Forward) -> Any:
    outputs = DifferentiableProduct.apply(a, b, c, bias, forward)
    return outputs if forward.copies is None else outputs[0]


class DifferentiableProduct(SingleLevelFunction):  # type: ignore[misc]
    """The copies are saved in place of the operands. They are outputs too, so a second derivative reaches through."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, c: Any, bias: Any, forward: Forward) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        copies: Any = forward.copies
        weights = ctx.weights = a if type(a) is Weight else None, b if type(b) is Weight else None
        ctx.call, ctx.multiply, ctx.has_copies = forward.call, forward.multiply, copies is not None
        ctx.are_tensors = not weights[0], not weights[1], c is not None, bias is not None
        ctx.shapes = a.shape, b.shape, c is not None and c.shape, bias is not None and bias.shape
        ctx.dtypes = (
            getattr(a, "dtype", None),
            getattr(b, "dtype", None),
            c is not None and c.dtype,
            bias is not None and bias.dtype,
        )
        result = forward.compute()
        a, b = None if weights[0] else a, None if weights[1] else b
        if carries_tangents():
            ctx.result_shape, ctx.result_dtype = result.shape, result.dtype
            ctx.save_for_forward(a, b)
            ctx.set_materialize_grads(False)
        if copies is not None:
            copies = tuple(copy if copy is None else copy.detach() for copy in copies)
            a, b = (x if copy is None else copy for x, copy in zip((a, b), copies, strict=True))
            unneeded = (x for x, needs in zip(copies, (needs_a, needs_b), strict=True) if x is not None and not needs)
            ctx.mark_non_differentiable(*unneeded)
            ctx.set_materialize_grads(False)
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        return result if copies is None else (result, *copies)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any, *of_copies: Any) -> tuple[Any, ...]:
        found = [None] * 4
        if gradient is not None:
            needs_a, needs_b, needs_c, needs_bias = wanted_gradients(ctx, ctx.are_tensors)
            of_c = _times(ctx.call.beta.conjugate(), gradient) if needs_c else None
            found = [*_operand_gradients(ctx, gradient, needs_a, needs_b), of_c, gradient if needs_bias else None]
        inputs = zip(found, ctx.shapes, ctx.dtypes, strict=True)
        fitted = [value if value is None else _fit(value, shape, dtype) for value, shape, dtype in inputs]
        for place, of_copy in enumerate(of_copies):
            if of_copy is not None:
                fitted[place] = of_copy.float() if fitted[place] is None else fitted[place] + of_copy
        return (*fitted, None)

    @staticmethod
    def jvp(ctx: Any, of_a: Any, of_b: Any, of_c: Any, of_bias: Any, _: None) -> Any:
        multiply, weights, shape, dtype = ctx.multiply, ctx.weights, ctx.result_shape, ctx.result_dtype
        call = ctx.call.with_result(torch.promote_types(dtype, torch.float32))
        # An outer transform may want the tangent of this tangent.
        with tangents_enabled(True):
            kept = zip(ctx.saved_tensors, weights, strict=True)
            a, b = (unpack_dual(saved).primal if weight is None else weight for saved, weight in kept)
            terms = [multiply(*pair, call) for pair in ((of_a, b), (a, of_b)) if pair[0] is not None is not pair[1]]
            terms += [] if of_c is None else [_times(call.beta, of_c)]
            terms += [] if of_bias is None else [of_bias]
            return sum(terms[1:], terms[0]).to(dtype).expand(shape).clone(memory_format=torch.contiguous_format)


def _operand_gradients(ctx: Any, gradient: Any, needs_a: bool, needs_b: bool) -> tuple[Any, Any]:
    # A prepared weight's precision was chosen for the forward product, so the gradient decides anew.
    a, b = (x if w is None else w._thawed() for x, w in zip(ctx.saved_tensors, ctx.weights, strict=True))
    if len(ctx.shapes[1]) == 1:
        gradient, b = gradient.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
    if len(ctx.shapes[0]) == 1:
        gradient, a = gradient.unsqueeze(-2), None if a is None else a.unsqueeze(0)
    products = functools.partial(_products, ctx, a, b, gradient.dtype, needs_a, needs_b)
    if ctx.has_copies and needs_a and needs_b and not torch.is_grad_enabled():
        # Both products can read one BF16 copy, unless it takes the memory that their results need.
        with contextlib.suppress(*MEMORY_ERRORS):
            return products(in_bf16_if_able(gradient))
    return products(gradient)


def _products(
    ctx: Any, a: Any, b: Any, result_dtype: Any, needs_a: bool, needs_b: bool, gradient: Any
) -> tuple[Any, Any]:
    forward, multiply, call = ctx.call, ctx.multiply, ctx.call.of_gradient()
    (a_shape, b_shape), (a_dtype, b_dtype) = ctx.shapes[:2], ctx.dtypes[:2]

    def product(left: Any, right: Any, dtype: Any) -> Any:
        # No narrower than the forward result, which met the tolerance, and FP32 where a batch is summed afterwards.
        dtype = torch.promote_types(dtype, result_dtype)
        return multiply(left, right, call.with_result(dtype if shares_b else torch.promote_types(dtype, torch.float32)))

    shares_b = len(b_shape) <= 2
    if shares_b:  # one tall product, so that the sum over the batch happens in the accumulator
        gradient, a = _stacked(gradient), _stacked(a) if torch.is_tensor(a) else a
    of_a = of_b = None
    if needs_a:
        of_a = product(gradient, _adjoint(_transpose(b) if forward.linear else b), a_dtype)
        of_a = of_a.reshape(a_shape) if shares_b else of_a
    if needs_b and forward.linear:
        of_b = product(gradient.mT, _transpose(_adjoint(a)), b_dtype)
    elif needs_b:
        of_b = product(_adjoint(a), gradient, b_dtype)
        of_b = of_b.squeeze(-1) if len(b_shape) == 1 else of_b
    return of_a, of_b


def _stacked(tensor: Any) -> Any:
    """As one tall matrix. `flatten` would fail under the vectorized gradients of `torch.autograd`."""
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _times(beta: complex, tensor: Any) -> Any:
    """As in the product, a beta of 0 lets no NaN through."""
    return tensor if beta == 1 else torch.zeros_like(tensor) if beta == 0 else tensor * beta


def _transpose(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mT


def _adjoint(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mH


def _fit(gradient: Any, shape: Shape, dtype: Any) -> Any:
    """Undo broadcasting and promotion."""
    if gradient.shape != shape:
        gradient = gradient.sum_to_size(shape)
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(dtype)
