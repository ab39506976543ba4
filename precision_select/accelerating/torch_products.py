"""PyTorch's products in our terms. Each takes only what its original would, so that errors stay PyTorch's own.

A handler has its original's arguments after the first two.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH
from ..dtypes import DType, parse_dtype
from ..planning.contractions import plan_contraction
from ..runtime.pairing import Pairing
from .consents import Origin
from .leaving import NO_GAIN, Left
from .torch_offers import offer, product_or_left
from .torch_taking import Native, native_for, would_take

Original: TypeAlias = Callable[..., Any]

_NO_GAIN = Left(NO_GAIN)


def linear(original: Original, origin: Origin, input: Any, weight: Any, bias: Any = None) -> Any:
    native = native_for(input, weight) if bias is None else native_for(input, weight, bias)
    return offer(origin, native, (input, weight, None, bias), linear=True) if native else Left.NOW


def matmul(original: Original, origin: Origin, input: Any, other: Any) -> Any:
    native = native_for(input, other)
    return offer(origin, native, (input, other, None, None)) if native else Left.NOW


def mm(original: Original, origin: Origin, input: Any, mat2: Any) -> Any:
    native = native_for(input, mat2)
    return offer(origin, native, (input, mat2, None, None)) if native and _are_of_rank(2, input, mat2) else Left.NOW


def bmm(original: Original, origin: Origin, input: Any, mat2: Any) -> Any:
    native = native_for(input, mat2)
    return offer(origin, native, (input, mat2, None, None)) if native and _are_of_rank(3, input, mat2) else Left.NOW


def addmm(
    original: Original, origin: Origin, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    return _added(origin, 2, input, mat1, mat2, alpha, beta)


def baddbmm(
    original: Original, origin: Origin, input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    return _added(origin, 3, input, batch1, batch2, alpha, beta)


def _are_of_rank(rank: int, a: Any, b: Any) -> bool:
    return a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]


def _added(origin: Origin, rank: int, c: Any, a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    native = native_for(a, b, c)
    # With an alpha of 0, PyTorch reads neither factor, where we would pass their NaNs on.
    if not (native and _are_of_rank(rank, a, b) and {type(alpha), type(beta)} <= {int, float} and alpha):
        return Left.NOW
    is_bias = beta == 1 and c.shape == b.shape[-1:]  # which cuBLAS can add as it writes
    return offer(origin, native, (a, b, None, c) if is_bias else (a, b, c, None), factors=(float(alpha), float(beta)))


def einsum(original: Original, origin: Origin, equation: Any, tensors: Any, *, path: Any = None) -> Any:
    native = native_for(*tensors) if isinstance(tensors, tuple | list) and len(tensors) > 1 else None
    if not (native and isinstance(equation, str) and re.fullmatch(r"[a-zA-Z., ]*(->[a-zA-Z. ]*)?", equation)):
        return Left.NOW
    try:
        contraction = plan_contraction(equation, tuple(TORCH.outline(x)[1] for x in tensors))
    except (ValueError, TypeError):
        return Left.NOW
    taken = [would_take(origin, native, tensors[0], *shapes) for shapes in contraction.product_shapes]
    if not any(taken) or 0 in contraction.sizes.values():
        return _NO_GAIN
    result, *dtypes = (parse_dtype(x.dtype, "the dtype") for x in (native, *tensors))

    def multiply(is_last: bool, a: Any, b: Any, dtype: DType, out: None) -> Any:
        pair = (a, b) if native.by_autocast else (a.to(native.dtype), b.to(native.dtype))
        return _product_or_own(origin, native, *pair)

    # PyTorch's own product may have to run a step, and it cannot read a folded operand.
    return Pairing(contraction, TORCH, dtypes, result).run(tensors, multiply, in_order=True, folds=False)


def grouped_mm(
    original: Original, origin: Origin, input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Float32 experts, for which PyTorch too reads the offsets on the host and runs one product after another."""
    operands = (input, mat2, offs)
    if not all(isinstance(x, torch.Tensor) for x in operands) or bias is not None or out_dtype is not None:
        return Left.NOW
    kinds = [(x.ndim, x.dtype) for x in operands]
    if kinds != [(2, torch.float32), (3, torch.float32), (1, torch.int32)] or internals.is_traced():
        return Left.NOW
    if len(offs) != len(mat2) or internals.is_stand_in(offs) or internals.is_transformed() or not len(offs):
        return Left.NOW
    native, rows = Native(torch.float32, by_autocast=False), len(input)
    if not would_take(origin, native, input, (max(rows // len(offs), 2), input.shape[1]), mat2.shape[1:]):
        return _NO_GAIN
    ends = offs.tolist()
    counts = [end - start for start, end in zip([0, *ends], [*ends, rows], strict=True)]
    if min(counts) < 0 or input.shape[1] != mat2.shape[1]:
        return Left.NOW
    *groups, unused = input.split(counts)
    with internals.without_autocast():
        pairs = zip(groups, mat2.unbind(), strict=True)
        results = [_product_or_own(origin, native, group, expert) for group, expert in pairs]
    return torch.cat([*results, unused.new_zeros(len(unused), mat2.shape[2])])


def _product_or_own(origin: Origin, native: Native, a: Any, b: Any) -> Any:
    product = product_or_left(origin, native, a, b) if len(a) else Left.NOW
    return torch.ops.aten.matmul(a, b) if isinstance(product, Left) else product
