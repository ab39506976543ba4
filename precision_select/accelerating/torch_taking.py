"""Which of PyTorch's products we take: those that our decision would change."""

import functools
from typing import Any, NamedTuple

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH, torch_dtype
from ..errors import BadTypeError
from ..policies.op_names import Op
from ..policies.problem import Decision
from ..precisions import FEW_ROWS, TRAITS, Precision
from ..runtime.lookup import prospect_for
from ..runtime.observers import observe
from ..runtime.options import Keywords, sited_options
from ..runtime.route_building import Prospect
from ..runtime.settings import snapshot
from ..specs import Shape
from .consents import Origin
from .leaving import Left, left_in

_CAST_BY_AUTOCAST = {torch.float16, torch.bfloat16, torch.float32}
_TYPES = {*_CAST_BY_AUTOCAST, torch.float64, torch.complex64, torch.complex128}


def report(op: Op, decision: Decision, prints: bool) -> None:
    """Of what PyTorch runs. In a trace nothing runs."""
    if not internals.is_traced():
        observe(op, decision, None, prints)


class Native(NamedTuple):
    """The type in which PyTorch itself would multiply, and return the result."""

    dtype: Any
    by_autocast: bool

    def takes(self, prospect: Prospect, keywords: tuple[Any, ...]) -> bool:
        """What is left to PyTorch has been decided all the same, and is reported."""
        if self.is_changed_by(prospect):
            return True
        report(keywords[0], prospect.decision, prospect.product.options.prints)
        return False

    def left(self, prospect: Prospect, op: Op, lasts: bool) -> Left:
        return left_in(self.precision, prospect, op, lasts)

    @property
    def precision(self) -> Precision:
        return _native_precision(self.dtype)

    def is_changed_by(self, prospect: Prospect) -> bool:
        decision, product = prospect.decision, prospect.product
        traits = TRAITS[decision.precision]
        if prospect.is_checked:
            return True
        is_same = self.precision is decision.precision
        if is_same and not traits.tensor_cores:
            return product.chooser.insists and product.device is not None and uses_tf32()
        if product.chooser.insists or decision.gpu is None:
            return product.chooser.insists
        if not self.by_autocast:
            return not is_same
        if is_same:  # autocast does as we would, except that it does not pad
            problem = product.chooser.request.problem
            return bool(problem.n % 8 or problem.k % 8) and prospect.rows * problem.batch > FEW_ROWS
        is_coarser = self.dtype is torch.float16 and traits.input_bits < TRAITS[Precision.F16_F32].input_bits
        return not (is_coarser or decision.source == "shape")


@functools.cache
def _native_precision(dtype: Any) -> Precision:
    fitting = (p for p, traits in TRAITS.items() if torch_dtype(traits.input_dtype) is dtype.to_real())
    return next(
        p for p in fitting if not (TRAITS[p].rounds_in_gemm or TRAITS[p].has_narrow_sums or TRAITS[p].is_modular)
    )


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def native_for(*tensors: Any) -> Native | None:
    """None for operands that are not ours to multiply, or that PyTorch would refuse for their types."""
    dtypes = set()
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
            return None
        dtypes.add(tensor.dtype)
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and dtypes <= _CAST_BY_AUTOCAST:
        return Native(torch.get_autocast_dtype(kind), True)
    return Native(dtypes.pop(), False) if len(dtypes) == 1 and dtypes <= _TYPES else None


def keywords_for(origin: Origin, native: Native, is_batched: bool) -> tuple[Any, ...]:
    """Attention that is written out as products is named and held up as the fused kind is."""
    op, require = (origin.attention, "f32_accumulate") if origin.in_attention and is_batched else (origin.op, None)
    return op, require, None, None, None, native.dtype if native.by_autocast else None, True


def is_under_two(size: Any) -> bool:
    return internals.likely_size(size) < 2


def would_take(origin: Origin, native: Native, like: Any, a: Shape, b: Shape) -> bool:
    """As `offer` would answer, for operands that are yet to be made, in the type and place of `like`."""
    if is_under_two(a[-1]):
        return False
    options, keywords = sited_options(snapshot(), Keywords(*keywords_for(origin, native, len(a) > 2)))
    try:
        outlines = TORCH.outline_like(like, a), TORCH.outline_like(like, b)
        return native.takes(prospect_for(*outlines, None, None, None, False, None, options), keywords)
    except BadTypeError:
        return False
