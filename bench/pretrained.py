"""Pretrained models under `ps.accelerate`, with each card's rounding imitated on the host. It needs no GPU."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import precision_select as ps
from precision_select.algorithms.f16_sums import imitation

from .tables import print_table

TEXT = (Path(__file__).parents[1] / "examples/sample_text.txt").read_text(encoding="utf-8")
CARDS = {"RTX 4090": "rtx4090", "H100": "h100"}


def ways(model: Any) -> Iterator[tuple[str, Callable[[Callable[[], Any]], Any]]]:
    """Each runs some work in its own blocks. The last ones find the model in 16 bits."""
    yield "FP32", lambda work: work()
    for name, dtype in (("BF16", torch.bfloat16), ("FP16", torch.float16)):
        yield f"autocast, {name}", lambda work, dtype=dtype: torch.autocast("cpu", dtype)(work)()
    for name, card in CARDS.items():
        yield f"ours, {name}", lambda work, card=card: ps.override("class", gpu=card)(ps.accelerate(model)(work))()
    yield "ours, `fp8`", lambda work: ps.override("fp8")(ps.accelerate(model)(work))()
    weights = [parameter.data for parameter in model.parameters()]
    for name, dtype in (("BF16", torch.bfloat16), ("FP16", torch.float16)):
        # As it would be loaded, with buffers such as rotary angles left in FP32.
        for parameter, weight in zip(model.parameters(), weights, strict=True):
            parameter.data = weight.to(dtype)
        yield name, lambda work: work()
        yield f"{name}, ours, RTX 4090", lambda work: ps.override("class", gpu="rtx4090")(ps.accelerate()(work))()


@contextlib.contextmanager
def counting_tiles() -> Iterator[list[int]]:
    """Of the tiles with short FP16 sums that are checked: how many are computed twice, and how many there are."""
    counts, check = [0, 0], imitation.failing_tiles

    def counted(*arguments: Any) -> Any:
        fails = check(*arguments)
        counts[:] = counts[0] + int(fails.sum()), counts[1] + fails.size
        return fails

    with mock.patch.object(imitation, "failing_tiles", counted):
        yield counts


@torch.inference_mode()
def measure(model: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
    exact = model(**inputs).logits.double()
    for way, run in ways(model):
        with counting_tiles() as counts:
            found = run(lambda: model(**inputs))
        error = (found.logits.double() - exact).norm() / exact.norm()
        # A few tokens whose logits all move together decide that figure, so it is mostly chance. This one is steady.
        median = ((found.logits.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).median()
        agreed = (found.logits.argmax(-1) == exact.argmax(-1)).double().mean()
        logs = (logits.double().log_softmax(-1) for logits in (found.logits, exact))
        divergence = torch.nn.functional.kl_div(*logs, reduction="none", log_target=True).sum(-1).mean()
        yield [
            way,
            f"{found.loss.float().exp():.3f}",
            f"{divergence:.1e}",
            f"{error:.2e}",
            f"{median:.2e}",
            f"{agreed:.1%}",
            f"{counts[0]} of {counts[1]}" * bool(counts[1]),
        ]


@contextlib.contextmanager
def largest_results(model: Any) -> Iterator[list[float]]:
    found: list[float] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: found.append(float(y.abs().max()))))
        yield found


def main() -> None:
    header = [
        "Way",
        "Perplexity",
        "KL divergence",
        "Logit error",
        "The median token's",
        "Same top token",
        "Tiles computed twice",
    ]
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        print_table(f"{name}, {ids.numel()} tokens", header, measure(model, {"input_ids": ids, "labels": ids}))
    name = "google/flan-t5-base"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    inputs = {"input_ids": ids[:, : ids.numel() // 2], "labels": ids[:, ids.numel() // 2 :].contiguous()}
    with torch.inference_mode(), largest_results(model) as largest:
        model(**inputs)
    title = f"{name}, continuing half of {ids.numel()} tokens; its largest product is {max(largest):.3g}"
    print_table(title, header, measure(model, inputs))


if __name__ == "__main__":
    main()
