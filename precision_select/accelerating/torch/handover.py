"""A caught layer whose decision is plain BF16, handed over to PyTorch's own products.

They take the host less time than ours. In compiled code the casts are PyTorch's too, so that the compiler can fuse them
and share them among layers. Sums are written in FP32, but for `_writes_bf16`. Nothing is handed over while a recording
is open, as that must see it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import MEMORY_ERRORS, torch_dtype
from ...caches import cached
from ...device.resources import resources_of
from ...dtypes import BF16
from ...hardware.cublas_faults import has_split_k_fault, may_split_wrongly
from ...hardware.cuda_libraries import cublas_version
from ...policies.op_names import gradient_of
from ...runtime.operands import Operands
from ...runtime.recording.observers import observe
from ...runtime.recording.recorders import is_recorded
from ...runtime.routes import Route
from ...torch.bf16_copies import bf16_copy, bf16_gradient, reads_bf16, rounded_to_bf16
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

    def run(self, a: Any, b: Any, bias: Any) -> Any:
        return self.forward(_cast(a), _cast(b), bias) if self.reads_copies else self.forward(a, b, bias)


def is_eager_or_compiled() -> bool:
    """Other tracers, transforms and modes have to see the product as one operator."""
    return not internals.is_intercepted() or (
        internals.is_only_compiled() and not internals.is_selectively_checkpointed()
    )


def suits(operands: Operands) -> bool:
    """Whether rows meet one matrix, in whole octets, and nothing but a bias is added."""
    a, b = operands.a, operands.b
    if a.ndim < 2 or b.ndim != 2 or operands.c is not None or operands.alpha != 1:
        return False
    return is_eager_or_compiled() and _has_mm(a) and not any(internals.likely_size(size) % 8 for size in b.shape)


def has_free_cast(operands: Operands) -> bool:
    return internals.is_intercepted() or (torch.is_grad_enabled() and requires_grad(operands.b))


def handed_over(ours: Run, route: Route, operands: Operands, call: Call, is_logged: bool) -> Run | None:
    """What runs calls like this one, which `suits`. None where PyTorch could not do as well as `ours`."""
    a, b, is_compiled = operands.a, operands.b, internals.is_intercepted()
    trains = torch.is_grad_enabled() and requires_grad(a, b, operands.bias)
    gradient = bf16_gradient(a, b, call, route) if trains else None
    # Gradients come in FP32, which only the compiler can narrow without a further pass.
    dtype = torch_dtype(route.decision.out_dtype)
    is_narrowed = not (is_compiled or a.dtype is b.dtype is dtype is torch.float32)
    if route.problem.is_empty or is_narrowed or (trains and not gradient) or not _is_sound(a):
        return None
    if reads_bf16(route) and is_compiled:
        layer = _Layer(call, functools.partial(_in_compiler, call.linear, dtype, _writes_bf16(route, call)), True)
    elif reads_bf16(route) and operands.bias is None:  # PyTorch would copy a bias into the result first
        layer = _Layer(call, functools.partial(_in_pytorch, call.linear), True)
    elif trains:
        layer = _Layer(call, lambda a, b, bias: ours(call.operands(a, b, None, bias)), False)
    else:
        return None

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
        return _DifferentiableLayer.apply(a, b, bias, layer) if trains else layer.run(a, b, bias)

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
    options, problem = route.options, route.problem
    is_constrained = route.insists or options.built_in or options.imposed or options.out_dtype is not None
    is_layer = call.linear or call.keywords.is_layer
    return is_layer and not is_constrained and problem.n >= 2 * problem.k


def _in_compiler(is_linear: bool, dtype: Any, writes_bf16: bool, a: Any, b: Any, bias: Any) -> Any:
    rows, b = a.flatten(0, -2), b.t() if is_linear else b
    sums = internals.unsafe_view(_own_mm(rows, b).float() if writes_bf16 else _mm(rows, b), (*a.shape[:-1], -1))
    return (sums if bias is None else sums + bias).to(dtype)


class _DifferentiableLayer(internals.SingleLevelFunction):  # type: ignore[misc]
    """It saves the operands, as PyTorch's own layer does. The compiler saves their casts where that is cheaper."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Any, layer: _Layer) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.call, ctx.shape, ctx.has_bias = layer.call, a.shape, bias is not None
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        return layer.run(a, b, bias)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        needs_a, needs_b, needs_bias = internals.wanted_gradients(ctx, (True, True, ctx.has_bias))
        (a, b), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        of_a, of_b = _gradients(ctx.call, rows, a if needs_b else None, b if needs_a else None)
        of_bias = rows.sum(0, dtype=torch.float32) if needs_bias else None
        return of_a if of_a is None else of_a.reshape(ctx.shape), of_b, of_bias, None


def _gradients(call: Call, rows: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Those of `a` and `b`, from the result's. An operand is None if the other one's gradient is not wanted."""
    is_seen = is_recorded() or (internals.is_intercepted() and not internals.is_only_compiled())

    def by_us(left: Any, right: Any) -> Any:
        return multiply_under(left, right, call.of_gradient().with_result(torch.float32))

    def by_pytorch(left: Any, right: Any) -> Any:
        return _mm(left, right) if _is_sound(left) else by_us(left, right)

    def both(product: Callable[[Any, Any], Any], cast: Callable[[Any], Any]) -> tuple[Any, Any]:
        left = cast(rows)
        of_a = None if b is None else product(left, cast(b) if call.linear else cast(b).t())
        if a is None:
            return of_a, None
        right = cast(a).flatten(0, -2)
        return of_a, product(left.t(), right) if call.linear else product(right.t(), left)

    if not (is_seen or torch.is_grad_enabled() or (a is None and b is None)):
        with contextlib.suppress(*MEMORY_ERRORS):  # our product can do without copies
            return both(by_pytorch, _cast)
    return both(by_us, lambda tensor: tensor)
