"""The cost model's gains at 8192³, for cards that we do not own. Nothing runs, and nothing here is a measurement."""

import numpy as np

from precision_select.algorithms.problem import Operand, Problem
from precision_select.runtime.requests import NO_DEVICE, chooser_for
from precision_select.runtime.settings.options import Keywords, checked_options
from precision_select.runtime.settings.snapshots import snapshot

from .tables import print_table

SIDE = 8192
CARDS = ("RTX 3090", "RTX 4090", "RTX 5080", "RTX 5090", "RTX PRO 6000", "DGX Spark", "A100")


def estimate(card: str, dtype: str, precision: str | None) -> tuple[float, str]:
    kind, options = np.dtype(dtype), checked_options(snapshot(), Keywords(precision=precision, gpu=card))
    chooser = chooser_for(Problem(Operand(kind), Operand(kind), 1, SIDE, SIDE, SIDE, kind), NO_DEVICE, options)
    decision = chooser.decide()[0]
    return chooser.estimates.time_us(decision._method, SIDE), decision.precision


def gain(card: str, dtype: str, precision: str | None) -> str:
    (native, _), (ours, name) = estimate(card, dtype, dtype), estimate(card, dtype, precision)
    return f"{native / ours:.1f} in `{name}`, {2e-6 * SIDE**3 / ours:.0f} TFLOP/s"


def main() -> None:
    ways = {"float32": ("float32", "accurate"), "`fast`": ("float32", None), "float64": ("float64", "accurate")}
    print_table(
        "Estimated gains", ["Card", *ways], ([card, *(gain(card, *way) for way in ways.values())] for card in CARDS)
    )


if __name__ == "__main__":
    main()
