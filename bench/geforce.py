"""The Llama with an RTX 4090's choices, beside autocast: its time here, in GEMMs and outside, and an estimate there.

The estimate gives each layer's arithmetic that card's published rate, and all else its memory's speed.
"""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import precision_select as ps
from precision_select import caches
from precision_select.hardware.catalogue import CATALOGUE, typical_rates

from .harness import print_table, race
from .models import WORKS, built, contestant, error, peer_of

_TOKENS = 8 * 512
_WAYS = [way + form for form in ("", ", compiled") for way in ("autocast", "ours, as an RTX 4090")]
_GEMM, _ATTENTION = re.compile("nvjet|gemm|xmma"), re.compile("sdpa|flash|fmha")


def first_run(run: Callable[[], Any]) -> tuple[Any, set[str]]:
    """Its result, and the layers that accumulate in FP16. The log names them; a recording would change the graph."""
    logger = logging.getLogger("precision_select")
    caches.clear()
    logger.setLevel(logging.DEBUG)
    with mock.patch.object(logger, "info") as log:
        result = run()
    logger.setLevel(logging.NOTSET)
    return result, {call.args[1].split()[0] for call in log.call_args_list if ": f16_f16 because" in call.args[1]}


def kernels_ms(run: Callable[[], Any]) -> tuple[float, float]:
    """In the layers' GEMMs, and in all other kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    times = {event.key: event.device_time_total / 1000 for event in profile.key_averages()}
    gemms = sum(time for name, time in times.items() if _GEMM.search(name) and not _ATTENTION.search(name))
    return gemms, sum(times.values()) - gemms


def rows() -> Iterator[list[Any]]:
    of = built(WORKS["batch"])
    layers = {path: x for path, x in of.model.named_modules() if isinstance(x, torch.nn.Linear)}
    gflop = {path: 2e-9 * _TOKENS * layer.weight.numel() for path, layer in layers.items()}
    contestants, exact = {way: contestant(way, of) for way in _WAYS}, contestant("plain", of)()
    firsts = {way: first_run(run) for way, run in contestants.items()}
    times, there, here = race(contestants, 7), typical_rates(CATALOGUE["RTX 4090"]), typical_rates(ps.detect()[0])
    for way, (result, lowered) in firsts.items():
        (gemms, others), in_f16 = kernels_ms(contestants[way]), sum(gflop[path] for path in lowered)
        estimate = in_f16 / there.f16_f16 + (sum(gflop.values()) - in_f16) / there.bf16_f32
        estimate += others * here.bandwidth_gb_s / there.bandwidth_gb_s
        measured = (
            f"{times[way] / 1000:.1f}",
            f"{times[way] / times[peer_of(way, _WAYS)]:.2f}",
            f"{gemms:.1f}",
            f"{others:.1f}",
        )
        yield [way, *measured, f"{error(result, exact):.1e}", f"{in_f16 / sum(gflop.values()):.0%}", f"{estimate:.0f}"]


def main() -> None:
    header = ["Way", "ms", "Over autocast's", "In GEMMs", "Outside", "Error", "In `f16_f16`", "Estimate there, ms"]
    print_table("Llama, 8 x 512", header, rows())


if __name__ == "__main__":
    main()
