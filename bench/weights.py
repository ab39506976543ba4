"""Quantized and prepared 14336 x 4096 weights, with FP32 activations and results."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import torch

import precision_select as ps
from precision_select.formats import FORMATS

from .harness import error, normal, print_table, race

N, K = 14336, 4096
TOKENS = (1, 4, 16, 128, 512, 2048, 4096)
# Where each format keeps its FP16 scales, in bytes from the start of a block.
SCALE_OFFSETS = {"q4_0": [0], "q4_k": [0, 2], "q6_k": [208], "q8_0": [0]}
# Calls take turns among this many copies, so that, as in a model, no weight is found in the 50 MB cache.
COPIES = 4


def random_blocks(name: str) -> Any:
    entry, random = FORMATS[name], cupy.random.default_rng(1)
    blocks = random.integers(0, 256, (N * K // entry.block_values, entry.block_bytes), dtype=cupy.uint8)
    for offset in SCALE_OFFSETS[name]:
        scales = (random.random((len(blocks), 1), dtype=cupy.float32) + 0.5) * 1e-3
        blocks[:, offset : offset + 2] = scales.astype(cupy.float16).view(cupy.uint8)
    return blocks


def in_turn(work: Callable[[Any], object], weights: list[Any]) -> Callable[[], object]:
    turns = itertools.cycle(weights)
    return lambda: work(next(turns))


def torch_dequantize(blocks: Any, name: str) -> Any:
    scales, codes = blocks[:, :2].view(torch.float16).bfloat16(), blocks[:, 2:]
    levels = codes.view(torch.int8) if name == "q8_0" else torch.cat([codes & 15, codes >> 4], 1).view(torch.int8) - 8
    return (scales * levels).view(N, K)


def measure(tokens: int, blocks: dict[str, list[Any]], dense: Any) -> tuple[dict[str, float], float]:
    """The times of all contestants, and the largest error of the quantized ones."""
    x = normal(tokens, K)
    tx = torch.from_dlpack(x)
    narrow, bare = tx.bfloat16(), [torch.from_dlpack(dense).bfloat16() for _ in range(COPIES)]
    contestants = {
        "bare": in_turn(lambda w: torch.mm(narrow, w.T, out_dtype=torch.float32), bare),
        "prepared": in_turn(lambda w: ps.linear(x, w), [ps.prepare(dense) for _ in range(COPIES)]),
    }
    errors = []
    for name, copies in blocks.items():
        weights = [ps.quantized(copy, name, shape=(N, K)) for copy in copies]
        contestants[name] = in_turn(lambda w: ps.linear(x, w), weights)
        errors.append(error(ps.linear(x, weights[0]), x.astype("d") @ weights[0].dequantize().astype("d").T))
        if name in ("q4_0", "q8_0"):
            tensors = [torch.from_dlpack(copy) for copy in copies]
            values = cupy.from_dlpack(torch_dequantize(tensors[0], name).float())
            assert error(values, weights[0].dequantize().astype("d")) < 1e-2
            contestants[f"torch {name}"] = in_turn(
                lambda w, name=name: torch.mm(tx.bfloat16(), torch_dequantize(w, name).T, out_dtype=torch.float32),
                tensors,
            )
    return race(contestants), max(errors)


def rows() -> Iterator[list[Any]]:
    blocks, dense = {name: [random_blocks(name) for _ in range(COPIES)] for name in SCALE_OFFSETS}, normal(N, K)
    for tokens in TOKENS:
        times, worst = measure(tokens, blocks, dense)
        yield [
            tokens,
            *(f"{times[name]:.0f}" for name in SCALE_OFFSETS),
            f"{worst:.1e}",
            f"{times['bare']:.0f}",
            f"{times['torch q4_0']:.0f}, {times['torch q8_0']:.0f}",
            f"{times['prepared']:.0f}",
        ]


def main() -> None:
    header = ["M", *map(str.upper, SCALE_OFFSETS), "Error", "Bare BF16 GEMM", "PyTorch ops, Q4_0 and Q8_0"]
    print_table("Weights, in µs", [*header, "Prepared"], rows())


if __name__ == "__main__":
    main()
