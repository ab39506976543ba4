"""Hugging Face models with random FP32 weights, under `ps.accelerate` and beside `torch.autocast` in BF16.

Name some of the works to run only those. `--eager` leaves out the compiled models, which take minutes to build.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

import precision_select as ps

from .harness import print_table, race, tf32_flag

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
PROMPT, STEPS = 512, 16


@functools.cache
def built(name: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "GPT-2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval()


def autocast() -> Any:
    return torch.autocast("cuda", torch.bfloat16)


# The blocks that each contestant runs a model in.
WAYS: dict[str, Callable[[Any], list[Any]]] = {
    "FP32": lambda model: [],
    "TF32 flag": lambda model: [tf32_flag()],
    "autocast": lambda model: [autocast()],
    "ours": lambda model: [ps.accelerate(model)],
    "ours, `f16_f32`": lambda model: [ps.accelerate(model), ps.override("f16_f32")],
    "ours, autocast inside": lambda model: [ps.accelerate(model), autocast()],
    "autocast, compiled": lambda model: [autocast()],
    "ours, compiled": lambda model: [ps.accelerate(model)],
}


@contextlib.contextmanager
def within(way: str, model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block in WAYS[way](model):
            stack.enter_context(block)
        yield


@torch.inference_mode()
def inference(way: str, model: Any, run: Any, ids: Any) -> list[Any]:
    with within(way, model):
        return [run(ids, use_cache=False).logits]


@functools.cache
def prompt_cache(model: Any, ids: Any) -> Any:
    return model(ids[:, :PROMPT]).past_key_values


@torch.inference_mode()
def decoding(way: str, model: Any, run: Any, ids: Any) -> list[Any]:
    cache = prompt_cache(model, ids)
    with within(way, model):
        logits = [run(token, past_key_values=cache).logits for token in ids[:, PROMPT:].split(1, dim=1)]
    cache.crop(-STEPS)
    return logits


def training(way: str, model: Any, run: Any, ids: Any) -> list[Any]:
    with within(way, model):
        loss = run(ids, labels=ids, use_cache=False).loss
    with tf32_flag() if way == "TF32 flag" else contextlib.nullcontext():
        return list(torch.autograd.grad(loss, list(model.parameters())))


class Work(NamedTuple):
    title: str
    model: str
    shape: tuple[int, int]
    step: Callable[[str, Any, Any, Any], list[Any]]
    repeats: int = 1
    compiles: bool = True


WORKS = {
    "batch": Work("Llama, 8 x 512", "Llama", (8, 512), inference),
    "long": Work("Llama, 1 x 4096", "Llama", (1, 4096), inference),
    "gpt2": Work("GPT-2, 8 x 1024", "GPT-2", (8, 1024), inference),
    "token": Work("Llama, one token", "Llama", (1, PROMPT + STEPS), decoding, STEPS, compiles=False),
    "training": Work("Llama, forward and backward, 8 x 512", "Llama", (8, 512), training),
}


def error(found: list[Any], exact: list[Any]) -> float:
    missed = sum((x.float() - y).square().sum(dtype=torch.float64) for x, y in zip(found, exact, strict=True))
    return float(missed / sum(y.square().sum(dtype=torch.float64) for y in exact)) ** 0.5


def contestants_for(work: Work, compiles: bool) -> dict[str, Callable[[], list[Any]]]:
    model = built(work.model)
    ids = torch.randint(model.config.vocab_size, work.shape, generator=torch.Generator().manual_seed(0)).cuda()
    ways = [way for way in WAYS if "compiled" not in way or (compiles and work.compiles)]
    runs = {way: torch.compile(model, fullgraph=True, dynamic=False) if "compiled" in way else model for way in ways}
    return {way: functools.partial(work.step, way, model, run, ids) for way, run in runs.items()}


def measure(work: Work, compiles: bool) -> Iterator[list[Any]]:
    torch.compiler.reset()
    contestants = contestants_for(work, compiles)
    exact = contestants["FP32"]()
    errors = {way: error(run(), exact) for way, run in contestants.items()}
    del exact
    peaks = {}
    for way, run in contestants.items():
        torch.cuda.reset_peak_memory_stats()
        run()
        peaks[way] = torch.cuda.max_memory_allocated() / 2**30
    times = race(contestants, 7)
    for way, time in times.items():
        ratio = time / times["autocast"]
        yield [way, f"{time / 1000 / work.repeats:.1f}", f"{ratio:.3f}", f"{errors[way]:.2e}", f"{peaks[way]:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=", ".join(WORKS))
    parser.add_argument("--eager", action="store_true")
    arguments = parser.parse_args()
    header = ["Way", "ms", "Over autocast's", "Error against FP32", "Peak memory, GiB"]
    for work in (WORKS[name] for name in arguments.works or WORKS):
        print_table(work.title, header, measure(work, not arguments.eager))


if __name__ == "__main__":
    main()
