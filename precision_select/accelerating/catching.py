"""The one path of a caught call, in any library: describe it, decide, run ours or the original, record.

A tiny product takes a library some 20 microseconds, and between a model's kernels Python runs cold. So a verdict is
remembered, and a repeated call finds it after one look at the settings and one at its arguments.
"""

import contextlib
import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from logging import DEBUG
from types import FrameType
from typing import Any, TypeAlias

from ..arrays.base import Library
from ..caches import KIB, Cache, cached, charge
from ..errors import BadIndexError, BadTypeError, MismatchError
from ..policies.choosing import Timing
from ..policies.op_names import Op, Site
from ..policies.request import Baseline
from ..runtime.recording.observers import is_logged, observe, observers, timing_of_call
from ..runtime.recording.recorders import RecordedCall, recorders, timed
from ..runtime.routes import BackOff
from ..runtime.saved_contexts import recomputations
from ..runtime.settings.options import Keywords, Options, resolve
from ..runtime.settings.sites import calling_site
from ..runtime.settings.snapshots import Snapshot, is_silent_now, snapshot
from .active_blocks import NOWHERE, ActiveBlock, Origin, current_block
from .measuring import WholeCall
from .patches import Patches, Replacement, Replacements
from .verdicts import INTEGERS, UNSUPPORTED, PassedOn, Proposal, Taken, Verdict
from .witnesses import awaiting_first, witnesses

Function: TypeAlias = Callable[..., Any]
# From a call's positional and keyword arguments, all that its verdict may rest on. It is None if that cannot be told,
# and may be INTEGERS where no recording is open, which saves looking further.
KeyOf: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]

# What we would raise for these arguments, the library raises in its own words.
_REFUSALS = BadTypeError, MismatchError, BadIndexError
_NOT_TIMED = "this kind of work has no timing yet, and none can be made now"

_known = Cache(3 * KIB)
_recently_known = _known.get  # it sees only the newer generation, but is faster
# It is found under a call's key where patterns name sites. The verdict is then under that key and the site.
_BY_SITE: Any = object()


@dataclass(frozen=True, eq=False)
class Caller:
    """All that is known of a caught call but its arguments."""

    original: Function
    op: Op  # its module's path, or its site if a pattern may name that
    origin: Origin
    fast: bool
    settings: Snapshot
    options: Options  # for that op, and no keywords
    is_watched: bool  # a recording or a log wants its decision, even if it is passed on

    def baseline(self, is_layer: bool = False, asks_for_fp32: bool = False, by_autocast: bool = False) -> Baseline:
        """What it gets where no override applies. `is_layer` says that it is one of a named model."""
        if asks_for_fp32:
            return Baseline.FP32
        if self.fast:
            return Baseline.FAST
        return Baseline.CLASS if is_layer else Baseline.AUTOCAST if by_autocast else Baseline.ACCURATE


@dataclass(frozen=True, eq=False)
class Operation:
    """A function that blocks catch."""

    places: Sequence[str]  # where programs find it, such as "torch:Tensor.mm"
    # It has the original's parameters, as far as we know them. It returns the call in our terms, or `PassedOn`.
    describe: Function
    decide: Callable[[Caller, Any], Verdict]
    key_of: KeyOf | None = None  # if it is not the library's
    is_recorded: bool = True  # false if the original calls another caught function, which a recording then sees
    # From the positional arguments alone, whether it could gain nothing unless an override says otherwise.
    is_negligible: Callable[[tuple[Any, ...]], bool] | None = None
    is_layer: bool = False  # whatever its operands are
    condition: Callable[[Any], None] | None = None  # see `WholeCall`


class Catcher(ABC):
    """What that path has to know of one library."""

    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    # For a library with modules. It takes the block, the calling frame, and the operands that may be weights.
    origin: Callable[[ActiveBlock, FrameType, Sequence[Any]], Origin] | None = None
    # For a library with checkpoints: a quick test for whether a call may be within one, and so needs `journaled`.
    may_be_checkpointed: Callable[[], bool] | None = None

    def __init__(self, name: str, arrays: Library, operations: Sequence[Operation]) -> None:
        self.arrays = arrays
        self._operations = {place: operation for operation in operations for place in operation.places}
        self._replacements = Replacements(name, self._operations, self.replacement)

    def install(self, patches: Patches) -> None:
        self._replacements.put(patches)

    def replacement(self, original: Function, place: str) -> Any:
        return Replacement.of(original, place, catching(original, self._operations[place], self))

    @staticmethod
    @abstractmethod
    def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable: ...

    @staticmethod
    @abstractmethod
    def layouts_of(arguments: Sequence[Any]) -> Hashable:
        """What else the time of a call with a key may rest on. None if its arrays have no such layouts."""

    @abstractmethod
    def operands(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Sequence[Any], int | None]:
        """The arrays that a recording lists for a call that is passed on, and the device that runs it."""

    def diversion(
        self, original: Function, block: ActiveBlock, frame: FrameType, given: Sequence[Any]
    ) -> Function | None:
        """The function to call instead, if the library's own rules give this call to someone else first."""
        return None

    def journaled(self, kind: Hashable, tensors: Sequence[Any], verdict: Verdict) -> Verdict:
        """The verdict to follow, so that a recomputation of this call goes the way that its forward pass did."""
        return verdict

    def withdraw(self, verdict: Verdict) -> bool:
        """After a verdict has failed halfway, whether the original can still run in its place."""
        return True

    def is_tracing(self) -> bool:
        """Whether calls are only noted down, to be run later."""
        return False


