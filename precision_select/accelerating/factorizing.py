"""The path of a caught factorization, in any library: decide, try ours, fall back, record."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..algorithms.registry import stored_method
from ..caches import KIB, Cache
from ..device.resources import resources_of
from ..dtypes import C64, C128, F32, F64, find_dtype, parse_dtype
from ..hardware.devices import inventory
from ..policies.choosing import ESTIMATED_GAIN
from ..policies.decisions import Decision
from ..policies.requirements import strongest
from ..policies.timings import is_timing
from ..precisions import TRAITS, Precision, native_precision
from ..runtime.recording.observers import observe
from ..runtime.recording.recorders import RecordedCall, recorders, start, stop, timed
from ..runtime.requests import situation_of
from ..runtime.routes import BackOff
from ..runtime.saved_contexts import outside_blocks
from ..runtime.settings.options import Options
from ..runtime.settings.sites import calling_site
from ..runtime.settings.snapshots import without_rules
from ..solvers.arithmetic import Arithmetic
from ..solvers.base import Alternatives, Factorization, RejectedError, Times, typical_residual
from ..solvers.inverses import LuSolve
from ..solvers.refinement import RefinedSolve
from ..solvers.routines import Routines
from .catching import Caller, Function, Operation
from .gains import Outlook
from .measuring import flattened
from .verdicts import INTEGERS, PassedOn, Proposal, Taken, Verdict

_LEAST_VALUES = 2**20  # on fewer, no card gains
_LEAST_ROOM = 2**25  # bytes
_NO_GAIN = "ours would gain no time"
_back_offs = Cache(KIB // 2)


class Task(NamedTuple):
    """A library's call in our terms."""

    factorization: Factorization
    arrays: Sequence[Any]
    as_theirs: Function = lambda result: result  # it gives our result the form of the library's


# It takes a task and the library's own call, and gives the result.
Runner: TypeAlias = Callable[[Task, Callable[[], Any]], Any]


class SolverCall(NamedTuple):
    task: Task | None  # None if only the library knows these arguments
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Attempts:
    """Tries our factorizations for one kind of caught call."""

    def __init__(self, name: str, caller: Caller, routines: Routines, task: Task) -> None:
        self.name, self.caller, arrays = name, caller, task.arrays
        dtype = parse_dtype(arrays[0].dtype, "the dtype")
        room = max(_LEAST_ROOM, *(int(task.factorization.room * x.nbytes) for x in arrays))
        self.arithmetic = Arithmetic(
            routines, dtype, routines.device_of(arrays[0]), without_rules(caller.settings), room
        )

    def run_if_faster(self, task: Task, theirs: Callable[[], Any]) -> Any:
        is_faster = task.factorization.kept_times(self.arithmetic).gain > ESTIMATED_GAIN
        return self.run(task, theirs) if is_faster else self.leave(task, theirs)

    def run(self, task: Task, theirs: Callable[[], Any]) -> Any:
        """Our result, or that of `theirs` on the untouched input."""
        arrays, device, site = self.arithmetic.routines.arrays, self.arithmetic.device, calling_site()
        key = site, type(task.factorization), *(tuple(x.shape) for x in task.arrays)
        if device is not None and resources_of(device).is_capturing(arrays):
            return self.leave(task, theirs, "a graph cannot wait for the check of ours")
        if (back_off := _back_offs[key]) and back_off.skips():
            return self.leave(task, theirs, back_off.cause)
        started = start(arrays, device) if recorders else None
        self.arithmetic.means.clear()
        try:
            with outside_blocks():
                result = task.as_theirs(task.factorization.run(self.arithmetic))
                result = task.factorization.settled(self.arithmetic, result)
        # These take in the libraries' own errors for a bad matrix, and for a lack of memory.
        except (RejectedError, ImportError, MemoryError, RuntimeError, ValueError) as error:
            if is_timing.get() and not isinstance(error, RejectedError):  # a passing lack must not be kept as a loss
                raise
            cause = str(error) if isinstance(error, RejectedError) else f"ours met a {type(error).__name__}"
        else:
            if self.caller.is_watched or recorders:
                decision = self._decision(len(task.arrays[0]))
                observe(self.caller.op, decision, None, self.caller.options.prints)
                stop(started, self.caller.op or site, self._recorded(task, decision=decision))
            return result
        _back_offs[key] = BackOff(cause)
        return self.leave(task, theirs, cause)

    def leave(self, task: Task, theirs: Callable[[], Any], cause: str = _NO_GAIN) -> Any:
        if recorders:
            call = self._recorded(task, passed_on=librarys_own(self.name, cause).cause)
            theirs = functools.partial(timed, self.caller.op, self.arithmetic.routines.arrays, call, theirs)
        return task.factorization.settled(self.arithmetic, theirs())

    def _recorded(self, task: Task, **outcome: Any) -> RecordedCall:
        shapes, dtypes = [tuple(x.shape) for x in task.arrays], [self.arithmetic.dtype.name] * len(task.arrays)
        return RecordedCall(shapes, dtypes, self.arithmetic.device, is_product=False, **outcome)

    def _decision(self, terms: int) -> Decision:
        """It names the emulated precision that was used most."""
        dtype, means = self.arithmetic.dtype, self.arithmetic.means.copy()
        means.pop(own := native_precision(dtype), None)
        precision = max(means, key=means.__getitem__, default=own)
        method = stored_method(precision)
        reason = f"{self.name} is rebuilt from our products, with {precision} for large ones, and checked."
        return Decision(
            precision, dtype, self.arithmetic.gpu, typical_residual(dtype, terms), False, "class", reason, method
        )


