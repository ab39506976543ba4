"""The one place where calls are observed: by the logger, PRECISION_SELECT_LOG, and whoever else asks."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ..planning.plan import Plan
from ..policies.op_names import Op
from ..policies.problem import Decision
from ..text import printable


class Observation(NamedTuple):
    op: Op
    decision: Decision
    plan: Plan | None  # None on the host, and where nothing runs


class HasPlan(Protocol):
    @property
    def plan(self) -> Plan | None: ...


_logger = logging.getLogger("precision_select")
_observers: list[Callable[[Observation], None]] = []


@contextlib.contextmanager
def observing(observer: Callable[[Observation], None]) -> Iterator[None]:
    """Within the block, it is told of the calls of every thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def is_observed() -> bool:
    """Whether a call has to be observed again. PRECISION_SELECT_LOG tells of each only once."""
    return bool(_observers) or _logger.isEnabledFor(logging.INFO)


def observe(op: Op, decision: Decision, route: HasPlan | None, prints: bool) -> None:
    if _observers:
        for observer in tuple(_observers):
            observer(Observation(op, decision, route.plan if route else None))
    if _logger.isEnabledFor(logging.INFO):
        announce_once(_log, op, decision.gpu and decision.gpu.name, decision.reason, decision.source)
    if prints:
        announce_once(_print, op, decision.gpu and decision.gpu.name, decision.reason, decision.source)


@functools.lru_cache(maxsize=2**16)
def announce_once(say: Callable[[str], None], op: Op, card: str | None, reason: str, source: str) -> None:
    say(printable(f"{op or 'product'} on {card or 'the host'}: {reason} [{source}]"))


def _log(line: str) -> None:
    _logger.info("%s", line)


def _print(line: str) -> None:
    if sys.stderr is not None:  # or it would go to standard output
        print(f"precision_select: {line}", file=sys.stderr)
