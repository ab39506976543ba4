"""What a GeForce gains: products, layers, attention and a Llama, each beside PyTorch. It takes about two minutes.

It needs PyTorch, and our extras `cu13` (or `cu12`) and `transformers`. With `--json` it prints one record.

On any other card it runs an RTX 4090's choices with a GeForce's instructions. That shows the errors and the time
outside the products, but not the gain. On Hopper it adds estimates of that.
"""

import argparse
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch

import precision_select as ps
from precision_select import caches
from precision_select.algorithms.f16_sums.launches import TILINGS
from precision_select.algorithms.f16_sums.method import ShortF16Sums
from precision_select.device import resources
from precision_select.device.triton_compiler import Cubin, compile_with_triton
from precision_select.hardware.catalogue import CATALOGUE, typical_rates
from precision_select.policies.decisions import decision_for

from . import model_works
from .harness import accelerated, label, race, race_in
from .models import WORKS, built, error
from .steps import without_wgmma
from .tables import print_table

Row: TypeAlias = dict[str, Any]

_LAYERS = (4096, 14336, 4096), (4096, 2048, 2048), (512, 4096, 4096)
_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_CARDS = "RTX 3090", "RTX 4090", "RTX 5090"
_TOKENS = 8 * 512
_PRODUCT, _ATTENTION = re.compile("nvjet|gemm|xmma|sum_in_fp16"), re.compile("sdpa|flash|fmha")
# FLOP for each clock and multiprocessor: of a GeForce with FP16 sums and with FP32 sums, and of Hopper's `mma.sync`.
_WITH_FP16_SUMS, _WITH_FP32_SUMS, _ON_HOPPER = 1024, 512, 2439


def is_geforce() -> bool:
    return ps.detect()[torch.cuda.current_device()].gpu_class == "geforce"


def blocks() -> dict[str, Callable[[], Any]]:
    return {
        "PyTorch": contextlib.nullcontext,
        "a block": functools.partial(accelerated, gpu=None if is_geforce() else "RTX 4090"),
    }


def layer(m: int, n: int, k: int, dtype: Any) -> tuple[Any, Any]:
    return torch.randn(m, k, device="cuda").to(dtype), (0.02 * torch.randn(n, k, device="cuda")).to(dtype)


def tilings(x: Any, w: Any) -> dict[str, Callable[[], Any]]:
    methods = (ShortF16Sums(ps.Precision.F16_F16, place) for place in range(len(TILINGS)))
    return {method.name: functools.partial(ps.linear, x, w, precision=decision_for(method)) for method in methods}


def compared(
    x: Any, w: Any, in_blocks: dict[str, Callable[[], Any]], calls: dict[str, Callable[[], Any]]
) -> Iterator[Row]:
    """PyTorch's x @ w.T within each kind of block, and then some calls of ours."""

    def plain() -> Any:
        return torch.nn.functional.linear(x, w)

    exact, times = x[:64].double() @ w.double().T, race_in(in_blocks, plain, 5) | (race(calls, 5) if calls else {})
    for way, time in times.items():
        with in_blocks.get(way, contextlib.nullcontext)():
            result = calls.get(way, plain)()
        yield {
            "work": f"{label(len(x), *w.shape)}, {str(x.dtype).removeprefix('torch.')}",
            "way": way,
            "tflops": round(2e-6 * x.numel() * len(w) / time, 1),
            "gain": round(times["PyTorch"] / time, 2),
            "error": float(f"{(result[:64] - exact).norm() / exact.norm():.1e}"),
        }


def products() -> Iterator[Row]:
    in_blocks = blocks() | {"`fast`": functools.partial(blocks()["a block"], fast=True)}
    yield from compared(*layer(4096, 4096, 4096, torch.float32), in_blocks, {})
    yield from compared(*layer(4096, 4096, 4096, torch.float64), blocks(), {})


def layers() -> Iterator[Row]:
    for shape in _LAYERS:
        for dtype in _TYPES.values():
            x, w = layer(*shape, dtype)
            yield from compared(x, w, blocks(), tilings(x, w))


def attention() -> Iterator[Row]:
    inputs = [torch.randn(8, 12, 1500, 64, device="cuda") for _ in range(3)]
    times = race_in(blocks(), lambda: torch.nn.functional.scaled_dot_product_attention(*inputs), 5)
    for way, time in times.items():
        yield {
            "work": "8 x 12 x 1500 x 64",
            "way": way,
            "ms": round(time / 1000, 2),
            "gain": round(times["PyTorch"] / time, 2),
        }