class Factorizer:
    """It makes a library's operations."""

    def __init__(self, routines: Routines) -> None:
        self._routines = routines

    def operation(
        self, places: Iterable[str], describe: Callable[..., Task | None], least_values: int = _LEAST_VALUES
    ) -> Operation:
        """`describe` has the original's parameters as far as we know them, and gets only matrices that we can take."""
        places = list(places)
        name = places[0].rpartition(":")[2]

        def described(*arguments: Any, **keywords: Any) -> SolverCall:
            arrays, task = [x for x in flattened((*arguments, *keywords.values())) if hasattr(x, "shape")], None
            named = {key: value for key, value in keywords.items() if key != "out" or value is not None}
            with contextlib.suppress(TypeError, AttributeError):  # other parameters, or a list for an array
                task = describe(*arguments, **named) if self._takes(arrays) else None
            return SolverCall(task if task and _has_one_type(task) else None, arguments, keywords)

        decide, is_negligible = functools.partial(self._decide, name), functools.partial(_is_negligible, least_values)
        return Operation(places, described, decide, is_negligible=is_negligible, condition=self._condition)

    def runner(self, attempts: Attempts, task: Task) -> tuple[Runner | None, Times]:
        """What runs our way, and the estimated times. There is no runner if only the library can run this call."""
        return attempts.run, task.factorization.times(attempts.arithmetic)

    def _condition(self, a: Any) -> None:
        """A square matrix becomes positive definite. A tall one gets a mean, so that it needs two passes as most do."""
        if not find_dtype(a.dtype):  # pivots
            a[...] = len(a) // 2
        elif a.ndim == 2 and len(a) == a.shape[1]:
            a /= 4 * math.sqrt(len(a))
            self._routines.fill_diagonal(a, 1)
        else:
            a += 3

    def _takes(self, arrays: Sequence[Any]) -> bool:
        if not (arrays and all(map(self._routines.is_plain, arrays)) and arrays[0].ndim == 2):
            return False
        return all(x.device == arrays[0].device and x.ndim in (1, 2) and 0 not in x.shape for x in arrays)

    def _decide(self, name: str, caller: Caller, call: SolverCall) -> Verdict:
        if call.task is None:
            return librarys_own(name)
        if cause := _switched_off_by(caller.options):
            return librarys_own(name, cause)
        if self._routines.device_of(call.task.arrays[0]) is not None and not inventory().can_run:
            return librarys_own(name, "ours needs CuPy")
        attempts = Attempts(name, caller, self._routines, call.task)
        if attempts.arithmetic.gpu is None:
            return librarys_own(name)
        runner, times = self.runner(attempts, call.task)
        timings = situation_of(caller.options, attempts.arithmetic.device).timings
        outlook = Outlook.of(times.gain)
        if not outlook.is_worth_trying(can_be_timed=bool(timings)):
            return librarys_own(name, _NO_GAIN)
        has_free_signs = call.task.factorization.has_free_signs

        def otherwise(cause: str) -> Verdict:
            """The signs of a shape that we might take must not depend on who runs it."""
            leave = functools.partial(attempts.leave, cause=cause)
            return (
                functools.partial(_run, name, caller.original, leave) if has_free_signs else librarys_own(name, cause)
            )

        if runner is None:
            return otherwise("ours has no gradient")
        is_likely = outlook is Outlook.LIKELY
        proposal = Proposal("rebuilt", timings, times.theirs, is_likely, otherwise) if timings else None
        return Taken.of(functools.partial(_run, name, caller.original, runner), lambda: None, proposal)


