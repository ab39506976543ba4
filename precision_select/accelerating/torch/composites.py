"""PyTorch's functions that are products inside. Where we take one, it is made again of its products."""

import dataclasses
import functools
import itertools
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import TORCH, without_autocast
from ...dtypes import DType, parse_dtype
from ...errors import PrecisionSelectError
from ...runtime.einsum.contractions import plan_contraction
from ...runtime.einsum.equations import tensordot_equation
from ...runtime.einsum.pairwise import PairwiseRun
from ...runtime.operands import Operands
from ...runtime.requests import situation_of
from ...specs import Shape
from ..catching import Caller, Function, Operation
from ..verdicts import NO_GAIN, UNSUPPORTED, PassedOn, Taken, Verdict
from . import products
from .deciding import Products
from .native import native_for
from .products import and_method

# Autocast gives each of these functions a type by a rule of its own, which differs by device and version.
_UNDER_AUTOCAST = PassedOn("autocast decides its precision")
_NOT_MEASURED = PassedOn("a tolerance cannot be measured in a traced einsum")
_DIRECT_DISTANCES = PassedOn("PyTorch finds these distances without a product")
_MOST_ROWS_WITHOUT_PRODUCT = 25
_ALWAYS_BY_PRODUCT = 1  # a `compute_mode` of cdist


def _are_dense(*tensors: Any) -> bool:
    return all(isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested for x in tensors)


class _Einsum(NamedTuple):
    equation: str
    tensors: Sequence[Any]
    path: Any = None
    is_einsum: bool = False  # only that function broadcasts, and may return a view


def _einsum(equation: Any, tensors: Any, *, path: Any = None) -> _Einsum | PassedOn:
    is_known = isinstance(equation, str) and isinstance(tensors, tuple | list) and len(tensors) > 1
    return _Einsum(equation, tensors, path, is_einsum=True) if is_known else UNSUPPORTED


def _tensordot(a: Any, b: Any, of_a: Any, of_b: Any) -> _Einsum | PassedOn:
    if not _are_dense(a, b):
        return UNSUPPORTED
    try:
        return _Einsum(tensordot_equation(TORCH.shape(a), TORCH.shape(b), (of_a, of_b)), (a, b))
    except PrecisionSelectError:
        return UNSUPPORTED


def _inner(input: Any, other: Any) -> _Einsum | PassedOn:
    return _tensordot(input, other, [-1], [-1])


def _multi_dot(tensors: Any) -> _Einsum | PassedOn:
    letters = string.ascii_letters
    if not (isinstance(tensors, tuple | list) and 1 < len(tensors) < len(letters) and _are_dense(*tensors)):
        return UNSUPPORTED
    terms = [letters[place : place + 2] for place in range(len(tensors))]
    first, last = (terms[0][0] * (tensors[0].ndim > 1), terms[-1][1] * (tensors[-1].ndim > 1))
    terms[0], terms[-1] = first + terms[0][1], terms[-1][0] + last
    if any(x.ndim != len(term) for x, term in zip(tensors, terms, strict=True)):
        return UNSUPPORTED
    fits = all(a.shape[-1] == b.shape[0] for a, b in itertools.pairwise(tensors))
    return _Einsum(f"{','.join(terms)}->{first}{last}", tensors) if fits else UNSUPPORTED


def _decide_einsum(caller: Caller, call: _Einsum) -> Verdict:
    native = native_for(caller, *call.tensors)
    if not native or (call.is_einsum and not re.fullmatch(r"[a-zA-Z., ]*(->[a-zA-Z. ]*)?", call.equation)):
        return UNSUPPORTED
    try:
        contraction = plan_contraction(call.equation, tuple(map(TORCH.shape, call.tensors)))
    except (ValueError, TypeError):
        return UNSUPPORTED
    if 0 in contraction.sizes.values():
        return NO_GAIN
    if native.by_autocast and not call.is_einsum:
        return _UNDER_AUTOCAST
    like, steps = native, Products(caller, native)
    if native.by_autocast and call.tensors[0].is_cpu:
        # There autocast sees only the steps, and one that sums nothing widens the result again. So PyTorch is asked.
        tiny = [x.new_ones([min(size, 2) for size in TORCH.shape(x)]) for x in call.tensors]
        like = caller.original(call.equation, tiny, path=call.path)
    result, *dtypes = (parse_dtype(x.dtype, "the dtype") for x in (like, *call.tensors))

    def multiply_pair(is_last: bool, a: Any, b: Any, dtype: DType, out: None) -> Any:
        return steps.step(Operands(a, b) if native.by_autocast else Operands(a.to(native.dtype), b.to(native.dtype)))

    device = call.tensors[0].get_device() if call.tensors[0].is_cuda else None
    is_measured = contraction.may_cancel_products and situation_of(caller.options, device).tolerance is not None

    def ours(call: _Einsum) -> Any:
        if is_measured:
            return steps.as_our_einsum(call.equation, call.tensors).contiguous()
        # PyTorch's own product may have to run a step, and it cannot read a folded operand.
        found = PairwiseRun(contraction, TORCH, dtypes, result).run(
            call.tensors, multiply_pair, in_order=True, folds=False
        )
        return found if call.is_einsum else found.contiguous()

    verdict = steps.verdict_by_steps(call.tensors, list(contraction.product_shapes), ours)
    # A trace cannot be measured, and ours would then run in FP64.
    is_needless = is_measured and internals.is_intercepted() and isinstance(verdict, Taken) and verdict.without_memory()
    return _NOT_MEASURED if is_needless else verdict


