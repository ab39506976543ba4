"""Models under `ps.accelerate`: FP32 ones beside `torch.autocast` in BF16, and the others beside themselves.

Name some of the works to run only those. `--eager` leaves out the compiled models, which take minutes to build.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import precision_select as ps

from . import model_works as works
from .harness import print_table, race, tf32_flag
from .model_works import Built, llama


def autocast() -> Any:
    return torch.autocast("cuda", torch.bfloat16)


# The blocks that each contestant runs a model in. ", compiled" may follow a name.
WAYS: dict[str, Callable[[Any], list[Any]]] = {
    "plain": lambda model: [],
    "TF32 flag": lambda model: [],  # it is set around the whole step, so that the backward pass has it too
    "autocast": lambda model: [autocast()],
    "ours": lambda model: [ps.accelerate(model)],
    "ours, `class`": lambda model: [ps.accelerate(model), ps.override("class")],
    "ours, `f16_f32`": lambda model: [ps.accelerate(model), ps.override("f16_f32")],
    "ours, `fp8`": lambda model: [ps.accelerate(model), ps.override("fp8")],
    "ours, `fp8` as an RTX 4090": lambda model: [ps.accelerate(model), ps.override("fp8", gpu="RTX 4090")],
    "ours, as an RTX 4090": lambda model: [ps.accelerate(model), ps.override(gpu="RTX 4090")],
    "ours, autocast inside": lambda model: [ps.accelerate(model), autocast()],
}
_EAGER = ("plain", "TF32 flag", "autocast", "ours", "ours, `f16_f32`", "ours, autocast inside")
_ALL = (*_EAGER, "autocast, compiled", "ours, compiled")
_ALONE, _ON_HOST = ("plain", "ours"), ("plain", "autocast", "ours, `class`")


class Work(NamedTuple):
    title: str
    build: Callable[[], Built]
    ways: Sequence[str]


WORKS = {
    "batch": Work("Llama, 8 x 512", lambda: works.prompt(llama(), 8, 512), _ALL),
    "long": Work("Llama, 1 x 4096", lambda: works.prompt(llama(), 1, 4096), _ALL),
    "training": Work("Llama, forward and backward, 8 x 512", lambda: works.training(llama(), 8, 512), _ALL),
    "gpt2": Work("GPT-2, 8 x 1024", works.gpt2, _ALL),
    "bert": Work("BERT, 32 x 512", works.bert, _EAGER),
    "vit": Work("ViT-B, 64 images", works.vit, _EAGER),
    # With so few tokens the GPU waits for the host, as it would for a slow one. `class` keeps the large work's choices.
    "host": Work("Llama, 1 x 16: the host's time", lambda: works.prompt(llama(), 1, 16), _ON_HOST),
    "host-training": Work("The same, forward and backward", lambda: works.training(llama(), 1, 16), _ON_HOST),
    "token": Work("Llama, one token", lambda: works.decoding(llama()), _ALONE),
    "token-bf16": Work("Llama in BF16, one token", lambda: works.decoding(llama(torch.bfloat16)), _ALONE),
    "lora": Work("LoRA on the Llama in BF16, 8 x 512", works.lora, _ALONE),
    "unet": Work("SDXL's UNet in FP16, 2 x 128 x 128", works.unet, _ALONE),
    "fp8": Work(
        "Llama 8B in BF16, 8 x 512",
        lambda: works.prompt(llama(torch.bfloat16, works.LLAMA_8B), 8, 512),
        ("plain", "ours, `fp8`", "ours, `fp8` as an RTX 4090", "plain, compiled", "ours, `fp8`, compiled"),
    ),
}


def error(found: list[Any], exact: list[Any]) -> float:
    missed = sum((x.float() - y).square_().sum(dtype=torch.float64) for x, y in zip(found, exact, strict=True))
    return float(missed / sum(y.float().square().sum(dtype=torch.float64) for y in exact)) ** 0.5


def built(work: Work) -> Built:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda"):
        return work.build()


def contestant(way: str, of: Built) -> Callable[[], list[Any]]:
    run = torch.compile(of.model, fullgraph=True, dynamic=False) if way.endswith(", compiled") else of.model

    @contextlib.contextmanager
    def within() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in WAYS[way.removesuffix(", compiled")](of.model):
                stack.enter_context(block)
            yield

    step = functools.partial(of.step, within, run)
    return tf32_flag()(step) if way == "TF32 flag" else step


def peer_of(way: str, ways: Sequence[str]) -> str:
    return ("autocast" if "autocast" in ways else "plain") + ", compiled" * way.endswith(", compiled")


def measure(work: Work, compiles: bool) -> Iterator[list[Any]]:
    of = built(work)
    contestants = {way: contestant(way, of) for way in work.ways if compiles or "compiled" not in way}
    exact = contestants["plain"]()
    errors = {way: error(run(), exact) for way, run in contestants.items()}
    del exact
    peaks = {}
    for way, run in contestants.items():
        torch.cuda.reset_peak_memory_stats()
        run()
        peaks[way] = torch.cuda.max_memory_allocated() / 2**30
    times = race(contestants, 5 if len(contestants) > 3 else 11)
    for way, time in times.items():
        ratio = time / times[peer_of(way, work.ways)]
        yield [way, f"{time / 1000 / of.repeats:.1f}", f"{ratio:.3f}", f"{errors[way]:.2e}", f"{peaks[way]:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=", ".join(WORKS))
    parser.add_argument("--eager", action="store_true")
    arguments = parser.parse_args()
    header = ["Way", "ms", "Over its peer's", "Error against plain", "Peak memory, GiB"]
    for work in (WORKS[name] for name in arguments.works or WORKS):
        print_table(work.title, header, measure(work, not arguments.eager))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
