"""The GPU's time for each of many calls, without waiting for any."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from ..backends.resources import resources_of
from ..hardware.devices import survey

# Events are read this many at a time, once the last is done. The driver's queue bounds how many can be pending.
_BATCH = 32

# The handles of two events, and what keeps them alive.
Lap: TypeAlias = tuple[int, int, Any, Any]


class Timed(Protocol):
    def add_time(self, microseconds: float) -> None: ...


class Stopwatch:
    def __init__(self, index: int) -> None:
        self._device = resources_of(index)
        self._runtime = self._device.cuda.runtime
        self._free: list[Lap] = []
        self._pending: deque[tuple[Lap, int, Sequence[Timed]]] = deque()
        self._reading = threading.Lock()

    def start(self, stream: int) -> Lap | None:
        """None while a graph is captured, as nothing runs then."""
        if not self._device.is_current():
            with self._device.current():
                return self.start(stream)
        if stream and self._runtime.streamIsCapturing(stream):
            return None
        try:
            lap = self._free.pop()
        except IndexError:
            first, second = self._device.cuda.Event(), self._device.cuda.Event()
            lap = first.ptr, second.ptr, first, second
        self._runtime.eventRecord(lap[0], stream)
        return lap

    def stop(self, lap: Lap, stream: int, timed: Sequence[Timed]) -> None:
        """Each of `timed` gets the microseconds, at some later call."""
        if not self._device.is_current():
            with self._device.current():
                return self.stop(lap, stream, timed)
        self._runtime.eventRecord(lap[1], stream)
        self._pending.append((lap, stream, timed))
        if len(self._pending) % _BATCH == 0:
            with self._reading:
                while len(self._pending) >= _BATCH and self._is_batch_done():
                    self._read(_BATCH)

    def wait(self) -> None:
        """After a fault on the GPU its events cannot be read, and those calls stay untimed."""
        with self._reading, contextlib.suppress(self._runtime.CUDARuntimeError):
            for _ in range(len(self._pending)):
                self._runtime.eventSynchronize(self._pending[0][0][1])
                self._read(1)

    def _is_batch_done(self) -> bool:
        # By index, as another thread may append.
        last = {stream: lap[1] for lap, stream, _ in map(self._pending.__getitem__, range(_BATCH))}
        return not any(map(self._runtime.eventQuery, last.values()))

    def _read(self, count: int) -> None:
        for _ in range(count):
            lap, _, timed = self._pending.popleft()
            microseconds = 1000 * self._runtime.eventElapsedTime(lap[0], lap[1])
            self._free.append(lap)
            for one in timed:
                one.add_time(microseconds)


@functools.cache
def stopwatch_of(index: int) -> Stopwatch | None:
    """None without CuPy, where PyTorch's own products still run."""
    return Stopwatch(index) if survey().can_run else None
