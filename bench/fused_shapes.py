"""The fused kernels on odd and small shapes, beside dequantizing the same weight for cuBLAS."""

import argparse
import itertools
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

import precision_select as ps
from precision_select import caches
from precision_select.algorithms.quantized import fused as fused_plans
from precision_select.formats import FORMATS

from .gguf_writing import random_blocks
from .tables import print_table

TOKENS, ROWS = (1, 7, 9, 33, 128), (1, 8, 257, 4097, 65537)
LENGTHS = (1, 300, 4097, 16385, 262145)  # each is rounded up to whole blocks
MOST_VALUES, CALLS, ROUNDS = 2**27, 4, 3

Case = tuple[int, int, int]


def cases(name: str) -> Iterator[Case]:
    block = FORMATS[name].block_values
    for n, length, m in itertools.product(ROWS, LENGTHS, TOKENS):
        if n * (k := length + -length % block) <= MOST_VALUES:
            yield m, n, k


def replayed_us(x: Any, weight: Any) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for _ in range(CALLS):
        ps.linear(x, weight)
    graph.capture_end()
    for _ in range(ROUNDS + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        times.append((start, end))
    end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in times[1:]) * 1e3 / CALLS


def one_way(name: str, is_timed: bool) -> dict[Case, tuple[float, float]]:
    """The time and the error of each case."""
    caches.clear()
    blocks, found = torch.from_numpy(random_blocks(name, 1, 2**20)).cuda().repeat(1, MOST_VALUES // 2**20).ravel(), {}
    for m, n, k in cases(name):
        weight = ps.quantized(blocks[: n * FORMATS[name].row_bytes(k)], name, shape=(n, k))
        x = torch.randn(m, k, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        result, values = ps.linear(x, weight), weight.dequantize().double()
        # Against the operands' size, since a result of one element may cancel.
        error = (result - x.double() @ values.T).norm() * k**0.5 / (x.norm() * values.norm())
        found[m, n, k] = replayed_us(x, weight) if is_timed else 0, float(error)
    torch.cuda.empty_cache()
    return found


def both_ways(name: str, is_timed: bool = False) -> list[dict[Case, tuple[float, float]]]:
    with torch.cuda.stream(torch.cuda.Stream()):
        fused = one_way(name, is_timed)
        with mock.patch.object(fused_plans, "fused_plan", return_value=None):
            return [fused, one_way(name, is_timed)]


def row(name: str, shown_from: float) -> list[Any]:
    fused, dequantized = both_ways(name, is_timed=True)
    ratios = {case: fused[case][0] / dequantized[case][0] for case in fused}
    for case in (case for case, ratio in ratios.items() if ratio >= shown_from):
        print(f"{name}, M, N, K = {case}: {fused[case][0]:.1f} µs against {dequantized[case][0]:.1f}")
    worst = max(ratios, key=ratios.__getitem__)
    errors = (f"{max(error for _, error in way.values()):.1e}" for way in (fused, dequantized))
    most = f"{ratios[worst]:.2f} ({' x '.join(map(str, worst))})"
    return [name.upper(), len(ratios), f"{statistics.median(ratios.values()):.2f}", most, *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--show", type=float, default=2, help="list the shapes with at least this ratio")
    options = parser.parse_args()
    # Several hundred kernels have to be compiled first.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_workers=len(options.formats)) as pool:
        list(pool.map(both_ways, options.formats))
    header = ["Format", "Shapes", "Median", "Most (M x N x K)", "Error", "cuBLAS's"]
    print_table(
        "Fused time over dequantizing for cuBLAS", header, [row(name, options.show) for name in options.formats]
    )


if __name__ == "__main__":
    main()
