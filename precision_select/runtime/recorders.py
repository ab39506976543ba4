"""Counting and timing products for `ps.record`."""

import operator
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..arrays.base import Library
from ..policies.op_names import Op
from ..policies.problem import Decision, Problem
from ..specs import Shape
from .options import Options
from .settings import Snapshot, parse_settings, snapshot_if_set
from .sites import calling_site
from .stopwatches import Stopwatch, stopwatch_of

# Past this many rows new shapes share one, and past twice as many so do new names.
_EXACT_ROWS = 10_000
_MEASURES = operator.attrgetter("measures")


class Basis(NamedTuple):
    """What it takes to decide a product again, under another rule."""

    problem: Problem
    options: Options
    rows: int
    is_fixed: bool = False  # by the call, or by a prepared weight
    is_attention: bool = False


class Kind:
    """All that a row says but the name and the figures."""

    def __init__(
        self,
        shapes: Sequence[Shape] | None,
        dtypes: Sequence[str],
        device: int | None,
        decision: Decision | None,
        basis: Basis | None,
        passed_on: str | None = None,
    ) -> None:
        self.shapes, self.dtypes, self.device = shapes, dtypes, device
        self.decision, self.basis, self.passed_on = decision, basis, passed_on
        # A string, as it remembers its hash.
        self.key = repr((shapes, dtypes, device, decision and (decision.precision, decision.source, decision.gpu)))
        self.key += passed_on or ""

    def of_any_shape(self) -> "Kind":
        return Kind(None, self.dtypes, self.device, self.decision, None, self.passed_on)


class Tally:
    def __init__(self, name: Op, kind: Kind) -> None:
        self.name, self.kind = name, kind
        self.calls = self.timed_calls = 0
        self.error: float | None = None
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

    def count(self, name: Op, kind: Kind, settings: Snapshot | None) -> Tally:
        if settings and settings != self._settings:
            self.note_patterns(settings)
        tally = self.tallies.get((name, kind.key)) or self._new_tally(name, kind)
        tally.calls += 1
        return tally

    def note_patterns(self, settings: Snapshot) -> None:
        parsed, self._settings = parse_settings(settings), settings
        rules = (rule for override in (parsed.env, *parsed.context) for rule in override.rules)
        self.patterns.update(dict.fromkeys(rule.pattern for rule in rules if rule.pattern))

    def _new_tally(self, name: Op, kind: Kind) -> Tally:
        if len(self.tallies) >= _EXACT_ROWS:
            kind = kind.of_any_shape()
        if len(self.tallies) >= 2 * _EXACT_ROWS and (name, kind.key) not in self.tallies:
            name = None
        return self.tallies.setdefault((name, kind.key), Tally(name, kind))


# Each is told of the calls of every thread.
recorders: list[Recorder] = []
# A forked child has no use for its parent's, and could not read their events.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recorders.clear)

# A stopwatch, its lap and the stream; or on the host only the time.
Started: TypeAlias = tuple[Stopwatch | None, Any, int]


def start(library: Library, device: int | None) -> Started:
    if device is None or (stopwatch := stopwatch_of(device)) is None:
        return None, device is None and time.perf_counter(), 0
    return stopwatch, stopwatch.start(stream := library.stream(device)), stream


def stop(started: Started, name: Op, kind: Kind) -> list[Tally]:
    stopwatch, lap, stream = started
    settings, tallies = snapshot_if_set(), []
    for recorder in recorders[:]:
        tallies.append(recorder.count(name, kind, settings))
    if stopwatch and lap:
        stopwatch.stop(lap, stream, tallies)
    elif lap:
        for tally in tallies:
            tally.add_time(1e6 * (time.perf_counter() - lap))
    return tallies


def timed(op: Op, library: Library, kind: Kind, work: Callable[[], Any]) -> Any:
    name, started = op or calling_site(2), start(library, kind.device)
    result = work()
    stop(started, name, kind)
    return result


def is_measured() -> bool:
    return any(map(_MEASURES, recorders))
