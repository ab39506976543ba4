"""Opening a GGUF file whose vocabulary is the size of Llama 3's, beside the `gguf` package. It needs no GPU."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import psutil

import precision_select as ps

from .gguf_writing import write_gguf
from .tables import print_table

TOKENS, MERGES = 128_256, 280_147


def opened(path: Path) -> Any:
    return ps.load_gguf(path, device="cpu")


def with_metadata(path: Path) -> Any:
    weights = opened(path)
    return weights, weights.metadata


def cost(read: Callable[[Path], Any], path: Path) -> str:
    """The memory is what the process has gained, mapped pages included."""
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    _kept = read(path)
    return f"{time.perf_counter() - start:.2f} s, {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB"


def cost_in_a_new_process(read: Callable[[Path], Any], path: Path) -> str:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(cost, (read, path))


def rows(folder: Path) -> Iterator[list[Any]]:
    for times in (1, 10):
        vocabulary = {
            "tokenizer.ggml.tokens": [f"Ġ{index:x}" for index in range(times * TOKENS)],
            "tokenizer.ggml.token_type": [1] * (times * TOKENS),
            "tokenizer.ggml.merges": [f"Ġ{index % 999} {index:x}" for index in range(times * MERGES)],
        }
        path = write_gguf(folder / f"{times}.gguf", "llama", vocabulary, [("w", np.ones((4, 32), "f"))])
        peer = cost_in_a_new_process(gguf.GGUFReader, path) if times == 1 else "not run"
        yield [times * TOKENS, times * MERGES, *(cost_in_a_new_process(f, path) for f in (opened, with_metadata)), peer]


def main() -> None:
    header = ["Tokens", "Merges", "`load_gguf`", "and all of `.metadata`", "`gguf.GGUFReader`"]
    with tempfile.TemporaryDirectory() as folder:
        print_table("Opening a file", header, rows(Path(folder)))


if __name__ == "__main__":
    main()
