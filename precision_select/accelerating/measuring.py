"""Timing a whole caught call both ways, the library's and ours, on data of our own with the call's layouts."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..arrays import library_of
from ..arrays.base import Layout, Library
from ..arrays.stand_ins import part_of, span, stand_ins
from ..policies.choosing import Timing, rounded
from ..policies.timings import PART_BYTES, PART_US, Contestant
from ..runtime.saved_contexts import start_over
from ..runtime.settings.snapshots import Snapshot
from .verdicts import Proposal

LIBRARY, OURS = "the library", "ours"
_FACTORED_US = 50_000
# A program's backward pass runs on autograd's thread, where the host takes about twice as long as in our timing.
_IN_BACKWARD = 2


def flattened(arguments: Sequence[Any]) -> Iterator[Any]:
    """With the items of each tuple or list in its place, as `einsum` gets its arrays so."""
    for argument in arguments:
        yield from argument if type(argument) in (tuple, list) else (argument,)


class WholeCall(NamedTuple):
    """What timing needs to know of a caught function."""

    name: str
    library: Library
    original: Callable[..., Any]
    # It takes the original's arguments, and gives our way to run that call, or None if we would leave it alone.
    ours_for: Callable[..., Callable[[], Any] | None]
    settings: Snapshot
    # For a factorization: it makes a matrix of normal values fit to be factored, in place.
    condition: Callable[[Any], None] | None

    def timing(self, proposal: Proposal, arguments: Sequence[Any], keywords: dict[str, Any]) -> Timing | None:
        """None if there is none, and none can be made now."""
        given = {id(x): x for x in flattened((*arguments, *keywords.values())) if library_of(x) is self.library}
        layouts, starts = zip(*map(self.library.layout, given.values()), strict=True)
        texts = {
            key: _text_of(x, starts.index(start) < place)
            for place, (key, x, start) in enumerate(zip(given, layouts, starts, strict=True))
        }
        shown = [_replaced(x, texts, _constant) for x in arguments]
        shown += [f"{name}={_replaced(x, texts, _constant)}" for name, x in sorted(keywords.items())]
        kind = f"{self.name}({', '.join(map(str, shown))}): {proposal.name}"

        def contestants() -> dict[str, Contestant]:
            # A factorization gains only when it is large, so its part is as large as the time for one kind allows.
            most_us, most_bytes = (_FACTORED_US, math.inf) if self.condition else (PART_US, PART_BYTES)
            part = part_of(layouts, most_us / proposal.library_us, most_bytes)
            arrays = stand_ins(self.library, part, starts, proposal.timings.device)
            if self.condition:
                for array in arrays:
                    self.condition(self.library.plain(array))
            own = dict(zip(given, arrays, strict=True))
            positional = [_replaced(x, own) for x in arguments]
            named = {name: _replaced(x, own) for name, x in keywords.items()}
            start_over(self.settings)
            ways = {
                LIBRARY: functools.partial(self.original, *positional, **named),
                OURS: self.ours_for(*positional, **named),
            }
            trained = arrays if proposal.has_own_gradients else []
            return {name: Contestant(self.library.with_backward(work, trained)) for name, work in ways.items() if work}

        # A factorization waits for the GPU, so its time on the host says nothing.
        is_trained = not self.condition and any(layout.requires_grad for layout in layouts)
        return proposal.timings.measured(kind, self.library, contestants, _IN_BACKWARD if is_trained else 1)


def _replaced(value: Any, by_id: dict[int, Any], other: Callable[[Any], Any] = lambda value: value) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, by_id, other) for item in value)
    return by_id[id(value)] if id(value) in by_id else other(value)


def _constant(value: Any) -> Any:
    """A factor's value does not matter, unless it is 0 or 1."""
    return "number" if isinstance(value, float) and value not in (0, 1) else value


def _text_of(layout: Layout, shares_memory: bool) -> str:
    """Such as "float32 1024x4096 by 10 odd": rounded sizes, the axes from the outermost in memory, and remarks."""
    axes = [axis for axis, size in enumerate(layout.shape) if size > 1 and layout.strides[axis]]
    order = sorted(axes, key=lambda axis: -abs(layout.strides[axis]))
    steps = [abs(layout.strides[axis]) for axis in order]
    remarks = {
        f"by {''.join(map(str, order))}": order != axes,
        "spaced": min(steps, default=1) > 1,
        "gaps": span(layout) - layout.offset > math.prod(layout.shape[axis] for axis in axes),
        "repeated": len(axes) < sum(size > 1 for size in layout.shape),
        "reversed": min(layout.strides, default=0) < 0,
        "odd": bool(layout.offset) or any(step * layout.dtype.itemsize % 16 for step in steps[:-1]),
        "conjugate": layout.is_conjugate,
        "shared": shares_memory,
        "trained": layout.requires_grad,
    }
    sizes = "x".join(str(rounded(size)) for size in layout.shape)
    return " ".join([layout.dtype.name, sizes, *(remark for remark, holds in remarks.items() if holds)])
