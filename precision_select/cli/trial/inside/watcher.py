"""Sampling the values that leave the GPU, in little time and bounded memory.

Of each call's takes, the first 128 are kept, then ever fewer, and the last. A million make about 420. Which ones
depends only on their number, so all runs keep the same. A worker writes them at once, as it may be ended by force.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeAlias

import numpy as np

from ..records import SUFFIX, Process, Record, Sample, Take, Taker, sampled_places
from .takers import is_programs, taker_of

# It takes an array or a number, and the most elements to sample. It gives None for what has no values to compare.
Sampler: TypeAlias = Callable[[Any, int], Sample | None]

_DENSE_TAKES, _THINNING, _MOST_CALLS = 128, 32, 2**14
# The main process collects a call's takes after so many, up to so many bytes, as a write may cost more than a step.
_URGENT_TAKES, _MOST_PENDING = 8, 2**18
# Elements of a call's first take, and at least of a later one. Past the last number in all, only a few are kept.
_FIRST_VALUES, _LATER_VALUES, _FEW_VALUES, _MOST_VALUES = 2**15, 256, 16, 2**23
SMALL = 2**18  # elements. Sampling a smaller array would add much to its transfer, so it is held until the next.


def sample_on_host(value: Any, count: int) -> Sample | None:
    array = np.asarray(value)
    values = (array.reshape(-1) if array.flags.c_contiguous else array.flat)[sampled_places(array.size, count)]
    if array.dtype.kind not in "biufc":
        if array.dtype.type.__module__ != "ml_dtypes":
            return None
        values = values.astype(np.float32)
    return Sample(array.shape, values)


def key_of(frame: FrameType) -> tuple[int, ...]:
    outer = frame.f_back or frame
    return id(frame.f_code), frame.f_lasti, id(outer.f_code), outer.f_lasti


class Pool:
    """The takes of one call."""

    __slots__ = ("count", "last", "next_kept", "sampler", "taker")

    def __init__(self, taker: Taker) -> None:
        self.taker, self.count, self.next_kept = taker, 0, 1
        self.last: Any = None  # the latest take, unless that is written already
        self.sampler: Sampler = sample_on_host


class Watcher:
    def __init__(self, folder: Path, is_main: bool, is_imitated: bool) -> None:
        self._folder, self.is_imitated = folder, is_imitated
        self.pools_at: dict[tuple[int, ...], Pool] = {}  # by `key_of`, those of the program's own calls
        self._begin(is_main)
        atexit.register(self.write_last_takes)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._begin(is_main=False))

    def _begin(self, is_main: bool) -> None:
        self._is_main, self._started, self._values = is_main, time.time(), 0
        self._path: Path | None = None
        self._pending, self._lock = bytearray(), threading.RLock()
        self._pools: dict[Taker, Pool] = {}
        self._codes: list[CodeType] = []  # they are kept alive, so that no other code gets their ids
        self.pools_at.clear()

    def take(self, frame: FrameType, value: Any, sampler: Sampler, is_held: bool, is_method: bool = True) -> None:
        """`frame` called the array's method. A value that `is_held` is small and on the host, and is sampled late."""
        pool = self.pools_at.get(key_of(frame)) or self._pool_for(frame, is_method)
        if pool is None:
            return
        pool.count += 1
        if pool.count >= pool.next_kept:
            self._keep(pool, value, sampler)
        elif is_held:
            pool.last, pool.sampler = value, sampler
        else:
            pool.last = sampler(value, _LATER_VALUES)

    def _keep(self, pool: Pool, value: Any, sampler: Sampler) -> None:
        number = pool.count
        pool.next_kept = number + 1 + (number // _THINNING if number >= _DENSE_TAKES else 0)
        count = max(_FIRST_VALUES // number, _LATER_VALUES) if self._values < _MOST_VALUES else _FEW_VALUES
        self._write_take(pool, sampler(value, count))

    def write_last_takes(self) -> None:
        for pool in list(self._pools.values()):
            if (last := pool.last) is not None:
                self._write_take(pool, last if type(last) is Sample else pool.sampler(last, _LATER_VALUES))
        self._flush()

    def _write_take(self, pool: Pool, sample: Sample | None) -> None:
        pool.last = None
        if sample and sample.values.size:
            self._values += sample.values.size
            take = Take(pool.taker, pool.count, threading.current_thread().name, time.time(), sample)
            self.write(take, may_wait=self._is_main and pool.count > _URGENT_TAKES)

    def _pool_for(self, frame: FrameType, is_method: bool) -> Pool | None:
        if (taker := taker_of(frame, is_method)) is None:
            return None
        if (pool := self._pools.get(taker)) is None and len(self._pools) < _MOST_CALLS:
            pool = self._pools[taker] = Pool(taker)
        if pool and is_programs(frame) and len(self._codes) < _MOST_CALLS:
            self._codes += frame.f_code, (frame.f_back or frame).f_code
            self.pools_at[key_of(frame)] = pool
        return pool

    def write(self, record: Record, may_wait: bool = False) -> None:
        with self._lock:
            if self._path is None:
                self._path = self._folder / f"{os.getpid()}-{time.time_ns()}{SUFFIX}"
                role = f"{multiprocessing.current_process().name} {os.environ.get('RANK', '')}"
                self._pending += pickle.dumps(Process(role, self._is_main, self._started))
                # A forked worker of `multiprocessing` runs no `atexit` handlers.
                multiprocessing.util.Finalize(None, self.write_last_takes, exitpriority=0)
            self._pending += pickle.dumps(record)
            if not may_wait or len(self._pending) > _MOST_PENDING:
                self._flush()

    def _flush(self) -> None:
        """The file is opened each time, as a program may close descriptors that it does not know."""
        with self._lock:
            data, self._pending = self._pending, bytearray()
            # The folder is gone if the process has outlived the trial.
            if data and self._path:
                with contextlib.suppress(FileNotFoundError), open(self._path, "ab") as file:
                    file.write(data)
