"""PyTorch: tensors as operands, gradients, and `convert` for a model's linear layers."""

from typing import Any

import numpy as np
import torch

from . import api
from .deciding import Keywords, named_precision
from .dispatch import multiply
from .dtypes import BF16, SHORT_NAMES, DType
from .errors import BadTypeError, BadValueError, must_be
from .execution.launches import EXPONENT
from .libraries import Described, Library, Scratch
from .settings import override, restored, snapshot
from .specs import Shape
from .weights.weight import Weight

__all__ = ["convert"]

_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in (*SHORT_NAMES, EXPONENT)}


class _TorchLibrary(Library):
    name = "PyTorch"

    def describe(self, array: Any) -> Described:
        if array.layout is not torch.strided or array.is_nested or not (array.is_cuda or array.is_cpu):
            raise BadTypeError(f"a tensor must be dense, on the CPU or CUDA; got {array.layout} on {array.device}")
        steps_in = (array.requires_grad and torch.is_grad_enabled()) or array.is_conj() or array.is_neg()
        size, shape = array.element_size(), tuple(array.shape)
        strides = tuple([stride * size for stride in array.stride()])
        if not array.is_cuda:
            return (self, shape, strides, array.dtype, 0, None, steps_in), 0
        address = array.data_ptr()
        return (self, shape, strides, array.dtype, address & 15, array.get_device(), steps_in), address

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_numpy(self, array: Any) -> Any:
        array = array.detach()
        return array.view(torch.int16).numpy().view(BF16) if array.dtype is torch.bfloat16 else array.numpy()

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        if array.dtype == BF16:
            return self.from_numpy(array.view(np.int16), device).view(torch.bfloat16)
        tensor = torch.from_numpy(array)
        return tensor if device is None else tensor.cuda(device)

    def download(self, array: Any) -> Any:
        return self.to_numpy(array.cpu())

    def plain(self, array: Any) -> Any:
        return array.detach().resolve_conj().resolve_neg()

    def is_writable(self, array: Any) -> bool:
        return True

    def written(self, array: Any) -> None:
        # Autograd must learn that a tensor which it may have saved has changed.
        torch.autograd.graph.increment_version(array)

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        return torch.empty(shape, dtype=_DTYPES[dtype], device=device)

    def contiguous(self, array: Any) -> Any:
        usable = array.is_contiguous() and (array.data_ptr() % 16 == 0 or not array.is_cuda)
        return array if usable else array.clone(memory_format=torch.contiguous_format)

    def take(self, array: Any, rows: Any) -> Any:
        return array[torch.as_tensor(rows, device=array.device).long()]

    def stream(self, device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        # During a capture PyTorch serves this from the graph's own pool.
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        return memory.data_ptr(), memory, None

    def step_in(self, operands: tuple[Any, ...], alpha: complex, beta: complex, linear: bool, keywords: Any) -> Any:
        *inputs, out = operands
        a, b, c, bias = (x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x for x in inputs)
        tracked = torch.is_grad_enabled() and any(torch.is_tensor(x) and x.requires_grad for x in operands)
        if out is not None and (tracked or out.is_conj() or out.is_neg()):
            raise BadValueError(
                "out must be left out where gradients are recorded, and cannot be a conjugate view; "
                "use the returned tensor, or torch.no_grad()"
            )
        if tracked:
            return _Product.apply(a, b, c, bias, alpha, beta, linear, keywords)
        return multiply(a, b, c, bias, out, alpha, beta, linear, keywords)


TORCH = _TorchLibrary()


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        a: Any,
        b: Any,
        c: Any,
        bias: Any,
        alpha: complex,
        beta: complex,
        linear: bool,
        keywords: Keywords,
    ) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(
            *(x if needed and torch.is_tensor(x) else None for x, needed in ((a, needs_b), (b, needs_a)))
        )
        ctx.weights = [x if isinstance(x, Weight) else None for x in (a, b)]
        ctx.inputs = [x is not None and (tuple(x.shape), getattr(x, "dtype", None)) for x in (a, b, c, bias)]
        ctx.alpha, ctx.beta, ctx.linear, ctx.keywords = alpha, beta, linear, keywords
        # Autograd runs backward on another thread, and perhaps after the overrides have ended.
        with override(named_precision(keywords.precision)):
            ctx.settings = snapshot()
        return multiply(a, b, c, bias, None, alpha, beta, linear, keywords)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _, _, needs_c, needs_bias = ctx.needs_input_grad[:4]
        of_c = gradient * ctx.beta.conjugate() if needs_c else None
        with restored(ctx.settings):
            found = (*_operand_gradients(ctx, gradient), of_c, gradient if needs_bias else None)
        fitted = (None if value is None else _fit(value, *like) for value, like in zip(found, ctx.inputs, strict=True))
        return (*fitted, None, None, None, None)


