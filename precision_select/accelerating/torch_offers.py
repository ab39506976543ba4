"""A handler's answers, and how a product that was taken once is repeated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH
from ..cuda.views import Slot
from ..errors import BadTypeError, MismatchError
from ..policies.op_names import Site
from ..precisions import TRAITS
from ..runtime.route_building import Prospect
from ..runtime.settings import Snapshot, snapshot
from ..torch.products import multiply, run
from ..torch.sharing import Watched, claim
from .consents import Origin
from .leaving import Left
from .torch_taking import Native, is_under_two, keywords_for

_SLOTS = len(Slot)
_SINGLE_TERM = Left("each sum has a single term", lasts=True)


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
            is_taken = self.native.takes(prospect, keywords)
            lasts = _is_lasting(prospect, keywords)
            if not is_taken:
                verdict = self.native.left(prospect, keywords[0], lasts)
            elif lasts and (places := places_among(given, self.tensors)) and self._is_plain():
                verdict = _RepeatedProduct(self, prospect, places)
            return is_taken

        try:
            result = multiply((*self.tensors, None, *self.factors), self.linear, self.keywords, snapshot(), takes)
        except (BadTypeError, MismatchError):
            return Left.NOW, Left.NOW
        if result is NotImplemented:
            result = verdict if isinstance(verdict, Left) else Left.NOW
        return result, verdict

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
    if a.ndim == 0 or is_under_two(a.shape[-1]):
        return _SINGLE_TERM
    return _Product(tensors, native, keywords_for(origin, native, a.ndim > 2 and b.ndim > 2), linear, factors)


def product_or_left(origin: Origin, native: Native, a: Any, b: Any) -> Any:
    made = offer(origin, native, (a, b, None, None))
    return made if isinstance(made, Left) else made.make(())[0]
