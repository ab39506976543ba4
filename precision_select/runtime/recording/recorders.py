"""Counting and timing products for `ps.record`."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...algorithms.attention.problem import AttentionProblem
from ...algorithms.problem import Problem
from ...arrays.base import Library
from ...policies.choosing import Timing
from ...policies.decisions import Decision, Source
from ...policies.op_names import Op
from ...policies.timings import is_timing
from ...precisions import Precision
from ...specs import Shape
from ..settings.options import Options
from ..settings.sites import calling_site
from ..settings.snapshots import Snapshot, parse_settings, snapshot
from .observers import observers, timing_of_call
from .timers import Interval, timer_of

# Past this many rows new shapes share one, and past twice as many so do new names.
_EXACT_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """What a row of a recording says of its calls, apart from their name, count, time and error."""

    shapes: Sequence[Shape] | None = None
    dtypes: Sequence[str] = ()
    device: int | None = None
    decision: Decision | None = None
    passed_on: str | None = None  # the cause, if the library's own function ran them
    # With these, `tune` can decide the product again under another rule.
    problem: Problem | None = None
    options: Options | None = None
    is_fixed: bool = False  # the call or a prepared weight names the precision
    attention: AttentionProblem | None = None  # in place of `problem`
    is_product: bool = True  # false for a convolution or a solver

    @functools.cached_property
    def key(self) -> str:
        """Equal for calls that share a row. It is a string because a string remembers its hash."""
        decided = self.decision and (self.decision.precision, self.decision.source, self.decision.gpu)
        function = self.decision.reason if self.decision and not self.is_product else None
        return repr((self.shapes, self.dtypes, self.device, decided, self.passed_on, function))

    def as_run_in(self, precision: Precision, cause: str, source: Source = "shape") -> "RecordedCall":
        """The same call, where the library ran it in this precision."""
        assert self.decision is not None
        if self.decision.precision is precision:
            return self
        reason = f"{precision} because {cause}."
        return replace(self, decision=replace(self.decision, precision=precision, source=source, reason=reason))

    def of_any_shape(self) -> "RecordedCall":
        return RecordedCall(None, self.dtypes, self.device, self.decision, self.passed_on, is_product=self.is_product)


class Tally:
    """One row of a recording."""

    def __init__(self, name: Op, call: RecordedCall) -> None:
        self.name, self.call = name, call
        self.calls = self.timed_calls = 0
        self.error: float | None = None
        self.timing: Timing | None = None  # by which its calls were taken from their library, or left to it
        self._first_us = self._later_us = 0.0

    def add_time(self, microseconds: float) -> None:
        if self.timed_calls:
            self._later_us += microseconds
        else:
            self._first_us = microseconds
        self.timed_calls += 1

    @property
    def time_us(self) -> float | None:
        """The first call may have loaded kernels, so it counts for no more than the mean of the others."""
        if self.timed_calls <= 1:
            return self._first_us if self.timed_calls else None
        return self._later_us + min(self._first_us, self._later_us / (self.timed_calls - 1))


class Recorder:
    def __init__(self, measures: bool) -> None:
        self.measures = measures
        self.tallies: dict[tuple[Op, str], Tally] = {}
        self.patterns: dict[str, None] = {}  # of the overrides that were in force, in order
        self.prepared: set[Op] = set()  # the ops that weights were prepared for
        self._settings: Snapshot | None = None

    def count(self, name: Op, call: RecordedCall, settings: Snapshot) -> Tally:
        if settings != self._settings:
            self.note_patterns(settings)
        tally = self.tallies.get((name, call.key)) or self._new_tally(name, call)
        tally.calls += 1
        return tally

    def note_patterns(self, settings: Snapshot) -> None:
        parsed, self._settings = parse_settings(settings), settings
        rules = (rule for override in (parsed.env, *parsed.context) for rule in override.rules)
        self.patterns.update(dict.fromkeys(rule.pattern for rule in rules if rule.pattern))

    def _new_tally(self, name: Op, call: RecordedCall) -> Tally:
        if len(self.tallies) >= _EXACT_ROWS:
            call = call.of_any_shape()
        if len(self.tallies) >= 2 * _EXACT_ROWS and (name, call.key) not in self.tallies:
            name = None
        return self.tallies.setdefault((name, call.key), Tally(name, call))


# The open recordings. Each is told of the calls of every thread.
recorders: list[Recorder] = []
# A forked child has no use for its parent's, and could not read their events.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recorders.clear)


def start(library: Library, device: int | None) -> Interval | float | None:
    """Start timing a call: by the clock on the host, and by events on a GPU. None where it cannot be timed."""
    if is_timing.get():
        return None
    if device is None:
        return time.perf_counter()
    return timer.start(library.stream(device)) if (timer := timer_of(device)) else None


def stop(started: Interval | float | None, name: Op, call: RecordedCall) -> list[Tally]:
    """Count the call in each recording, and return its rows."""
    settings, tallies = snapshot(), []
    for recorder in () if is_timing.get() else recorders[:]:
        tallies.append(tally := recorder.count(name, call, settings))
        tally.timing = timing_of_call.get()
    if isinstance(started, Interval):
        started.timer.stop(started, tallies)
    elif started:
        for tally in tallies:
            tally.add_time(1e6 * (time.perf_counter() - started))
    return tallies


def timed(op: Op, library: Library, call: RecordedCall, work: Callable[[], Any]) -> Any:
    name, started = op or calling_site(2), start(library, call.device)
    result = work()
    stop(started, name, call)
    return result


def is_recorded() -> bool:
    """Whether anyone wants to hear of every call. A log is content with the first."""
    return bool(recorders or observers) and not is_timing.get()


def is_measured() -> bool:
    for recorder in recorders:
        if recorder.measures:
            return not is_timing.get()
    return False
