"""The automatic choice over forty shapes, beside CuPy with and without TF32. `python -m bench.sweep [PLOT.png]`"""

import statistics
import sys
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

import precision_select as ps

from .harness import SWEEP, cupy_tf32, error, label, print_table, race, sweep_operands

FORMS = {"a @ b": False, "a @ b.T": True}
MARKS = {"ours": ("o", "tab:blue"), "CuPy with TF32": ("x", "tab:orange"), "CuPy": ("|", "grey")}


class Result(NamedTuple):
    times: dict[str, float]
    errors: dict[str, float]


def measure(shape: tuple[int, ...], transposed: bool) -> Result:
    a, b = sweep_operands(*shape, transposed)
    contestants = {"ours": lambda: ps.matmul(a, b), "CuPy with TF32": lambda: cupy_tf32(a, b), "CuPy": lambda: a @ b}
    exact = a.astype("d") @ b.astype("d")
    return Result(race(contestants, 9), {name: error(work(), exact) for name, work in contestants.items()})


def summary(form: str, results: list[Result], peer: str) -> list[Any]:
    gains = [result.times[peer] / result.times["ours"] for result in results]
    worst = label(*SWEEP[gains.index(min(gains))])
    return [f"`{form}`", peer, f"{min(gains):.2f} ({worst})", f"{statistics.median(gains):.2f}", f"{max(gains):.1f}"]


def plot(found: dict[str, list[Result]], path: str) -> None:
    figure = Figure(figsize=(11, 9), layout="constrained")
    *panels, errors = figure.subplots(1, len(found) + 1, sharey=True)
    for axes, (form, results) in zip(panels, found.items(), strict=True):
        for name, (marker, colour) in MARKS.items():
            gains = [result.times["CuPy"] / result.times[name] for result in results]
            axes.plot(gains, range(len(SWEEP)), marker, color=colour)
        axes.set(xscale="log", xticks=(0.5, 1, 2, 5, 10), xlabel="speed over CuPy's", title=form)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}x"), minor_formatter=NullFormatter())
    for name, (marker, colour) in MARKS.items():
        worst = [max(result.errors[name] for result in pair) for pair in zip(*found.values(), strict=True)]
        errors.plot(worst, range(len(SWEEP)), marker, color=colour, label=name)
    errors.set(xscale="log", xlabel="relative error against FP64", title="the larger error of the two")
    panels[0].set_yticks(range(len(SWEEP)), [label(*shape) for shape in SWEEP], fontsize=8)
    panels[0].set(ylim=(len(SWEEP) - 0.5, -0.5), ylabel="M x N x K")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(MARKS))
    figure.savefig(path, dpi=90)


def main() -> None:
    found = {form: [measure(shape, transposed) for shape in SWEEP] for form, transposed in FORMS.items()}
    rows = (summary(form, results, peer) for form, results in found.items() for peer in list(MARKS)[1:])
    print_table("Sweep: our speed over the peer's", ["Form", "Peer", "Least", "Median", "Most"], rows)
    if len(sys.argv) > 1:
        plot(found, sys.argv[1])


if __name__ == "__main__":
    main()
