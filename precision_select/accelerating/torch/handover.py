"""A caught layer whose decision is plain BF16, handed over to PyTorch's own casts and products.

They take the host less time than ours, and the compiler can fuse the casts and share them among layers. Sums are
written in FP32, but for `_writes_bf16`. Nothing is handed over while a recording is open, as that must see it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import torch_dtype
from ...policies.op_names import gradient_of
from ...policies.problem import FreePasses
from ...runtime.lookup import look_up
from ...runtime.operands import Operands
from ...runtime.recording.observers import observe
from ...runtime.recording.recorders import is_recorded
from ...runtime.routes import Route
from ...torch import scaled_sums
from ...torch.bf16_copies import bf16_gradient, reads_bf16, rounded_to_bf16
from ...torch.calls import Call
from ...torch.gradients import requires_grad
from ...torch.products import multiply_under
from ...torch.recomputation import notice_checkpoints
from ..verdicts import UNSUPPORTED

Run: TypeAlias = Callable[[Operands], Any]

_own_mm = internals.native_at("torch:mm")  # the public name has our replacement


class _Layer(NamedTuple):
    call: Call
    forward: Callable[[Any, Any, Any], Any]  # of `a`, `b` and the bias
    reads_copies: bool  # `forward` takes the BF16 copies, and not the originals


def suits(operands: Operands) -> bool:
    """Whether rows meet one matrix, in whole octets, and nothing but a bias is added."""
    a, b = operands.a, operands.b
    if a.ndim < 2 or b.ndim != 2 or operands.c is not None or operands.alpha != 1:
        return False
    if internals.is_intercepted() and not internals.is_only_compiled():
        return False
    return _has_mm(a) and not any(internals.likely_size(size) % 8 for size in b.shape)


def free_passes(operands: Operands) -> FreePasses:
    if internals.is_intercepted():
        return FreePasses.CAST_AND_FINISH
    return FreePasses.CAST if torch.is_grad_enabled() and requires_grad(operands.b) else FreePasses.NONE


def handed_over(ours: Run, route: Route, operands: Operands, call: Call, is_logged: bool) -> Run:
    """What runs calls like this one, which `suits`. That is `ours` where PyTorch could not do as well."""
    a, b, is_compiled = operands.a, operands.b, internals.is_intercepted()
    trains = torch.is_grad_enabled() and requires_grad(a, b, operands.bias)
    gradient = bf16_gradient(a, b, call, route) if trains else None
    # Gradients come in FP32, which only the compiler can narrow without a further pass.
    dtype = torch_dtype(route.decision.out_dtype)
    is_narrowed = not (is_compiled or a.dtype is b.dtype is dtype is torch.float32)
    if route.executor.problem.is_empty or is_narrowed or (trains and not gradient):
        return ours
    if reads_bf16(route) and is_compiled:
        layer = _Layer(call, functools.partial(_in_compiler, call.linear, dtype, _writes_bf16(route, call)), True)
    elif reads_bf16(route) and operands.bias is None:
        layer = _Layer(call, functools.partial(_in_pytorch, call.linear), True)
    elif reads_bf16(route) and trains:  # PyTorch would copy the bias into the result first, which can double the time
        named = call._replace(keywords=call.keywords._replace(precision=route.decision, out_dtype=dtype))
        layer = _Layer(call, functools.partial(_in_cublas, named), True)
    elif is_compiled and scaled_sums.suits(route):
        layer = _Layer(call, functools.partial(scaled_sums.multiply, route.decision, call), False)
    elif trains:
        layer = _Layer(call, lambda a, b, bias: ours(call.operands(a, b, None, bias)), False)
    else:
        return ours
    cast = rounded_to_bf16 if is_compiled else torch.Tensor.bfloat16

    def run(operands: Operands) -> Any:
        a, b, bias = operands.a, operands.b, operands.bias
        if a.layout is not torch.strided or b.layout is not torch.strided:
            return UNSUPPORTED
        if is_recorded():
            return ours(operands)
        notice_checkpoints()
        if is_logged:
            observe(call.keywords.op, route.decision, None, route.prints)
            if gradient:
                observe(gradient_of(call.keywords.op), gradient, None, route.prints)
        if trains:
            of_a = cast(a) if layer.reads_copies or b.requires_grad else None
            of_b = cast(b) if layer.reads_copies or a.requires_grad else None
            return _DifferentiableLayer.apply(a, b, bias, of_a, of_b, layer)
        return layer.forward(cast(a), cast(b), bias) if layer.reads_copies else layer.forward(a, b, bias)

    return run


def _has_mm(tensor: Any) -> bool:
    return tensor.is_cuda and internals.WIDENS_MM


def _mm(a: Any, b: Any) -> Any:
    return _own_mm(a, b, out_dtype=torch.float32)


def _in_pytorch(is_linear: bool, a: Any, b: Any, bias: None) -> Any:
    """Unlike a view, the result may be changed in place after an autograd function has returned it."""
    return _mm(a.flatten(0, -2), b.t() if is_linear else b).resize_(*a.shape[:-1], b.shape[not is_linear])


def _writes_bf16(route: Route, call: Call) -> bool:
    """Whether a model's layer widens so much that FP32 sums would cost compiled code its race with autocast."""
    options, problem = route.executor.options, route.executor.problem
    has_say = route.insists or options.built_in or options.imposed or options.out_dtype is not None
    is_layer = call.linear or call.keywords.is_layer
    return is_layer and not has_say and problem.n >= 2 * problem.k


def _in_compiler(is_linear: bool, dtype: Any, writes_bf16: bool, a: Any, b: Any, bias: Any) -> Any:
    rows, b = a.flatten(0, -2), b.t() if is_linear else b
    sums = internals.unsafe_view(_own_mm(rows, b).float() if writes_bf16 else _mm(rows, b), (*a.shape[:-1], -1))
    return (sums if bias is None else sums + bias).to(dtype)


def _in_cublas(call: Call, a: Any, b: Any, bias: Any) -> Any:
    route, addresses, _ = look_up(operands := call.operands(a, b, None, bias), call.keywords, call.settings)
    return route.execute(operands, addresses)


class _DifferentiableLayer(internals.SingleLevelFunction):  # type: ignore[misc]
    """The gradients go straight to the originals. The copies are inputs too, so a second derivative reaches through."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Any, of_a: Any, of_b: Any, layer: _Layer) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.call, ctx.shape = layer.call, a.shape
        ctx.save_for_backward(of_a if needs_b else None, of_b if needs_a else None)
        return layer.forward(of_a, of_b, bias) if layer.reads_copies else layer.forward(a, b, bias)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (a, b), call, product = ctx.saved_tensors, ctx.call, _mm
        is_traced = internals.is_intercepted()
        if torch.is_grad_enabled() or is_recorded() or (is_traced and not internals.is_only_compiled()):
            product = functools.partial(multiply_under, call=call.of_gradient().with_result(torch.float32))
        wide = gradient.reshape(-1, gradient.shape[-1])
        rows = None if a is None and b is None else rounded_to_bf16(wide) if is_traced else wide.bfloat16()
        of_a = of_b = None
        if b is not None:
            of_a = product(rows, b if call.linear else b.t()).reshape(ctx.shape)
        if a is not None:
            a = a.flatten(0, -2)
            of_b = product(rows.t(), a) if call.linear else product(a.t(), rows)  # type: ignore[union-attr]
        return of_a, of_b, wide.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None, None, None, None
