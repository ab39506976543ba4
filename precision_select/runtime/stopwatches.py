"""The GPU's time for each of many calls, without waiting for any."""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from ..backends.resources import resources_of

# Events are read this many at a time, once the last is done. The driver's queue bounds how many can be pending.
_BATCH = 32

# Two events, each with its handle.
Lap: TypeAlias = tuple[int, int, Any, Any]


class Stopwatch:
    def __init__(self, index: int) -> None:
        self._device = resources_of(index)
        self._runtime = self._device.cuda.runtime
        self._free: list[Lap] = []
        self._pending: deque[tuple[Lap, int, Callable[[float], None]]] = deque()
        self._lock = threading.Lock()

    def start(self, stream: int) -> Lap | None:
        """None while a graph is captured, as nothing runs then."""
        with self._device.made_current():
            if stream and self._runtime.streamIsCapturing(stream):
                return None
            try:
                lap = self._free.pop()
            except IndexError:
                first, second = self._device.cuda.Event(), self._device.cuda.Event()
                lap = first.ptr, second.ptr, first, second
            self._runtime.eventRecord(lap[0], stream)
        return lap

    def stop(self, lap: Lap, stream: int, tell: Callable[[float], None]) -> None:
        """`tell` gets the microseconds, at some later call."""
        with self._device.made_current():
            self._runtime.eventRecord(lap[1], stream)
        with self._lock:
            self._pending.append((lap, stream, tell))
            while len(self._pending) % _BATCH == 0 and self._pending and self._is_batch_done():
                self._read(_BATCH)

    def wait(self) -> None:
        """After a fault on the GPU its events cannot be read, and those calls stay untimed."""
        with self._lock, contextlib.suppress(self._runtime.CUDARuntimeError):
            while self._pending:
                self._runtime.eventSynchronize(self._pending[0][0][1])
                self._read(1)

    def _is_batch_done(self) -> bool:
        last = {stream: lap[1] for lap, stream, _ in itertools.islice(self._pending, _BATCH)}
        return not any(map(self._runtime.eventQuery, last.values()))

    def _read(self, count: int) -> None:
        for _ in range(count):
            lap, _, tell = self._pending.popleft()
            tell(1000 * self._runtime.eventElapsedTime(lap[0], lap[1]))
            self._free.append(lap)


stopwatch_of = functools.cache(Stopwatch)
