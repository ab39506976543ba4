"""What the benchmarks share: data, errors, interleaved timing and Markdown tables."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cupy

from precision_select.diagnostics.timing import interleaved_us

_random = cupy.random.default_rng(0)

# (batch, m, n, k)
SWEEP = [
    *((1, side, side, side) for side in (16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)),
    *((1, m, 4096, 4096) for m in (1, 8, 64, 256, 1024)),
    *[(1, 4096, 1, 4096), (1, 1, 1, 1 << 20), (1, 64, 64, 65536), (1, 8192, 8192, 64), (1, 65536, 64, 64)],
    *[(1, 4096, 4096, 1), (1, 1 << 20, 3, 3), (1, 512, 512, 16384), (1, 16, 50257, 768)],
    *((1, side, side, side) for side in (33, 127, 513, 1001, 2049)),
    *[(1, 1000, 3001, 777), (1, 3, 4097, 4099)],
    *[(100000, 4, 4, 4), (4096, 16, 16, 16), (512, 64, 64, 64), (64, 512, 512, 64), (8, 1024, 1024, 1024)],
    *[(32, 1, 2048, 128), (100, 99, 101, 103)],
]


def normal(*shape: int) -> Any:
    return _random.standard_normal(shape, dtype=cupy.float32)


def sweep_operands(batch: int, m: int, n: int, k: int) -> tuple[Any, Any]:
    lead = (batch,) if batch > 1 else ()
    return normal(*lead, m, k), normal(*lead, n, k).swapaxes(-1, -2)


def label(*shape: int) -> str:
    *batch, m, n, k = shape
    return f"{f'{batch[0]} of ' if batch and batch[0] > 1 else ''}{m} x {n} x {k}"


def error(result: Any, exact: Any) -> float:
    return float(cupy.linalg.norm((result.astype("d") - exact).ravel()) / cupy.linalg.norm(exact.ravel()))


def race(contestants: Mapping[str, Callable[[], object]], rounds: int = 15) -> dict[str, float]:
    """Median microseconds a call, with conversions, allocations and host time all counted."""
    return interleaved_us(contestants, rounds)


def host_us(work: Callable[[], object], calls: int) -> float:
    """The time until the calls have returned, which for a tiny product is all the host's."""
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e6 / calls


def verdict(value: float, target: float, unit: str = "x", at_most: bool = False) -> str:
    met = value <= target if at_most else value >= target
    return f"{value:.3g}{unit} ({'at most' if at_most else 'target'} {target:g}{'' if met else ', MISSED'})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    cupy.get_default_memory_pool().free_all_blocks()
