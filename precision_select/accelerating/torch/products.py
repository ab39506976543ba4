"""PyTorch's single products. Each takes only what its original would, so that errors stay PyTorch's."""

import functools
from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...runtime.operands import Operands
from ...specs import product_geometry
from ...torch.gradients import requires_grad
from ..catching import Caller, Function, Operation
from ..verdicts import UNSUPPORTED, PassedOn, Taken, Verdict
from .deciding import Products
from .native import native_for
from .negligible import negligible_from, negligible_layer, note_if_settled


def _linear(input: Any, weight: Any, bias: Any = None) -> Operands:
    return Operands(input, weight, None, bias, None, 1.0, 1.0, True)


def _matmul(input: Any, other: Any, *, out: Any = None) -> Operands:
    return Operands(input, other, None, None, out)


def _mm(input: Any, mat2: Any, *, out: Any = None) -> Operands:
    return Operands(input, mat2, None, None, out)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Operands | PassedOn:
    is_plain = (
        isinstance(input, torch.Tensor) and isinstance(mat2, torch.Tensor) and not (input.is_nested or mat2.is_nested)
    )
    # With an alpha of 0, PyTorch reads neither factor, where we would pass their NaNs on.
    if not (is_plain and {type(alpha), type(beta)} <= {int, float} and alpha):
        return UNSUPPORTED
    is_bias = beta == 1 and input.shape == mat2.shape[-1:]  # cuBLAS can add that as it writes
    return Operands(mat1, mat2, None if is_bias else input, input if is_bias else None, out, float(alpha), float(beta))


def baddbmm(
    input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None
) -> Operands | PassedOn:
    return _addmm(input, batch1, batch2, beta=beta, alpha=alpha, out=out)


def _addmm_in_place(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Operands | PassedOn:
    return _addmm(input, mat1, mat2, beta=beta, alpha=alpha, out=input)


def baddbmm_in_place(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Operands | PassedOn:
    return _addmm(input, batch1, batch2, beta=beta, alpha=alpha, out=input)


def decide(caller: Caller, operands: Operands, rank: int | None = None, is_in_place: bool = False) -> Verdict:
    """`rank` is what both factors must have, if the function does not broadcast."""
    a, b, out = operands.a, operands.b, operands.out
    native = native_for(caller, *operands.arrays)
    if not native or (rank and not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2])):
        return UNSUPPORTED
    note_if_settled(caller, a)
    if out is None:
        return Products(caller, native).verdict(operands, may_hand_over=True)
    # Autocast leaves these forms alone, and PyTorch resizes an `out` of another shape.
    if native.by_autocast or out.shape != product_geometry(a.shape, b.shape).result or 0 in out.stride():
        return UNSUPPORTED
    has_gradients = torch.is_grad_enabled() and requires_grad(*operands.arrays)
    if (has_gradients and not is_in_place) or internals.is_transformed() or out.device != a.device:
        return UNSUPPORTED
    # A leaf that wants its gradient could not be changed in place, and our own data is such a leaf.
    verdict = Products(caller, native, is_timed=not has_gradients).verdict(operands.without_out())
    if not isinstance(verdict, Taken):
        return verdict
    return verdict.through(functools.partial(_into_out, verdict, has_gradients))


def _into_out(ours: Function, has_gradients: bool, operands: Operands) -> Any:
    out = operands.out
    if 0 in out.stride() or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return UNSUPPORTED
    if has_gradients or out.is_conj() or out.is_neg():
        return out.copy_(ours(operands.without_out()))
    return ours(operands)


def and_method(name: str) -> list[str]:
    return [f"torch:{name}", f"torch:Tensor.{name}"]


def _operation(
    places: list[str], describe: Function, first: int, rank: int | None = None, is_in_place: bool = False
) -> Operation:
    """`first` is the place of the left factor among the arguments."""
    verdict = functools.partial(decide, rank=rank, is_in_place=is_in_place)
    is_linear = describe is _linear
    return Operation(
        places,
        describe,
        verdict,
        is_negligible=negligible_layer if is_linear else negligible_from(first),
        is_layer=is_linear,
    )


OPERATIONS = [
    _operation(["torch.nn.functional:linear", f"{internals.NN_FUNCTIONS}:linear"], _linear, 0),
    _operation([*and_method("matmul"), "torch:Tensor.__matmul__", "torch:linalg.matmul"], _matmul, 0),
    _operation(and_method("mm"), _mm, 0, rank=2),
    _operation(and_method("bmm"), _mm, 0, rank=3),
    _operation(and_method("addmm"), _addmm, 1, rank=2),
    _operation(and_method("baddbmm"), baddbmm, 1, rank=3),
    _operation(["torch:Tensor.addmm_"], _addmm_in_place, 1, rank=2, is_in_place=True),
    _operation(["torch:Tensor.baddbmm_"], baddbmm_in_place, 1, rank=3, is_in_place=True),
]
