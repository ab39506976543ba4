"""Float32 attention in a default block, beside PyTorch's own. Errors are the worst query's, and each gradient's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import precision_select as ps
from precision_select import caches
from precision_select.algorithms.attention import planner, tilings
from precision_select.device.resources import resources_of

from .harness import accelerated, print_table, race_in
from .steps import without_wgmma

SHAPES = (8, 12, 1500, 64), (2, 16, 8192, 64), (4, 32, 2048, 128)


def run(inputs: Sequence[Any], upstream: Any, keywords: dict[str, Any]) -> list[Any]:
    """The result, or with an `upstream` gradient those of the inputs."""
    with torch.set_grad_enabled(upstream is not None):
        result = torch.nn.functional.scaled_dot_product_attention(*inputs, **keywords)
    return [result] if upstream is None else list(torch.autograd.grad(result, inputs, upstream))


def cells(inputs: Sequence[Any], upstream: Any, keywords: dict[str, Any], block: Callable[[], Any]) -> list[str]:
    def first_head(x: Any) -> Any:
        return x[:1, :1].detach().double().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

    with sdpa_kernel(SDPBackend.MATH):
        of_first = {name: x[:1] if torch.is_tensor(x) else x for name, x in keywords.items()}
        exact = run(list(map(first_head, inputs)), first_head(upstream), of_first)

    work, blocks = (
        functools.partial(run, inputs, upstream, keywords),
        {"PyTorch": contextlib.nullcontext, "ours": block},
    )

    def error(way: str) -> float:
        with blocks[way]():
            pairs, axis = zip(work(), exact, strict=True), -1 if upstream is None else None
        return max(float(((x[:1, :1] - y).norm(dim=axis) / y.norm(dim=axis)).detach().max()) for x, y in pairs)

    times = race_in(blocks, work, 5)
    return [
        *(f"{times[way] / 1000:.2f} ({error(way):.0e})" for way in blocks),
        f"{times['PyTorch'] / times['ours']:.2f}",
    ]


def rows(shapes: Sequence[tuple[int, ...]], block: Callable[[], Any] = ps.accelerate) -> Iterator[list[str]]:
    for batch, heads, length, width in shapes:
        *inputs, upstream = (torch.randn(batch, length, heads, width, device="cuda").transpose(1, 2) for _ in range(4))
        padding = torch.arange(length, device="cuda") < torch.randint(
            length // 2, length, (batch, 1, 1, 1), device="cuda"
        )
        cases = {
            "forward": (None, {}),
            "causal": (None, {"is_causal": True}),
            "a padding mask": (None, {"attn_mask": padding}),
            "forward and backward": (upstream, {}),
        }
        for name, (given, keywords) in cases.items():
            label = f"{batch} x {heads} x {length} x {width}"
            yield [label, name, *cells([x.requires_grad_() for x in inputs], given, keywords, block)]


def main() -> None:
    header = ["Batch x heads x length x width", "Work", "PyTorch, ms", "Ours", "Gain"]
    print_table("Float32 attention", header, rows(SHAPES))
    caches.clear()
    resources_of.cache_clear()
    with (
        without_wgmma(),
        mock.patch.object(planner, "tilings_for", lambda _, *rest: tilings.tilings_for((8, 9), *rest)),
    ):
        title = "With a GeForce's tiles and instructions, at this card's rates"
        print_table(title, header, rows(SHAPES, functools.partial(accelerated, "split_tf32")))


if __name__ == "__main__":
    main()