def kernels_ms(run: Callable[[], Any]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        run()
        torch.cuda.synchronize()
    times = {event.key: event.device_time_total / 1000 for event in profile.key_averages()}
    inside = sum(time for name, time in times.items() if _PRODUCT.search(name) and not _ATTENTION.search(name))
    return {"ms_in_products": round(inside, 2), "ms_outside": round(sum(times.values()) - inside, 2)}


def llama() -> Iterator[Row]:
    """Errors are those of the first sequence's logits, against the float32 model's."""
    model, ids = built(WORKS["batch"]).model, torch.randint(model_works.LLAMA["vocab_size"], (8, 512), device="cuda")
    run = torch.inference_mode()(lambda: model(ids, use_cache=False).logits)
    with torch.inference_mode():
        exact = model(ids[:1], use_cache=False).logits

    def rows(work: str, plain: Callable[[], Any]) -> Iterator[Row]:
        for way, time in (times := race_in(blocks(), plain, 3)).items():
            found = {"work": work, "way": way, "ms": round(time / 1000, 1), "gain": round(times["PyTorch"] / time, 2)}
            with blocks()[way]():
                found |= kernels_ms(plain) | {"error": float(f"{error([plain()[:1]], [exact]):.2e}")}
            yield found

    for name, dtype in _TYPES.items():
        yield from rows(f"autocast, {name}", torch.autocast("cuda", dtype)(run))
    for parameter in model.parameters():  # as it would be loaded, with the rotary angles left in FP32
        parameter.data = parameter.data.bfloat16()
    yield from rows("bfloat16", run)


@contextlib.contextmanager
def with_each_mma(times: int) -> Iterator[None]:
    """Repeating each instruction slows the tensor cores to about a GeForce's, beside the rest of the multiprocessor."""

    def cubin_of(kernel: Any, capability: tuple[int, int]) -> Cubin:
        made = compile_with_triton(kernel, capability)
        ptx = re.sub(r"mma\.sync[^;]*f16\.f16\.f16\.f16[^;]*;", lambda found: found[0] * times, made.asm["ptx"])
        return Cubin(ptx.encode() + b"\0", made.metadata.shared)

    with mock.patch.object(resources, "cubin_of", cubin_of), contextlib.ExitStack() as afterwards:
        for forget in (resources.resources_of.cache_clear, caches.clear):
            forget()
            afterwards.callback(forget)
        yield


def slowed() -> Iterator[Row]:
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    for name, dtype in _TYPES.items():
        (x, w), per_clock = layer(*_LAYERS[0], dtype), dict[int, dict[str, float]]()
        for times in (2, 3):
            with with_each_mma(times):
                found, megahertz = race(tilings(x, w), 3), torch.cuda.clock_rate()
            per_clock[times] = {
                way: 2 * x.numel() * len(w) / us / megahertz / multiprocessors for way, us in found.items()
            }
        for way, twice in per_clock[2].items():
            # The time for a FLOP is taken to be linear in that of the tensor cores.
            clocks = 1 / twice + (_ON_HOPPER / _WITH_FP16_SUMS - 2) * (1 / per_clock[3][way] - 1 / twice)
            measured = {"type": name, "way": way, "twice": round(twice), "three_times": round(per_clock[3][way])}
            yield measured | {"estimated_gain": round(1 / clocks / _WITH_FP32_SUMS, 2)}


def estimates(of_slowed: list[Row], of_llama: list[Row]) -> Iterator[Row]:
    """A layer goes by the largest tiles, which depend least on the L2 cache. Nor can it beat cuBLAS's FP16 sums there.

    The rest of the Llama takes the time that it does here, scaled by the speed of memory.
    """
    sizes, here = model_works.LLAMA, typical_rates(ps.detect()[0])
    width, shared = sizes["hidden_size"], sizes["num_key_value_heads"] / sizes["num_attention_heads"]
    each = width * (2 * (1 + shared) * width + 3 * sizes["intermediate_size"])
    gflop = 2e-9 * _TOKENS * (sizes["num_hidden_layers"] * each + width * sizes["vocab_size"])
    for card in _CARDS:
        there, row = typical_rates(CATALOGUE[card]), dict[str, Any](card=card)
        for name in _TYPES:
            gain = next(x["estimated_gain"] for x in of_slowed if x["type"] == name and x["way"].endswith("128x128"))
            row[f"{name} layer"] = round(min(gain, there.f16_f16 / there.f16_f32), 2)
        for theirs, ours in zip(of_llama[::2], of_llama[1::2], strict=True):
            inside, gain = gflop / there.f16_f32, row[f"{theirs['work'].split()[-1]} layer"]
            before, after = (x["ms_outside"] * here.bandwidth_gb_s / there.bandwidth_gb_s for x in (theirs, ours))
            row[f"Llama, {theirs['work']}"] = round((inside + before) / (inside / gain + after), 2)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON record in place of the tables")
    as_json, record = parser.parse_args().json, dict[str, list[Row]]()

    def add(key: str, title: str, rows: Iterator[Row]) -> None:
        record[key] = list(rows)
        if not as_json:
            print_table(title, list(record[key][0]), (list(row.values()) for row in record[key]))

    with without_wgmma():
        add("products", "Products", products())
        add("layers", "Layers", layers())
        add("attention", "Float32 attention", attention())
        add("llama", "The Llama, 8 x 512", llama())
        if torch.cuda.get_device_capability()[0] == 9:
            add("slowed", "With each MMA repeated: useful FLOP for each clock and multiprocessor", slowed())
            add("estimates", "Estimated gains", estimates(record["slowed"], record["llama"]))
    if as_json:
        card = {"card": torch.cuda.get_device_name(), "is_geforce": is_geforce()}
        print(
            json.dumps(
                {**card, "versions": {"precision_select": ps.__version__, "torch": torch.__version__}, **record},
                indent=1,
            )
        )


if __name__ == "__main__":
    main()
