"""Quantized and prepared 14336 x 4096 weights, with FP32 activations and results."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cupy
import torch

import precision_select as ps
from precision_select import caches
from precision_select.device.resources import resources_of

from .gguf_writing import random_blocks, write_gguf
from .harness import error, normal, print_table, race

N, K = 14336, 4096
FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0")
SMALLEST_FORMATS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0")
FEW_TOKENS, MANY_TOKENS = (1, 4, 8, 16, 32, 64, 128), (256, 512, 2048, 4096)
# Calls take turns among this many copies, so that, as in a model, no weight is found in the 50 MB cache.
COPIES = 6
CALLS_IN_A_GRAPH = 4 * COPIES
# GeForce cards, by capability, and the precision of their fused products.
SMALLER_CARDS = {(8, 9): "bf16_f32", (7, 5): "f16_f32"}


def loaded_weights() -> dict[str, list[Any]]:
    blocks = {name: (random_blocks(name, N, K), name) for name in FORMATS}
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(Path(folder, "weights.gguf"), "none", {}, blocks.items())
        return {name: [ps.load_gguf(path)[name] for _ in range(COPIES)] for name in FORMATS}


def replayed(work: Callable[[], object]) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            work()
    return graph.replay


def in_turn(work: Callable[[Any], object], weights: list[Any]) -> Callable[[], object]:
    turns = itertools.cycle(weights)
    return lambda: work(next(turns))


def torch_dequantize(blocks: Any, name: str) -> Any:
    scales, codes = blocks[:, :2].view(torch.float16).bfloat16(), blocks[:, 2:]
    levels = codes.view(torch.int8) if name == "q8_0" else torch.cat([codes & 15, codes >> 4], 1).view(torch.int8) - 8
    return (scales * levels).view(N, K)


def ours(x: Any, weights: list[Any], precision: str | None = None) -> Callable[[], Any]:
    return in_turn(lambda w: ps.linear(x, w, precision=precision), weights)


def bare(x: Any, dense: list[Any]) -> Callable[[], Any]:
    narrow = x.bfloat16()
    return in_turn(lambda w: torch.mm(narrow, w.T, out_dtype=torch.float32), dense)


def error_of(result: Any, x: Any, values: Any) -> float:
    return error(cupy.from_dlpack(result), cupy.from_dlpack(x).astype("d") @ values.astype("d").T)


def worst_error(x: Any, weights: dict[str, list[Any]], precision: str | None = None) -> str:
    firsts = (copies[0] for copies in weights.values())
    return f"{max(error_of(ps.linear(x, w, precision=precision), x, w.dequantize()) for w in firsts):.1e}"


def replayed_us(works: dict[str, Callable[[], Any]]) -> list[str]:
    graphs = {name: replayed(work) for name, work in works.items()}
    return [f"{time / CALLS_IN_A_GRAPH:.1f}" for time in race(graphs, 7).values()]


def few_tokens(weights: dict[str, list[Any]], values: Any, dense: list[Any]) -> Iterator[list[Any]]:
    for tokens in FEW_TOKENS:
        x = torch.from_dlpack(normal(tokens, K))
        for precision in (None, "f16_f32") if tokens > 8 else (None, "bf16_f32") if tokens > 1 else (None,):
            works = {**{name: ours(x, weights[name], precision) for name in FORMATS}, "bare": bare(x, dense)}
            *times, of_bare = replayed_us(works)
            chosen = ps.select(x, weights[FORMATS[0]][0].T, precision=precision).precision
            of_bare += f" ({error_of(works['bare'](), x, values):.1e})"
            label = f"`{chosen}`{', named' * bool(precision)}"
            yield [tokens, label, *times, worst_error(x, weights, precision), of_bare]


def smallest_formats() -> Iterator[list[Any]]:
    for name in SMALLEST_FORMATS:
        blocks = cupy.asarray(random_blocks(name, N, K))
        copies = [ps.quantized(blocks.copy(), name, shape=(N, K)) for _ in range(2 * COPIES)]
        inputs = {str(tokens): torch.from_dlpack(normal(tokens, K)) for tokens in (1, 16, 128)}
        times = replayed_us({tokens: ours(x, copies) for tokens, x in inputs.items()})
        errors = (worst_error(x, {name: copies}) for x in inputs.values())
        yield [name.upper(), f"{copies[0].nbytes / 2**20:.1f}", *map("{} ({})".format, times, errors)]


@contextlib.contextmanager
def tiled_for(capability: tuple[int, int]) -> Iterator[None]:
    """Kernels are still compiled for the card at hand, which may hold more of their blocks at once."""
    device = resources_of(0)
    caches.clear()
    with mock.patch.object(device, "capability", min(capability, device.capability)):
        yield
    caches.clear()


def smaller_tiles(weights: dict[str, list[Any]]) -> Iterator[list[Any]]:
    for (capability, precision), tokens in itertools.product(SMALLER_CARDS.items(), (16, 64, 128)):
        x = torch.from_dlpack(normal(tokens, K))
        with tiled_for(capability):
            times = replayed_us({name: ours(x, weights[name], precision) for name in FORMATS})
            worst = worst_error(x, weights, precision)
        yield ["{}.{}".format(*capability), tokens, f"`{precision}`", *times, worst]


def many_tokens(weights: dict[str, list[Any]], values: Any, dense: list[Any]) -> Iterator[list[Any]]:
    prepared, tensors = [ps.prepare(values) for _ in range(COPIES)], {}
    for name in ("q4_0", "q8_0"):
        blocks = torch.from_numpy(random_blocks(name, N, K).reshape(N * K // 32, -1))
        tensors[name] = [blocks.cuda() for _ in range(COPIES)]
        found = cupy.from_dlpack(torch_dequantize(tensors[name][0], name).float())
        assert error(found, weights[name][0].dequantize().astype("d")) < 1e-2
    for tokens in MANY_TOKENS:
        x = torch.from_dlpack(normal(tokens, K))
        works = {**{name: ours(x, weights[name]) for name in FORMATS}, "bare": bare(x, dense)}
        for name, copies in tensors.items():
            works[f"torch {name}"] = in_turn(
                lambda w, name=name, x=x: torch.mm(x.bfloat16(), torch_dequantize(w, name).T, out_dtype=torch.float32),
                copies,
            )
        times = {name: f"{time:.0f}" for name, time in race({**works, "prepared": ours(x, prepared)}).items()}
        peers = times["bare"], f"{times['torch q4_0']}, {times['torch q8_0']}"
        yield [tokens, *(times[name] for name in FORMATS), worst_error(x, weights), *peers, times["prepared"]]


def main() -> None:
    weights, values, formats = loaded_weights(), normal(N, K), [name.upper() for name in FORMATS]
    dense = [torch.from_dlpack(values).bfloat16() for _ in range(COPIES)]
    header = ["M", "Precision", *formats, "Error", "Bare BF16 GEMM"]
    print_table("Few tokens, replayed from a graph, in µs", header, few_tokens(weights, values, dense))
    print_table("The smallest formats", ["Format", "MiB", "M = 1", "16", "128"], smallest_formats())
    header = ["Tiled for", "M", "Precision", *formats, "Error"]
    print_table("The same with the tilings of GeForce cards", header, smaller_tiles(weights))
    header = ["M", *formats, "Error", "Bare BF16 GEMM", "PyTorch ops, Q4_0 and Q8_0", "Prepared"]
    print_table("Many tokens, in µs", header, many_tokens(weights, values, dense))


if __name__ == "__main__":
    main()