def _run(name: str, original: Function, runner: Runner, call: SolverCall) -> Any:
    if call.task is None:
        return librarys_own(name)
    return runner(call.task, functools.partial(original, *call.arguments, **call.keywords))


def _has_one_type(task: Task) -> bool:
    dtype, *others = {find_dtype(x.dtype) for x in task.arrays}
    return not others and dtype is not None and dtype in (F32, F64, *(C64, C128) * task.factorization.takes_complex)


def _is_negligible(least_values: int, arguments: tuple[Any, ...]) -> bool:
    try:
        first = arguments[0][0] if type(arguments[0]) is tuple else arguments[0]
        values = math.prod(first.shape)
        for other in arguments[1:]:
            values += math.prod(getattr(other, "shape", ()))
        return first.ndim != 2 or (type(values) is int and values < least_values)
    except (AttributeError, IndexError, RuntimeError):  # keywords, lists and nested tensors
        return False


def _switched_off_by(options: Options) -> str | None:
    rule = options.rule
    if rule and isinstance(rule.value, Precision) and not TRAITS[rule.value].tensor_cores:
        return str(rule)
    floor = strongest(options.imposed, None if rule and rule.forced else options.built_in)
    return floor.origin if floor and floor.needs_fp32_inputs else None


def is_system(a: Any, b: Any) -> bool:
    """Whether `a` is square, and `b` is a matrix of right-hand sides for it."""
    return a.ndim == b.ndim == 2 and a.shape[0] == a.shape[1] == b.shape[0]


def are_pivots(pivots: Any, factors: Any) -> bool:
    return pivots.shape == (len(factors),) and str(pivots.dtype).removeprefix("torch.") == "int32"


def solving(a: Any, b: Any, factors_transpose: bool = False) -> Task | None:
    """For `solve`, where `b` may be a vector."""
    if not is_system(a, columns := b.reshape(len(b), -1)):
        return None
    by_lu = LuSolve(a.T if factors_transpose else a, columns, is_transposed=factors_transpose)
    return Task(Alternatives(RefinedSolve(a, columns), by_lu), [a, b], lambda x: x if b.ndim == 2 else x[:, 0])


def listed(places: Iterable[str]) -> list[Operation]:
    return [_operation(place) for place in places]


def librarys_own(name: str, cause: str | None = None) -> PassedOn:
    return PassedOn(f"{name} is the library's own{f', as {cause}' if cause else ''}", is_product=False)


def _operation(place: str) -> Operation:
    verdict = librarys_own(place.rpartition(":")[2])

    def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        return () if recorders else INTEGERS

    return Operation([place], lambda *arguments, **keywords: None, lambda caller, call: verdict, key_of)
