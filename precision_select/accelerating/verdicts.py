"""The two answers to a caught call: a function of ours that runs it, or `PassedOn`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..policies.choosing import Timing
from ..policies.decisions import Source
from ..policies.op_names import Op
from ..policies.timings import Timings
from ..precisions import Precision
from ..runtime.recording.recorders import RecordedCall
from ..runtime.routes import NO_MEMORY, Route


@dataclasses.dataclass(frozen=True, eq=False)
class PassedOn:
    """The library's own function runs the call."""

    cause: str
    op: Op = None  # if it is not the caller's
    is_product: bool = True
    # If the call was decided: what a recording says of it, with the precision that the library runs it in.
    decided: RecordedCall | None = None
    timing: Timing | None = None  # which ours has lost


class Proposal(NamedTuple):
    """Ours is proposed only for its speed, so it has to win a timing of the whole call first."""

    name: str  # of what we would run
    timings: Timings
    library_us: float  # by estimate
    is_likely: bool  # the estimates alone would choose ours
    otherwise: Callable[[str], "Verdict"]  # the answer if it loses, from the cause
    has_own_gradients: bool = True  # otherwise they take the same time either way, and are not timed


class Taken(functools.partial[Any]):
    """A function of ours that runs a call, and the answer if it lacks memory: None where the error has to stand."""

    without_memory: Callable[[], PassedOn | None]
    proposal: Proposal | None

    @classmethod
    def of(
        cls, run: Callable[[Any], Any], without_memory: Callable[[], PassedOn | None], proposal: Proposal | None = None
    ) -> "Taken":
        taken = cls(run)
        taken.without_memory, taken.proposal = without_memory, proposal
        return taken

    def through(self, run: Callable[[Any], Any]) -> "Taken":
        """The same verdict, for a function that calls this one."""
        return Taken.of(run, self.without_memory, self.proposal)


# The function takes the call as its operation describes it. It returns the result, or `PassedOn` if it gives up.
Verdict: TypeAlias = PassedOn | Callable[[Any], Any]

# This one is never remembered, so it may rest on anything.
UNSUPPORTED = PassedOn("only the library knows these arguments")
INTEGERS = PassedOn("integers are not ours to multiply")
NO_GAIN = PassedOn("we would gain no time")
_TF32_IS_ON = "the program has switched TF32 on"
_FP16_SUMS_ARE_ON = "the program has switched FP16 accumulation on"


class Native(NamedTuple):
    """How the library itself would run a product."""

    precision: Precision
    dtype: Any  # of the result, as the library spells it
    by_autocast: bool = False
    has_narrow_reductions: bool = False  # where it cuts K, it may add the parts in 16 bits


def passed_on(route: Route, native: Native, op: Op = None) -> PassedOn:
    """For a product that has been decided, and that we have no reason to run ourselves."""
    decision, chooser = route.decision, route.chooser
    if native.precision is Precision.TF32_F32 and chooser.is_accurate:
        cause = _TF32_IS_ON
    elif native.precision is Precision.F16_F16:
        cause = _FP16_SUMS_ARE_ON
    elif decision.precision is not native.precision or decision.source == "shape":
        cause = NO_GAIN.cause
    else:
        cause = chooser.choose(route.rows)[0].because
    return left_to(native, cause, op, route.recorded_call())


def for_lack_of_memory(routes: Sequence[Route], native: Native, op: Op = None) -> PassedOn | None:
    """None if the library's own product is less accurate than was asked for."""
    if not all(route.allows(native.precision, native.has_narrow_reductions) for route in routes):
        return None
    return left_to(native, NO_MEMORY, op, routes[-1].recorded_call())


def left_to(native: Native, cause: str, op: Op, decided: RecordedCall | None, source: Source = "shape") -> PassedOn:
    """`decided` is what a recording would say if we ran the call. It may be None where nobody is watching."""
    return PassedOn(cause, op, decided=decided and decided.as_run_in(native.precision, cause, source))