def catching(original: Function, operation: Operation, catcher: Catcher) -> Function:
    """The function that takes the original's place."""
    key_of, describe, is_negligible = operation.key_of or catcher.key_of, operation.describe, operation.is_negligible
    origin_of, may_be_checkpointed = catcher.origin, catcher.may_be_checkpointed

    def caught(*arguments: Any, **keywords: Any) -> Any:
        if awaiting_first:
            for witness in awaiting_first[:]:
                witness.see_first(None if catcher.is_tracing() else catcher.operands(arguments, keywords)[0])
        is_watched = True if recorders or observers else is_logged(DEBUG)
        if is_negligible and not (is_watched or recomputations) and is_silent_now() and is_negligible(arguments):
            return original(*arguments, **keywords)
        if (of_arguments := key_of(arguments, keywords)) is INTEGERS or not (block := current_block()):
            return original(*arguments, **keywords)
        origin = origin_of(block, sys._getframe(1), () if operation.is_layer else arguments) if origin_of else None
        key: Any = caught, origin, block.fast, (settings := snapshot()), is_watched, of_arguments
        if (known := _recently_known(key) or _known[key]) is _BY_SITE:
            known = _known[key, calling_site(2)]
        is_checkpointed = may_be_checkpointed and may_be_checkpointed()
        if known and known.is_quietly_passed_on and not is_checkpointed:
            return original(*arguments, **keywords)

        if known is None:
            if instead := catcher.diversion(original, block, sys._getframe(1), (*arguments, *keywords.values())):
                return instead(*arguments, **keywords)
            caller = _caller(original, origin or NOWHERE, block, settings, is_watched)
            known = _Known(operation, catcher, caller, _verdict(operation, caller, arguments, keywords))
            if of_arguments is not None and known.verdict is not UNSUPPORTED:
                known.remember(key, calling_site(2) if isinstance(known.caller.op, Site) and not block.node else None)
        verdict = known.verdict
        if known.may_vary and not block.terms.only_watches:
            verdict = known.verdict_now(arguments, keywords)
        if is_checkpointed:
            kind = caught, origin and origin.op, block.fast, settings
            verdict = catcher.journaled(kind, catcher.operands(arguments, keywords)[0], verdict)
        if type(verdict) is not PassedOn:
            for witness in witnesses:
                if block.terms.only_watches:
                    return witness.instead(original, describe(*arguments, **keywords), arguments, keywords)
                witness.see_taken()
            try:
                call = describe(*arguments, **keywords)
                if type(verdict := call if type(call) is PassedOn else verdict(call)) is not PassedOn:
                    return verdict  # the result
            except _REFUSALS:
                verdict = UNSUPPORTED
            except catcher.memory_errors:
                # The original runs after this clause, whose traceback keeps our temporaries alive.
                if not catcher.withdraw(verdict) or (verdict := known.without_memory()) is None:
                    raise
        if known.caller.is_watched and not catcher.is_tracing():
            return known.run_watched(verdict, functools.partial(original, *arguments, **keywords))
        return original(*arguments, **keywords)

    return functools.update_wrapper(caught, original, updated=())


def _verdict(operation: Operation, caller: Caller, arguments: Sequence[Any], keywords: Any) -> Verdict:
    if _accepts(operation.describe, len(arguments), tuple(keywords)):
        with contextlib.suppress(*_REFUSALS):
            if type(call := operation.describe(*arguments, **keywords)) is not PassedOn:
                return operation.decide(caller, call)
    return UNSUPPORTED


