"""The two answers to a caught call: a function of ours that runs it, or `PassedOn`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..policies.op_names import Op
from ..precisions import TRAITS, Precision
from ..runtime.recording.recorders import RecordedCall
from ..runtime.routes import Route


@dataclasses.dataclass(frozen=True, eq=False)
class PassedOn:
    """The library's own function runs the call."""

    cause: str
    op: Op = None  # if it is not the caller's
    is_product: bool = True
    # If the call was decided: what a recording says of it, with the precision that the library runs it in.
    decided: RecordedCall | None = None


class Taken(functools.partial[Any]):
    """A function of ours that runs a call, and the answer if it lacks memory: None where the error has to stand."""

    without_memory: Callable[[], PassedOn | None]

    @classmethod
    def of(cls, run: Callable[[Any], Any], without_memory: Callable[[], PassedOn | None]) -> "Taken":
        taken = cls(run)
        taken.without_memory = without_memory
        return taken


# The function takes the call as its operation describes it. It returns the result, or `PassedOn` if it gives up.
Verdict: TypeAlias = PassedOn | Callable[[Any], Any]

# This one is never remembered, so it may rest on anything.
UNSUPPORTED = PassedOn("only the library knows these arguments")
INTEGERS = PassedOn("integers are not ours to multiply")
NO_GAIN = PassedOn("we would gain no time")
NO_MEMORY = "there was no memory for its conversions"
_TF32_IS_ON = "the program has switched TF32 on"


class Native(NamedTuple):
    """How the library itself would run a product."""

    precision: Precision
    dtype: Any  # of the result, as the library spells it
    by_autocast: bool = False


def passed_on(route: Route, native: Native, op: Op = None) -> PassedOn:
    """For a product that has been decided, and that we have no reason to run ourselves."""
    decision, chooser = route.decision, route.executor.chooser
    if native.precision is Precision.TF32_F32 and chooser.is_accurate:
        cause = _TF32_IS_ON
    elif decision.precision is not native.precision or decision.source == "shape":
        cause = NO_GAIN.cause
    else:
        cause = chooser.choose(route.rows)[0].because
    return left_to(native, cause, op, route.recorded_call())


def for_lack_of_memory(routes: Sequence[Route], native: Native, op: Op = None) -> PassedOn | None:
    """None if the library's own product is less accurate than was asked for."""
    for route in routes:
        chooser = route.executor.chooser
        if (tolerance := chooser.request.tolerance) is not None:
            if chooser.estimates.model(native.precision).expected_error(None) > tolerance:
                return None
        elif route.insists and TRAITS[native.precision].accuracy < TRAITS[route.decision.precision].accuracy:
            return None
    return left_to(native, NO_MEMORY, op, routes[-1].recorded_call())


def left_to(native: Native, cause: str, op: Op, decided: RecordedCall | None) -> PassedOn:
    """`decided` is what a recording would say if we ran the call. It may be None where nobody is watching."""
    return PassedOn(cause, op, decided=decided and as_run_in(native.precision, decided, cause))


def as_run_in(precision: Precision, call: RecordedCall, cause: str) -> RecordedCall:
    assert call.decision is not None
    if call.decision.precision is precision:
        return call
    reason = f"{precision} because {cause}."
    decision = dataclasses.replace(call.decision, precision=precision, source="shape", reason=reason)
    return dataclasses.replace(call, decision=decision)
