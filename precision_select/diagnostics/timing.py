"""Timing GPU work with events."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")


def burst_us(work: Callable[[], object], calls: int) -> float:
    """Microseconds for each of some back-to-back calls: the host's time or the GPU's, whichever is longer."""
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    work()  # so that the GPU is busy, not waiting for the first launch, when the clock starts
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) * 1000 / calls


def interleaved_us(
    contestants: Mapping[Name, Callable[[], object]],
    rounds: int = 7,
    burst_length_us: float = 3000,
    after_round: Callable[[], object] = lambda: None,
    timer: Callable[[Callable[[], object], int], float] = burst_us,
) -> dict[Name, float]:
    """The median time of each. They take turns in a rotating order, so that clocks and heat treat all alike."""
    for work in contestants.values():
        work()  # the first call plans and compiles
    calls = {name: max(1, min(200, round(burst_length_us / timer(work, 2)))) for name, work in contestants.items()}
    names = list(contestants)
    times: dict[Name, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timer(contestants[name], calls[name]))
        after_round()
    return {name: float(np.median(found)) for name, found in times.items()}
