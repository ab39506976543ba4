"""Products that autograd records."""

from typing import Any, NamedTuple

import torch

from ..errors import BadValueError
from ..policies.op_names import gradient_of
from ..runtime.lookup import multiply
from ..runtime.options import Keywords, is_fastest, named_precision
from ..runtime.settings import Snapshot, override, restored, snapshot
from ..specs import Shape
from ..weights.weight import Weight


def step_in(operands: tuple[Any, ...], linear: bool, keywords: tuple[Any, ...]) -> Any:
    """Run a call in which some tensor needs a gradient, or is a conjugate or negated view."""
    *inputs, out, alpha, beta = operands
    tracked = False
    for place, x in enumerate(inputs):
        if isinstance(x, torch.Tensor):
            tracked = tracked or x.requires_grad
            if x.is_conj() or x.is_neg():
                inputs[place] = x.resolve_conj().resolve_neg()
    a, b, c, bias = inputs
    tracked = torch.is_grad_enabled() and (tracked or (out is not None and out.requires_grad))
    if out is not None and (tracked or out.is_conj() or out.is_neg()):
        raise BadValueError(
            "out must be left out where gradients are recorded, and cannot be a conjugate view; "
            "use the returned tensor, or torch.no_grad()"
        )
    if tracked:
        # Autograd runs backward on another thread, and perhaps after the overrides have ended.
        return _Product.apply(a, b, c, bias, _Forward(alpha, beta, linear, keywords, snapshot()))
    return multiply(a, b, c, bias, out, alpha, beta, linear, keywords)


class _Forward(NamedTuple):
    alpha: complex
    beta: complex
    linear: bool
    keywords: tuple[Any, ...]
    settings: Snapshot


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, c: Any, bias: Any, call: _Forward) -> Any:
        needs = ctx.needs_input_grad
        a_weight, b_weight = a if type(a) is Weight else None, b if type(b) is Weight else None
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(a if needs[1] and not a_weight else None, b if needs[0] and not b_weight else None)
        ctx.call, ctx.weights = call, (a_weight, b_weight)
        ctx.inputs = [x is not None and (x.shape, getattr(x, "dtype", None)) for x in (a, b, c, bias)]
        return multiply(a, b, c, bias, None, call.alpha, call.beta, call.linear, call.keywords)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _, _, needs_c, needs_bias, _ = ctx.needs_input_grad
        keywords = Keywords(*ctx.call.keywords)
        of_c = gradient * ctx.call.beta.conjugate() if needs_c else None
        with restored(ctx.call.settings), override(named_precision(keywords.precision)):
            found = (*_operand_gradients(ctx, gradient, keywords), of_c, gradient if needs_bias else None)
        fitted = (None if value is None else _fit(value, *like) for value, like in zip(found, ctx.inputs, strict=True))
        return (*fitted, None)


def _operand_gradients(ctx: Any, gradient: Any, forward: Keywords) -> tuple[Any, Any]:
    kept = zip(ctx.saved_tensors, ctx.weights, strict=True)
    # A prepared weight's precision was chosen for the forward product, so the gradient decides anew.
    a, b = (saved if weight is None else weight._thawed() for saved, weight in kept)
    (a_shape, a_dtype), (b_shape, b_dtype) = ctx.inputs[:2]
    op, precision = gradient_of(forward.op), forward.precision if is_fastest(forward.precision) else None

    def product(left: Any, right: Any, dtype: Any) -> Any:
        # FP32 at least where a batch is summed afterwards, and complex until the imaginary part is dropped.
        if gradient.ndim > 2 or gradient.is_complex():
            dtype = torch.promote_types(torch.promote_types(dtype, gradient.dtype), torch.float32)
        keywords = forward._replace(op=op, precision=precision, out_dtype=dtype)
        return multiply(left, right, None, None, None, ctx.call.alpha.conjugate(), 1.0, False, keywords)

    if len(b_shape) == 1:
        gradient, b = gradient.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
    if len(a_shape) == 1:
        gradient, a = gradient.unsqueeze(-2), None if a is None else a.unsqueeze(0)
    shares_b = len(b_shape) <= 2
    if shares_b:  # one tall product, so that the sum over the batch happens in the accumulator
        gradient, a = gradient.flatten(0, -2), a.flatten(0, -2) if torch.is_tensor(a) else a
    of_a = of_b = None
    if ctx.needs_input_grad[0]:
        of_a = product(gradient, _adjoint(_transpose(b) if ctx.call.linear else b), a_dtype)
        of_a = of_a.reshape(a_shape) if shares_b else of_a
    if ctx.needs_input_grad[1] and ctx.call.linear:
        of_b = product(gradient.mT, _transpose(_adjoint(a)), b_dtype)
    elif ctx.needs_input_grad[1]:
        of_b = product(_adjoint(a), gradient, b_dtype)
        of_b = of_b.squeeze(-1) if len(b_shape) == 1 else of_b
    return of_a, of_b


def _transpose(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mT


def _adjoint(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mH


def _fit(gradient: Any, shape: Shape, dtype: Any) -> Any:
    """Undo broadcasting and promotion."""
    gradient = gradient.sum_to_size(shape)
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(dtype)
