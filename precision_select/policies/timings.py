"""Timing the ways to run a kind of work on the user's card, once, and remembering the result."""

import contextlib
import contextvars
import functools
import logging
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from ..arrays.base import Library, Result
from ..device.bound_plans import DoubtedError
from ..device.resources import resources_of
from ..device.waiting import note_wait, tell_a_terminal_once
from ..dtypes import F32
from ..errors import UnavailableError
from ..hardware.calibration import Calibration, WayTimes
from ..hardware.devices import inventory
from .choosing import MEASURED_GAIN, Timing, fastest

Work: TypeAlias = Callable[[], object]


class Contestant(NamedTuple):
    work: Work
    least_us: float = 0  # by a generous estimate. It is not even compiled if the first way is faster than that.


Prepare: TypeAlias = Callable[[], Mapping[str, Contestant]]

# A product is timed on a part that takes the library about so long, and whose arrays have at most so many bytes.
PART_US, PART_BYTES = 8000, 2**29
_BUDGET_US, _BUDGET_CALLS = 150_000, 5  # for one kind, whichever is more
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_US = 3, 25, 4000
_MOST_SPREAD, _JITTER_US = 1.2, 10  # between the quartiles of one way's times
_BUSY_US = 500  # a trivial operation takes this long only where the card is taking turns with another process
_MOST_KINDS = 2000  # for one process to time; after that the estimates decide

# True while our own data is being timed. No recording or log sees those products.
is_timing: ContextVar[bool] = ContextVar("precision_select_is_timing", default=False)
_one_at_a_time = threading.RLock()
_logger = logging.getLogger("precision_select")


class Timings:
    """Those of one device."""

    count = 0  # of the kinds that this process has come to time, on any device

    def __init__(self, calibration: Calibration, device: int) -> None:
        self._calibration, self.device = calibration, device

    def stored(self, kind: str) -> Timing | None:
        times = self._calibration.timings.get(kind)
        return None if times is None else Timing(times)

    def measured(self, kind: str, library: Library, prepare: Prepare, host_weight: float = 1) -> Timing | None:
        """The stored timing, or a new one of the ways that `prepare` makes. None while a graph is captured.

        A way takes at least `host_weight` times as long as the host spends on it.
        """
        if (timing := self.stored(kind)) or self.is_spent or resources_of(self.device).is_capturing(library):
            return timing
        run_race = functools.partial(self._race, library, prepare, host_weight)
        if is_timing.get():  # it is a step of other work that is being timed
            self._measure(kind, run_race)
            return self.stored(kind)
        device = resources_of(self.device)
        with _one_at_a_time, device.made_current():
            # The program's own work must neither count nor disturb.
            device.cuda.runtime.streamSynchronize(library.stream(self.device))
            began, pooled = time.time(), library.pooled_bytes(self.device)
            self._measure(kind, lambda: library.apart(lambda: _in_new_context(run_race), self.device))
            # The program's arrays would be cut out of our blocks, and the rests could keep it from fitting.
            if library.pooled_bytes(self.device) > pooled:
                with contextlib.suppress(RuntimeError):  # PyTorch may refuse while it fills a graph's pool
                    library.empty_pool()
            note_wait(began)
        return self.stored(kind)

    @property
    def is_spent(self) -> bool:
        return Timings.count >= _MOST_KINDS

    def _measure(self, kind: str, run_race: Callable[[], tuple[WayTimes, bool]]) -> None:
        calibration = self._calibration
        Timings.count += 1
        calibration.refresh()
        if kind in calibration.timings:
            return
        tell_a_terminal_once("timing products on this GPU; the results are kept for later runs")
        try:
            times, is_steady = run_race()
        except Exception as error:  # mostly a lack of memory. Whatever it is, the program's own call can still run.
            _logger.debug("could not time %s: %r", kind, error)
            times, is_steady = {}, False
        if not is_steady:
            calibration.timings[kind] = times
            return
        try:
            calibration.keep(kind, times)
        except OSError as error:
            tell_a_terminal_once(f"timings last only for this process: {calibration.path}: {error.strerror or error}")

    def _race(self, library: Library, prepare: Prepare, host_weight: float) -> tuple[WayTimes, bool]:
        contestants, runtime = prepare(), resources_of(self.device).cuda.runtime
        word, stream = library.empty((1,), F32, self.device), library.stream(self.device)
        return race(
            contestants,
            lambda: runtime.memsetAsync(library.address(word), 0, F32.itemsize, stream),
            functools.partial(_microseconds, functools.partial(runtime.streamSynchronize, stream), host_weight),
        )


@functools.cache
def timings_of(calibration: Calibration, device: int) -> Timings | None:
    """None where nothing of ours can run."""
    return Timings(calibration, device) if inventory().can_run else None


def race(contestants: Mapping[str, Contestant], trivial: Work, clock: Callable[[Work], float]) -> tuple[WayTimes, bool]:
    """Each way's median time, and whether the rounds agree. The ways take turns, so that clocks treat all alike."""
    (first, (work, _)), *others = contestants.items()
    clock(work)  # a first run compiles, plans and allocates
    found = {first: [clock(work)]}
    for name, (work, least_us) in others:
        with contextlib.suppress(UnavailableError, DoubtedError):
            if least_us < found[first][0]:
                clock(work)
                found[name] = [clock(work)]
    delays = [clock(trivial) for _ in range(_LEAST_ROUNDS)]
    each_round, is_steady = sum(times[0] for times in found.values()), True
    affordable = max(_BUDGET_US, _BUDGET_CALLS * found[first][0]) // each_round - 1
    for rounds in range(2, int(min(affordable, _MOST_ROUNDS)) + 1):
        for name, times in found.items():
            times.append(clock(contestants[name].work))
        delays.append(clock(trivial))
        is_steady = _agree(found)
        if is_steady and rounds >= _LEAST_ROUNDS and (rounds * each_round >= _ENOUGH_US or len(found) == 1):
            break
    is_steady = is_steady and statistics.median(delays) < _BUSY_US
    # Other work can only add time, so among disturbed runs the least is the truest.
    typical = statistics.median if is_steady else min
    return {name: round(typical(times), 1) for name, times in found.items()}, is_steady


def _agree(found: Mapping[str, list[float]]) -> bool:
    """Whether each way's times are close together, or all rounds have the same winner."""
    quartiles = (statistics.quantiles(times, method="inclusive") for times in found.values())
    if all(upper <= _MOST_SPREAD * lower + _JITTER_US for lower, _, upper in quartiles):
        return True
    rounds = (dict(zip(found, times, strict=True)) for times in zip(*found.values(), strict=True))
    return len(found) > 1 and len({fastest(times, MEASURED_GAIN) for times in rounds}) == 1


def _microseconds(wait: Work, host_weight: float, work: Work) -> float:
    """From an idle card until the result is there, so the host's time counts too."""
    wait()
    start = time.perf_counter()
    work()
    on_host = time.perf_counter() - start
    wait()
    return 1e6 * max(time.perf_counter() - start, host_weight * on_host, 1e-7)


def _in_new_context(function: Callable[[], Result]) -> Result:
    context = contextvars.Context()
    context.run(is_timing.set, True)
    return context.run(function)