class _Known:
    """A caught call that has been decided."""

    _recorded: RecordedCall | None = None
    _lacking_memory: tuple[BackOff, PassedOn] | None = None
    _is_remembered = False

    def __init__(self, operation: Operation, catcher: Catcher, caller: Caller, verdict: Verdict) -> None:
        self._operation, self._catcher, self.caller, self.verdict = operation, catcher, caller, verdict
        self.is_quietly_passed_on = type(verdict) is PassedOn and not caller.is_watched
        self._proposal = verdict.proposal if type(verdict) is Taken else None
        self.may_vary = self._proposal is not None  # then each call has to ask `verdict_now`
        self._by_layouts: dict[Hashable, Verdict] = {}

    def remember(self, key: Hashable, site: Site | None) -> None:
        if site:
            _known[key], key = _BY_SITE, (key, site)
        _known[key], self._is_remembered = self, True

    def verdict_now(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Verdict:
        if self._lacking_memory and self._lacking_memory[0].skips():
            return self._lacking_memory[1]
        if (proposal := self._proposal) is None:
            return self.verdict
        given = (*arguments, *keywords.values()) if keywords else arguments
        if (key := self._catcher.layouts_of(given) if self._is_remembered else ()) is None:
            return UNSUPPORTED
        if (verdict := self._by_layouts.get(key)) is None:
            if (timing := self._whole_call().timing(proposal, arguments, keywords)) is None:
                is_ours = proposal.is_likely and proposal.timings.is_spent
                return self.verdict if is_ours else proposal.otherwise(_NOT_TIMED)
            charge(KIB)
            verdict = self._by_layouts[key] = self._by_timing(proposal, timing)
        return verdict

    def _whole_call(self) -> WholeCall:
        operation, caller = self._operation, replace(self.caller, is_watched=False)

        def ours_for(*arguments: Any, **keywords: Any) -> Callable[[], Any] | None:
            if isinstance(verdict := _verdict(operation, caller, arguments, keywords), PassedOn):
                return None
            return lambda: verdict(operation.describe(*arguments, **keywords))

        name = operation.places[0].replace(":", ".")
        return WholeCall(name, self._catcher.arrays, caller.original, ours_for, caller.settings, operation.condition)

    def _by_timing(self, proposal: Proposal, timing: Timing) -> Verdict:
        verdict = self.verdict if timing.winner else proposal.otherwise(str(timing))
        if isinstance(verdict, PassedOn):
            return replace(verdict, timing=timing)
        return functools.partial(_as_timed, timing, verdict) if self.caller.is_watched else verdict

    def without_memory(self) -> PassedOn | None:
        """None where the error has to stand."""
        if type(self.verdict) is not Taken or (theirs := self.verdict.without_memory()) is None:
            return None
        self._lacking_memory, self.may_vary = (BackOff(theirs.cause), theirs), True
        return theirs

    def run_watched(self, verdict: PassedOn, run: functools.partial[Any]) -> Any:
        """Tell the log and the recordings. `run` is the original, with the call's arguments."""
        op, decided, prints = verdict.op or self.caller.op, verdict.decided, self.caller.options.prints
        if decided and decided.decision and (prints or observers or is_logged(DEBUG)):
            observe(op, decided.decision, None, prints)
        if not (recorders and self._operation.is_recorded):
            return run()
        # Only the library's own key is sure to hold every shape.
        if (call := self._recorded) is None or self._operation.key_of:
            call = _recorded(verdict, *self._catcher.operands(run.args, run.keywords))
            self._recorded = call if verdict is self.verdict else None
        if call and verdict.timing:
            return _as_timed(verdict.timing, timed, op, self._catcher.arrays, call, run)
        return timed(op, self._catcher.arrays, call, run) if call else run()


def _as_timed(timing: Timing, function: Function, *arguments: Any) -> Any:
    """Call it so that a recording or a log can say what was measured."""
    token = timing_of_call.set(timing)
    try:
        return function(*arguments)
    finally:
        timing_of_call.reset(token)


def _caller(original: Function, origin: Origin, block: ActiveBlock, settings: Snapshot, is_watched: bool) -> Caller:
    op, unnamed = origin.op, resolve(settings, Keywords())
    # A path that `run` has found leaves the product its site.
    if not block.node and not (op and origin.in_model) and (unnamed.needs_site or (op and is_watched)):
        op = calling_site()._replace(path=str(op) if op else None)
    options = resolve(settings, Keywords(op, component=origin.component))
    return Caller(original, op, origin, block.fast, settings, options, is_watched or options.prints)


@cached()
def _accepts(describe: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether it knows this way of calling. All others are passed on."""
    try:
        inspect.signature(describe).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _recorded(verdict: PassedOn, arrays: Sequence[Any], device: int | None) -> RecordedCall | None:
    shapes, dtypes = [tuple(x.shape) for x in arrays], [str(x.dtype).rpartition(".")[2] for x in arrays]
    if verdict is UNSUPPORTED and any(name.startswith(("int", "uint", "bool")) for name in dtypes[:2]):
        verdict = INTEGERS
    call = verdict.decided or RecordedCall()
    return (
        replace(
            call, shapes=shapes, dtypes=dtypes, device=device, passed_on=verdict.cause, is_product=verdict.is_product
        )
        if arrays
        else None
    )