class _Experts(NamedTuple):
    rows: Any
    weights: Any
    ends: Any  # of each expert's rows


def _grouped_mm(input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    return _Experts(input, mat2, offs) if bias is None and out_dtype is None else UNSUPPORTED


def _decide_experts(caller: Caller, call: _Experts) -> Verdict:
    """Float32 experts, for which PyTorch too reads the offsets on the host and runs one product after another."""
    rows, weights, ends = call
    kinds = [isinstance(x, torch.Tensor) and (x.ndim, x.dtype) for x in call]
    if kinds != [(2, torch.float32), (3, torch.float32), (1, torch.int32)] or internals.is_traced():
        return UNSUPPORTED
    if not 0 < len(ends) == len(weights) or rows.shape[1] != weights.shape[1]:
        return UNSUPPORTED
    with without_autocast(rows):
        native = native_for(caller, rows, weights)
    if not native or internals.is_fake(ends) or internals.is_transformed():
        return UNSUPPORTED
    steps, typical = Products(caller, native, is_timed=False), (max(len(rows) // len(ends), 2), rows.shape[1])
    return steps.verdict_by_steps(
        (rows, weights), [(typical, weights.shape[1:])], functools.partial(_run_experts, steps)
    )


def _run_experts(steps: Products, call: _Experts) -> Any:
    ends = call.ends.tolist()
    counts = [end - start for start, end in zip([0, *ends], [*ends, len(call.rows)], strict=True)]
    if min(counts) < 0:
        return UNSUPPORTED
    *groups, unused = call.rows.split(counts)
    with without_autocast(call.rows):
        results = [steps.step(Operands(*pair)) for pair in zip(groups, call.weights.unbind(), strict=True)]
    return torch.cat([*results, unused.new_zeros(len(unused), call.weights.shape[2])])


def _decide_sum_of_batch(caller: Caller, call: Operands, is_in_place: bool = False) -> Verdict:
    """`addbmm` is one product, with the batch's matrices side by side along K."""
    a, b = call.a, call.b
    if not (_are_dense(a, b) and a.ndim == b.ndim == 3 and len(a) == len(b) and a.shape[2] == b.shape[1]):
        return UNSUPPORTED
    k = len(a) * a.shape[2]
    outlines = dataclasses.replace(call, a=_outline(a, a.shape[1], k), b=_outline(b, k, b.shape[2]))
    if not isinstance(verdict := products.decide(caller, outlines, 2, is_in_place), Taken):
        return verdict

    def ours(call: Operands) -> Any:
        return verdict(dataclasses.replace(call, a=call.a.transpose(0, 1).flatten(1), b=call.b.flatten(0, 1)))

    return verdict.through(ours)


def _outline(like: Any, *shape: int) -> Any:
    """A tensor of this shape to decide by, which takes no memory."""
    return like.as_strided(shape, [0] * len(shape))


class _Power(NamedTuple):
    matrix: Any
    exponent: int


def _matrix_power(input: Any, n: Any) -> _Power | PassedOn:
    is_square = _are_dense(input) and input.ndim > 1 and input.shape[-1] == input.shape[-2]
    return _Power(input, n) if is_square and type(n) is int and abs(n) > 1 else UNSUPPORTED


def _decide_power(caller: Caller, call: _Power) -> Verdict:
    def ours(steps: Products, call: _Power) -> Any:
        square, result = torch.linalg.inv(call.matrix) if call.exponent < 0 else call.matrix, None
        for place, bit in enumerate(reversed(f"{abs(call.exponent):b}")):
            square = steps.step(Operands(square, square)) if place else square
            if bit == "1":
                result = square if result is None else steps.step(Operands(result, square))
        return result

    return _by_steps(caller, [call.matrix], (call.matrix.shape, call.matrix.shape), ours)


class _Points(NamedTuple):
    first: Any
    second: Any


def _cdist(x1: Any, x2: Any, p: Any = 2, compute_mode: Any = None) -> _Points | PassedOn:
    if not (_are_dense(x1, x2) and min(x1.ndim, x2.ndim) > 1 and x1.dtype in (torch.float32, torch.float64)):
        return UNSUPPORTED
    are_many = max(TORCH.shape(x1)[-2], TORCH.shape(x2)[-2]) > _MOST_ROWS_WITHOUT_PRODUCT
    uses_product = p == 2 and (compute_mode == _ALWAYS_BY_PRODUCT or (compute_mode is None and are_many))
    return _Points(x1, x2) if uses_product else _DIRECT_DISTANCES


def _decide_distances(caller: Caller, call: _Points) -> Verdict:
    def ours(steps: Products, call: _Points) -> Any:
        # The squared norms are added in full precision, whatever the product gets.
        of_rows, of_columns = (x.square().sum(-1) for x in call)
        bias = of_columns if of_columns.ndim == 1 else None
        squares = steps.step(Operands(call.first, call.second.mT, of_rows.unsqueeze(-1), bias, None, -2.0))
        squares = squares + of_columns.unsqueeze(-2) if bias is None else squares
        if not squares.requires_grad:
            return squares.clamp_min_(0).sqrt_()
        if not internals.is_intercepted():
            return _Root.apply(squares)
        is_zero = squares <= 0  # there PyTorch takes the gradient to be zero
        return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)

    return _by_steps(caller, call, (call.first.shape, call.second.mT.shape), ours)


class _Root(torch.autograd.Function):  # type: ignore[misc]
    """Distances from their squares, in place, so that training takes no more memory than with PyTorch's `cdist`."""

    @staticmethod
    def forward(ctx: Any, squares: Any) -> Any:
        ctx.mark_dirty(squares)
        ctx.save_for_backward(squares.clamp_min_(0).sqrt_())
        return squares

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (distances,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative must not meet 0 / 0
            return gradient / (2 * distances).masked_fill(distances == 0, torch.inf)
        return (gradient / distances).masked_fill_(distances == 0, 0).mul_(0.5)


class _Observations(NamedTuple):
    variables: Any  # a row for each
    correction: int
    normalises: bool


def _cov(input: Any, *, correction: Any = 1, fweights: Any = None, aweights: Any = None) -> _Observations | PassedOn:
    is_plain = _are_dense(input) and input.ndim == 2 and type(correction) is int and fweights is None is aweights
    has_freedom = is_plain and TORCH.shape(input)[0] > 1 and TORCH.shape(input)[1] > correction
    return _Observations(input, correction, normalises=False) if has_freedom else UNSUPPORTED


def _corrcoef(input: Any) -> _Observations | PassedOn:
    call = _cov(input)
    return call if isinstance(call, PassedOn) else call._replace(normalises=True)


def _decide_covariance(caller: Caller, call: _Observations) -> Verdict:
    def ours(steps: Products, call: _Observations) -> Any:
        deviations = call.variables - call.variables.mean(1, keepdim=True)
        covariance = steps.step(Operands(deviations, deviations.mH)) / (deviations.shape[1] - call.correction)
        if not call.normalises:
            return covariance
        spreads = covariance.diagonal().real.sqrt()
        ratios = covariance / spreads.unsqueeze(1) / spreads
        return (
            torch.complex(ratios.real.clip(-1, 1), ratios.imag.clip(-1, 1))
            if ratios.is_complex()
            else ratios.clip(-1, 1)
        )

    return _by_steps(caller, [call.variables], (call.variables.shape, call.variables.mT.shape), ours)


def _by_steps(caller: Caller, tensors: Sequence[Any], shapes: tuple[Shape, Shape], ours: Function) -> Verdict:
    """For a function whose products all have these shapes. `ours` takes them, and then the call."""
    if not (native := native_for(caller, *tensors)) or len({x.device for x in tensors}) > 1:
        return UNSUPPORTED
    if native.by_autocast:
        return _UNDER_AUTOCAST
    steps = Products(caller, native)
    return (
        steps.verdict_by_steps(tensors, [shapes], functools.partial(ours, steps))
        if all(x.numel() for x in tensors)
        else NO_GAIN
    )


OPERATIONS = [
    Operation([internals.EINSUM], _einsum, _decide_einsum),
    Operation([internals.TENSORDOT], _tensordot, _decide_einsum),
    Operation(and_method("inner"), _inner, _decide_einsum),
    Operation(["torch:linalg.multi_dot"], _multi_dot, _decide_einsum),
    Operation([internals.GROUPED_MM], _grouped_mm, _decide_experts),
    Operation(and_method("addbmm"), products.baddbmm, _decide_sum_of_batch),
    Operation(
        ["torch:Tensor.addbmm_"], products.baddbmm_in_place, functools.partial(_decide_sum_of_batch, is_in_place=True)
    ),
    Operation([*and_method("matrix_power"), "torch:linalg.matrix_power"], _matrix_power, _decide_power),
    Operation([internals.CDIST], _cdist, _decide_distances),
    Operation(and_method("cov"), _cov, _decide_covariance),
    Operation(and_method("corrcoef"), _corrcoef, _decide_covariance),
]
