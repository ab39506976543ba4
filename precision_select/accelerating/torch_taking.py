"""Which of PyTorch's products we take: those that our decision would change."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH, torch_dtype
from ..cuda.views import Slot
from ..errors import BadTypeError, MismatchError
from ..policies.op_names import Site
from ..precisions import FEW_ROWS, TRAITS, Precision
from ..runtime.lookup import prospect_for
from ..runtime.observers import observe
from ..runtime.options import Keywords, sited_options
from ..runtime.route_building import Prospect
from ..runtime.settings import Snapshot, snapshot
from ..specs import Shape
from ..torch.products import multiply, run
from ..torch.sharing import Watched, claim
from .consents import Origin

_CAST_BY_AUTOCAST = {torch.float16, torch.bfloat16, torch.float32}
_TYPES = {*_CAST_BY_AUTOCAST, torch.float64, torch.complex64, torch.complex128}
_SLOTS = len(Slot)


class Left(Enum):
    """A call that goes to the original function."""

    NOW = 1
    ALWAYS = 2  # as does any with these shapes, types and settings


class Native(NamedTuple):
    """The type in which PyTorch itself would multiply, and return the result."""

    dtype: Any
    by_autocast: bool

    def takes(self, prospect: Prospect, keywords: tuple[Any, ...]) -> bool:
        """What is left to PyTorch has been decided all the same, and is reported."""
        if self.is_changed_by(prospect):
            return True
        if not internals.is_traced():
            observe(keywords[0], prospect.decision, None, prospect.product.options.prints)
        return False

    def is_changed_by(self, prospect: Prospect) -> bool:
        decision, product = prospect.decision, prospect.product
        traits = TRAITS[decision.precision]
        if prospect.is_checked:
            return True
        is_same = _native_precision(self.dtype) is decision.precision
        if is_same and not traits.tensor_cores:
            return product.chooser.insists and product.device is not None and _uses_tf32()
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
    return next(p for p in fitting if not (TRAITS[p].rounds_in_gemm or TRAITS[p].has_narrow_sums))


def _uses_tf32() -> bool:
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


def _keywords(origin: Origin, native: Native, is_batched: bool) -> tuple[Any, ...]:
    """Attention that is written out as products is named and held up as the fused kind is."""
    op, require = (origin.attention, "f32_accumulate") if origin.in_attention and is_batched else (origin.op, None)
    return op, require, None, None, None, native.dtype if native.by_autocast else None, True


class Repeat:
    """A call that was taken, ready for the next one with the same shapes, types and settings."""

    def __call__(self, given: tuple[Any, ...], settings: Snapshot) -> Any:
        """The result for the call's arguments, or None if they have to be looked at anew."""
        raise NotImplementedError


class Offer:
    """A call in our terms, which may yet be left."""

    def make(self, given: tuple[Any, ...]) -> tuple[Any, Repeat | Left]:
        """The result or `Left`, and the verdict for later calls. `given` are the original call's arguments."""
        raise NotImplementedError


def places_among(given: tuple[Any, ...], tensors: Sequence[Any]) -> list[int | None] | None:
    """None if a tensor is there twice, so that its role cannot be told."""
    found = [[None] if x is None else [place for place, y in enumerate(given) if y is x] for x in tensors]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


@dataclass
class _Product(Offer):
    tensors: Sequence[Any]  # a, b, c and the bias
    native: Native
    keywords: tuple[Any, ...]
    linear: bool
    factors: tuple[complex, complex]

    def make(self, given: tuple[Any, ...]) -> tuple[Any, Repeat | Left]:
        verdict: Repeat | Left = Left.NOW

        def takes(prospect: Prospect, keywords: tuple[Any, ...]) -> bool:
            nonlocal verdict
            is_taken, places = self.native.takes(prospect, keywords), places_among(given, self.tensors)
            if _is_lasting(prospect, keywords) and not is_taken:
                verdict = Left.ALWAYS
            elif _is_lasting(prospect, keywords) and places and self._is_plain():
                verdict = _RepeatedProduct(self, prospect, places)
            return is_taken

        try:
            result = multiply((*self.tensors, None, *self.factors), self.linear, self.keywords, snapshot(), takes)
        except (BadTypeError, MismatchError):
            return Left.NOW, Left.NOW
        return Left.NOW if result is NotImplemented else result, verdict

    def _is_plain(self) -> bool:
        """Whether the prospect is one to run, and for these very tensors."""
        if internals.is_intercepted() or self.native.dtype.is_complex:
            return False
        return all(x is None or TORCH.layout(x)[0] for x in self.tensors)


class _RepeatedProduct(Repeat):
    def __init__(self, product: _Product, prospect: Prospect, places: list[int | None]) -> None:
        self._prospect, self._linear, self._keywords = prospect, product.linear, product.keywords
        self._blank = [None] * 5 + list(product.factors)
        slots = Slot.A, Slot.B, Slot.C, Slot.BIAS
        self._tensors = [
            (role, place, int(slots[role]), TORCH.layout(product.tensors[role])[0])
            for role, place in enumerate(places)
            if place is not None
        ]

    def __call__(self, given: tuple[Any, ...], settings: Snapshot) -> Any:
        operands, slots, a = self._blank.copy(), [0] * _SLOTS, given[self._tensors[0][1]]
        copy = claim(a) if type(a) is Watched else None
        for role, place, slot, expected in self._tensors:
            operands[role] = tensor = given[place]
            layout, slots[slot] = TORCH.layout(tensor)
            if layout != expected:
                return None
        return run(self._prospect, tuple(operands), slots, self._linear, self._keywords, settings, copy)


def _is_lasting(prospect: Prospect, keywords: tuple[Any, ...]) -> bool:
    """Not if it rests on the caller's line, or on PyTorch's TF32 flag."""
    is_held_up = prospect.product.chooser.insists and not TRAITS[prospect.decision.precision].tensor_cores
    return not (is_held_up or isinstance(keywords[0], Site))


def offer(
    origin: Origin,
    native: Native,
    tensors: tuple[Any, Any, Any, Any],
    linear: bool = False,
    factors: tuple[complex, complex] = (1.0, 1.0),
) -> Offer | Left:
    a, b, _, _ = tensors
    # A single term gains nothing from tensor cores. Rotary embeddings form their angles so, and need all of FP32.
    if a.ndim == 0 or _is_under_two(a.shape[-1]):
        return Left.ALWAYS
    return _Product(tensors, native, _keywords(origin, native, a.ndim > 2 and b.ndim > 2), linear, factors)


def product_or_left(origin: Origin, native: Native, a: Any, b: Any) -> Any:
    made = offer(origin, native, (a, b, None, None))
    return made if isinstance(made, Left) else made.make(())[0]


def _is_under_two(size: Any) -> bool:
    return (size if type(size) is int else internals.likely_size(size)) < 2


def would_take(origin: Origin, native: Native, like: Any, a: Shape, b: Shape) -> bool:
    """As `offer` would answer, for operands that are yet to be made, in the type and place of `like`."""
    if _is_under_two(a[-1]):
        return False
    options, keywords = sited_options(snapshot(), Keywords(*_keywords(origin, native, len(a) > 2)))
    try:
        outlines = TORCH.outline_like(like, a), TORCH.outline_like(like, b)
        return native.takes(prospect_for(*outlines, None, None, None, False, None, options), keywords)
    except BadTypeError:
        return False