def _operand_gradients(ctx: Any, gradient: Any) -> tuple[Any, Any]:
    kept = zip(ctx.saved_tensors, ctx.weights, strict=True)
    a, b = (saved if weight is None else _frozen(weight) for saved, weight in kept)
    (a_shape, a_dtype), (b_shape, b_dtype) = ctx.inputs[:2]
    op = f"{ctx.keywords.op.removesuffix('.weight')}.gradient" if ctx.keywords.op else "gradient"

    def product(left: Any, right: Any, dtype: Any) -> Any:
        # FP32 at least where a batch is summed afterwards, and complex until the imaginary part is dropped.
        if gradient.ndim > 2 or gradient.is_complex():
            dtype = torch.promote_types(torch.promote_types(dtype, gradient.dtype), torch.float32)
        keywords = ctx.keywords._replace(op=op, precision=None, out_dtype=dtype)
        return multiply(left, right, None, None, None, ctx.alpha.conjugate(), 1.0, False, keywords)

    if len(b_shape) == 1:
        gradient, b = gradient.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
    if len(a_shape) == 1:
        gradient, a = gradient.unsqueeze(-2), None if a is None else a.unsqueeze(0)
    shares_b = len(b_shape) <= 2
    if shares_b:  # one tall product, so that the sum over the batch happens in the accumulator
        gradient, a = gradient.flatten(0, -2), a.flatten(0, -2) if torch.is_tensor(a) else a
    of_a = of_b = None
    if ctx.needs_input_grad[0]:
        of_a = product(gradient, _adjoint(_transpose(b) if ctx.linear else b), a_dtype)
        of_a = of_a.reshape(a_shape) if shares_b else of_a
    if ctx.needs_input_grad[1] and ctx.linear:
        of_b = product(gradient.mT, _transpose(_adjoint(a)), b_dtype)
    elif ctx.needs_input_grad[1]:
        of_b = product(_adjoint(a), gradient, b_dtype)
        of_b = of_b.squeeze(-1) if len(b_shape) == 1 else of_b
    return of_a, of_b


def _frozen(weight: Weight) -> Any:
    """A prepared weight's precision was chosen for the forward product, so the gradient gets its values."""
    return weight._values(TORCH) if weight._encoding.prepared else weight


def _transpose(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mT


def _adjoint(operand: Any) -> Any:
    return operand.T if isinstance(operand, Weight) else operand.mH


def _fit(gradient: Any, shape: Shape, dtype: Any) -> Any:
    """Undo broadcasting and promotion."""
    gradient = gradient.sum_to_size(shape)
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(dtype)


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    """Converts its weight on every call: no kept copy can notice a write through `weight.data`."""

    op: str

    def forward(self, input: Any) -> Any:
        # The compiler cannot trace our launches, so it is told to run them as they are.
        linear = torch.compiler.disable(api.linear) if torch.compiler.is_compiling() else api.linear
        return linear(input, self.weight, self.bias, op=self.op)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, op={self.op!r}"


def convert(model: Any) -> Any:
    """Make each `nn.Linear` of the model run through `ps.linear`, with its path as `op`. Returns the model.

    The modules stay the same objects, with the same parameters and hooks. Subclasses of `nn.Linear` have
    ways of their own and are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadTypeError(must_be("model", "a torch.nn.Module", model))
    for path, module in model.named_modules():
        if type(module) in (torch.nn.Linear, _Linear):
            module.__class__ = _Linear
            module.op = path
    return model
