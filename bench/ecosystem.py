"""Other people's programs: as they are, with TF32, in a block, and with `fast`.

Name some libraries to run only theirs.
"""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import torch

import precision_select as ps

from .harness import in_tf32, print_table, tf32_flag
from .workloads import WORKLOADS, Setup, Work, Workload

_ROUNDS = 5
_LEAST_SECONDS = 0.1  # of one round
_LARGE_US = 100  # a product that takes the library so long


@contextlib.contextmanager
def with_tf32() -> Iterator[None]:
    with in_tf32(), tf32_flag():
        yield


WAYS: dict[str, Callable[[], Any]] = {
    "Plain": contextlib.nullcontext,
    "TF32": with_tf32,
    "`accelerate()`": ps.accelerate,
    "`fast=True`": lambda: ps.accelerate(fast=True),
}


def seconds(work: Work, calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def share_in_large_products(work: Work) -> float:
    """Under the off switch, a recording times the library's own products. It cannot see those of its backward pass."""
    with ps.accelerate(), ps.override("f32"), ps.record() as recording:
        whole_us = 3e6 * seconds(work, 3)
    rows = [row for row in recording.rows if row["precision"] and row["op"] != "attention"]
    return sum(row["time_us"] for row in rows if row["time_us"] > _LARGE_US * row["calls"]) / whole_us


def measured(workload: Workload) -> tuple[list[object], float, float]:
    """Its row, its share in large products, and the default's gain."""
    exact = workload.prepared(Setup("cuda", torch.float64))()
    work, errors, times = workload.prepared(Setup("cuda", torch.float32)), {}, {name: [] for name in WAYS}
    for name, way in WAYS.items():
        with way():
            try:
                errors[name] = workload.error(work(), exact)
            except Exception as error:  # such as a factorization that fails
                errors[name] = math.inf
                print(f"{workload.name}, {name}: {type(error).__name__}: {error}", file=sys.stderr)
    calls = math.ceil(_LEAST_SECONDS / seconds(work))
    for _ in range(_ROUNDS):
        for name, way in WAYS.items():
            with way():
                times[name].append(seconds(work, calls) if errors[name] < math.inf else math.nan)
    plain, _, default, _ = medians = [statistics.median(found) for found in times.values()]
    share = share_in_large_products(work)
    cells = (
        f"{1000 * t:.1f} ({e:.0e}{'' if e <= workload.limit else ', **fails**'})"
        for t, e in zip(medians, errors.values(), strict=True)
    )
    return (
        [f"{workload.library}: {workload.name}", f"{workload.limit:.0e}", f"{share:.0%}", *cells],
        share,
        plain / default,
    )


def main(libraries: tuple[str, ...] = ()) -> None:
    found = []

    def rows() -> Iterator[list[object]]:
        for workload in WORKLOADS:
            if not libraries or workload.library in libraries:
                found.append(measured(workload))
                torch.cuda.empty_cache()
                cupy.get_default_memory_pool().free_all_blocks()
                yield found[-1][0]

    print_table("Other people's programs: ms (error)", ["Program", "Limit", "In large products", *WAYS], rows())
    print(f"By default the least gain is {min(gain for _, _, gain in found):.2f}.")
    if gains := [gain for _, share, gain in found if share > 0.5]:
        mean = statistics.geometric_mean(gains)
        print(f"The {len(gains)} with over half their time in large products gain {mean:.2f} by the geometric mean.")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
