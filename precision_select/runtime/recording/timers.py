"""The GPU's time for each of many calls, without waiting for any."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from ...device.resources import resources_of
from ...hardware.devices import inventory

# Events are read this many at a time, once the last is done. The driver's queue bounds how many can be pending.
_BATCH = 32


class Timed(Protocol):
    def add_time(self, microseconds: float) -> None: ...


class Interval:
    """The two CUDA events around one call. Once they are read, they serve another."""

    stream = 0
    timed: Sequence[Timed] = ()

    def __init__(self, timer: "EventTimer", start: Any, end: Any) -> None:
        self.timer, self.start, self.end, self._events = timer, start.ptr, end.ptr, (start, end)


class EventTimer:
    def __init__(self, index: int) -> None:
        self._device = resources_of(index)
        self._runtime = self._device.cuda.runtime
        self._free: list[Interval] = []
        self._pending: deque[Interval] = deque()
        self._reading = threading.Lock()

    def start(self, stream: int) -> Interval | None:
        """None while a graph is captured, as nothing runs then."""
        if not self._device.is_current():
            with self._device.current():
                return self.start(stream)
        if stream and self._runtime.streamIsCapturing(stream):
            return None
        try:
            interval = self._free.pop()
        except IndexError:
            interval = Interval(self, self._device.cuda.Event(), self._device.cuda.Event())
        interval.stream = stream
        self._runtime.eventRecord(interval.start, stream)
        return interval

    def stop(self, interval: Interval, timed: Sequence[Timed]) -> None:
        """The `add_time` of each of `timed` gets the microseconds, at some later call."""
        if not self._device.is_current():
            with self._device.current():
                return self.stop(interval, timed)
        self._runtime.eventRecord(interval.end, interval.stream)
        interval.timed = timed
        self._pending.append(interval)
        if len(self._pending) % _BATCH == 0:
            with self._reading:
                while len(self._pending) >= _BATCH and self._is_batch_done():
                    self._read(_BATCH)

    def wait(self) -> None:
        """After a fault on the GPU its events cannot be read, and those calls stay untimed."""
        with self._reading, contextlib.suppress(self._runtime.CUDARuntimeError):
            for _ in range(len(self._pending)):
                self._runtime.eventSynchronize(self._pending[0].end)
                self._read(1)

    def _is_batch_done(self) -> bool:
        # It goes by index, as iterating would fail if another thread appended meanwhile.
        last = {interval.stream: interval.end for interval in map(self._pending.__getitem__, range(_BATCH))}
        return not any(map(self._runtime.eventQuery, last.values()))

    def _read(self, count: int) -> None:
        for _ in range(count):
            interval = self._pending.popleft()
            microseconds = 1000 * self._runtime.eventElapsedTime(interval.start, interval.end)
            for one in interval.timed:
                one.add_time(microseconds)
            interval.timed = ()
            self._free.append(interval)


@functools.cache
def timer_of(index: int) -> EventTimer | None:
    """None without CuPy, where PyTorch's own products still run."""
    return EventTimer(index) if inventory().can_run else None
