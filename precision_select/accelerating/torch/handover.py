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
from ...backends.resources import resources_of
from ...caches import cached
from ...dtypes import BF16
from ...hardware.cublas_faults import has_split_k_fault, may_split_wrongly
from ...hardware.cuda_libraries import cublas_version
from ...policies.op_names import gradient_of
from ...policies.problem import FreePasses
from ...runtime.lookup import multiply_quietly
from ...runtime.operands import Operands
from ...runtime.recording.observers import observe
from ...runtime.recording.recorders import is_recorded
from ...runtime.routes import Route
from ...torch import scaled_sums
from ...torch.bf16_copies import bf16_copy, bf16_gradient, in_bf16_if_able, reads_bf16, rounded_to_bf16
from ...torch.calls import Call
from ...torch.gradients import requires_grad
from ...torch.products import multiply_under
from ...torch.recomputation import is_journaled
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
    if internals.is_intercepted() and (not internals.is_only_compiled() or internals.is_selectively_checkpointed()):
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
    if route.executor.problem.is_empty or is_narrowed or (trains and not gradient) or not _is_sound(a):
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

    def run(operands: Operands) -> Any:
        a, b, bias = operands.a, operands.b, operands.bias
        if a.layout is not torch.strided or b.layout is not torch.strided:
            return UNSUPPORTED
        if is_recorded() or (trains and is_journaled.get()):
            return ours(operands)
        if is_logged:
            observe(call.keywords.op, route.decision, None, route.prints)
            if gradient:
                observe(gradient_of(call.keywords.op), gradient, None, route.prints)
        if trains:
            return _DifferentiableLayer.apply(a, b, bias, layer)[0]
        return layer.forward(_cast(a), _cast(b), bias) if layer.reads_copies else layer.forward(a, b, bias)

    return run


def _has_mm(tensor: Any) -> bool:
    return tensor.is_cuda and internals.WIDENS_MM


def _is_sound(a: Any) -> bool:
    """Whether PyTorch can be trusted with a BF16 product whose left factor this is. It uses cuBLAS, faults and all."""
    return not a.is_cuda or _is_sound_on(a.get_device(), k if type(k := a.shape[-1]) is int else None)


@cached()
def _is_sound_on(index: int, k: int | None) -> bool:
    """`k` is None where a compiled graph serves any."""
    device = resources_of(index)
    may_split = k is None or may_split_wrongly(k, BF16, device.multiprocessors)
    return not (device.cublas_fault(BF16) or (may_split and has_split_k_fault(device.gpu, cublas_version())))


def _cast(tensor: Any) -> Any:
    """PyTorch's own cast would turn FP32's largest values into infinities."""
    copy = None if internals.is_intercepted() else bf16_copy(tensor)
    return rounded_to_bf16(tensor) if copy is None else copy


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
    return multiply_quietly(call.operands(a, b, None, bias), call.keywords, call.settings)


class _DifferentiableLayer(internals.SingleLevelFunction):  # type: ignore[misc]
    """The copies are saved in place of the operands. They are outputs too, so a second derivative reaches through."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Any, layer: _Layer) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        of_a = _cast(a) if layer.reads_copies or needs_b else None
        of_b = _cast(b) if layer.reads_copies or needs_a else None
        ctx.call, ctx.shape = layer.call, a.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(of_a if needs_b else None, of_b if needs_a else None)
        result = layer.forward(of_a, of_b, bias) if layer.reads_copies else layer.forward(a, b, bias)
        # A saved copy needs a gradient only if both operands do.
        is_linked = needs_a and needs_b
        return result, of_a if is_linked and of_a is not a else None, of_b if is_linked and of_b is not b else None

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Any, *of_copies: Any) -> tuple[Any, ...]:
        found = [None] * 3 if gradient is None else _gradients(ctx, gradient)
        for place, of_copy in enumerate(of_copies):
            if of_copy is not None:
                found[place] = of_copy.float() if found[place] is None else found[place] + of_copy
        return (*found, None)


def _gradients(ctx: Any, gradient: Any) -> list[Any]:
    (a, b), call, is_traced = ctx.saved_tensors, ctx.call, internals.is_intercepted()
    is_seen = torch.is_grad_enabled() or is_recorded() or (is_traced and not internals.is_only_compiled())
    rows = wide = gradient.reshape(-1, gradient.shape[-1])
    if not (torch.is_grad_enabled() or (a is None and b is None)):
        rows = rounded_to_bf16(wide) if is_traced else in_bf16_if_able(wide)

    def product(left: Any, right: Any) -> Any:
        if is_seen or rows.dtype is not torch.bfloat16 or not _is_sound(left):
            return multiply_under(left, right, call.of_gradient().with_result(torch.float32))
        return _mm(left, right)

    of_a = of_b = None
    if b is not None:
        of_a = product(rows, b if call.linear else b.t()).reshape(ctx.shape)
    if a is not None:
        a = a.flatten(0, -2)
        of_b = product(rows.t(), a) if call.linear else product(a.t(), rows)
    return [of_a, of_b, wide.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None]
