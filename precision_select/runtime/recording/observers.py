"""The one place where calls are observed: by the logger, PRECISION_SELECT_LOG, and whoever else asks."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple, Protocol

from ...caches import cached
from ...device.plans import Plan
from ...policies.choosing import Timing
from ...policies.decisions import Decision
from ...policies.op_names import Op
from ...policies.timings import is_timing
from ...text import printable


class Observation(NamedTuple):
    op: Op
    decision: Decision
    plan: Plan | None  # None on the host, and where nothing runs


class Planned(Protocol):
    @property
    def plan(self) -> Plan | None: ...


_logger = logging.getLogger("precision_select")
# Every call asks these two before it spends time on `observe`.
is_logged = _logger.isEnabledFor
observers: list[Callable[[Observation], None]] = []
# While a caught call runs that somebody is watching: the timing by which it was taken from its library.
timing_of_call: ContextVar[Timing | None] = ContextVar("precision_select_timing_of_call", default=None)


def as_timed(decision: Decision, timing: Timing | None) -> Decision:
    if timing is None:
        return decision
    return replace(decision, reason=f"{decision.reason} For the whole call, {timing}.", _measured_gain=timing.gain)


@contextlib.contextmanager
def observing(observer: Callable[[Observation], None]) -> Iterator[None]:
    """Within the block, the observer is told of the calls of every thread."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def observe(op: Op, decision: Decision, route: Planned | None, prints: bool) -> None:
    """`route` is None where nothing of ours runs."""
    if is_timing.get():
        return
    decision = as_timed(decision, timing_of_call.get())
    for observer in tuple(observers):
        observer(Observation(op, decision, route.plan if route else None))
    card = decision.gpu.name if decision.gpu else None
    if is_logged(logging.DEBUG):
        announce_once(_log, op, card, decision.reason, decision.source)
    if prints:
        announce_once(_print, op, card, decision.reason, decision.source)


@cached()
def announce_once(say: Callable[[str], None], op: Op, card: str | None, reason: str, source: str) -> None:
    say(printable(f"{op or 'product'} on {card or 'the host'}: {reason} [{source}]"))


def _log(line: str) -> None:
    _logger.debug("%s", line)


def _print(line: str) -> None:
    if sys.stderr is not None:  # or it would go to standard output
        print(f"precision_select: {line}", file=sys.stderr)
