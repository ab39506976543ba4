"""What the benchmarks share: data, errors, interleaved timing and Markdown tables."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import cupy

import precision_select as ps
from precision_select.diagnostics.timing import burst_us, interleaved_us

from . import tables

_LINALG = cupy._core._routines_linalg
_random = cupy.random.default_rng(0)

# (batch, m, n, k). The cost model's constants were fitted on these.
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


def held_out_shapes(count: int = 40) -> list[tuple[int, int, int, int]]:
    """Shapes that the cost model has never seen: log-uniform sizes, a third of them odd, a fifth batched."""
    draw, shapes = random.Random(1), []
    while len(shapes) < count:
        unit, batch = draw.choice((1, 8, 64)), draw.choice((1, 1, 1, 1, round(2 ** draw.uniform(1, 8))))
        m, n, k = (max(1, round(2 ** draw.uniform(4, 14) / unit)) * unit for _ in range(3))
        if batch * m * n * k <= 2**36 and batch * max(m * k, n * k, m * n) <= 2**26:
            shapes.append((batch, m, n, k))
    return shapes


def normal(*shape: int) -> Any:
    return _random.standard_normal(shape, dtype=cupy.float32)


def sweep_operands(batch: int, m: int, n: int, k: int, transposed: bool = True) -> tuple[Any, Any]:
    """For `a @ b.T`, or for a plain `a @ b`."""
    lead = (batch,) if batch > 1 else ()
    return normal(*lead, m, k), normal(*lead, n, k).swapaxes(-1, -2) if transposed else normal(*lead, k, n)


@contextlib.contextmanager
def in_tf32() -> Iterator[None]:
    """As under CUPY_TF32=1. CuPy reads that once, so only its private switch lets both take turns in one run."""
    _LINALG.set_compute_type(cupy.float32, _LINALG.COMPUTE_TYPE_TF32)
    try:
        yield
    finally:
        _LINALG.set_compute_type(cupy.float32, _LINALG.COMPUTE_TYPE_DEFAULT)


@contextlib.contextmanager
def tf32_flag() -> Iterator[None]:
    """PyTorch's. It goes back to "none", since "ieee" would be the program's request for FP32."""
    import torch

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def cupy_tf32(a: Any, b: Any) -> Any:
    """Without `in_tf32`, whose generator would count against a tiny product."""
    _LINALG.set_compute_type(cupy.float32, _LINALG.COMPUTE_TYPE_TF32)
    try:
        return a @ b
    finally:
        _LINALG.set_compute_type(cupy.float32, _LINALG.COMPUTE_TYPE_DEFAULT)


def label(*shape: int) -> str:
    *batch, m, n, k = shape
    return f"{f'{batch[0]} of ' if batch and batch[0] > 1 else ''}{m} x {n} x {k}"


def error(result: Any, exact: Any) -> float:
    return float(cupy.linalg.norm((result.astype("d") - exact).ravel()) / cupy.linalg.norm(exact.ravel()))


def race(contestants: Mapping[str, Callable[[], object]], rounds: int = 15) -> dict[str, float]:
    """Median microseconds a call, with conversions, allocations and host time all counted."""
    return interleaved_us(contestants, rounds)


def race_in(
    blocks: Mapping[str, Callable[[], Any]], work: Callable[[], object], rounds: int = 15, timer: Any = burst_us
) -> dict[str, float]:
    """As `race`, for one work within several kinds of block. Entering one and its first call are not counted."""
    contestants = {name: functools.partial(work) for name in blocks}
    block_of = {contestants[name]: block for name, block in blocks.items()}

    def within(contestant: Callable[[], object], calls: int) -> float:
        with block_of[contestant]():
            work()
            return timer(work, calls)

    return interleaved_us(contestants, rounds, timer=within)


@contextlib.contextmanager
def accelerated(rules: str | None = None, gpu: str | None = None, fast: bool = False) -> Iterator[None]:
    with ps.accelerate(fast=fast), ps.override(rules, gpu=gpu):
        yield


def host_us(work: Callable[[], object], calls: int) -> float:
    """The time until the calls have returned, which for a tiny product is all the host's."""
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e6 / calls


def timed_with_errors(contestants: Mapping[str, Callable[[], Any]], exact: Any) -> dict[str, str]:
    """Each one's microseconds, and its error in brackets."""
    errors = {name: error(cupy.from_dlpack(work()), exact) for name, work in contestants.items()}
    return {name: f"{time:.0f} ({errors[name]:.1e})" for name, time in race(contestants).items()}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    tables.print_table(title, header, rows)
    cupy.get_default_memory_pool().free_all_blocks()
