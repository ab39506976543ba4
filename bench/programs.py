"""The three plain CuPy programs of examples/: as they are, with CUPY_TF32=1, and through us."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import cupy

import precision_select as ps
from examples import contraction, neighbours, subspace

from .harness import error, in_tf32, print_table, race


class Program(NamedTuple):
    module: ModuleType
    work: Callable[..., Any]
    score: Callable[[Any, Any, Any], str]  # of the data, a result and FP32's
    accept: Callable[[Any, Any, Any], bool] | None  # None: it is not tuned


def as_near(data: Any, found: Any, reference: Any) -> float:
    """The share of neighbours that are FP32's, or nearer: FP32 itself misses a few."""
    queries, points = data
    ours, theirs = (cupy.linalg.norm(queries.astype("d") - points[chosen], axis=1) for chosen in (found, reference))
    return float((ours <= theirs).mean())


def neighbours_score(data: Any, found: Any, reference: Any) -> str:
    exact = neighbours.nearest(*(x.astype("d") for x in data))
    same, true = (float((found == other).mean()) for other in (reference, exact))
    return f"{as_near(data, found, reference):.2%} as near as FP32's; {same:.2%} the same; {true:.2%} FP64's"


def worst_value(found: Any, reference: Any) -> float:
    return float(abs(found / reference - 1).max())


PROGRAMS = [
    Program(neighbours, neighbours.nearest, neighbours_score, lambda *given: as_near(*given) >= 0.999),
    Program(
        subspace,
        subspace.singular_values,
        lambda _, *pair: f"each value within {worst_value(*pair):.1e}",
        lambda _, *pair: worst_value(*pair) <= 1e-4,
    ),
    Program(
        contraction,
        contraction.ladder,
        lambda data, found, _: f"error {error(found, contraction.ladder(*(x.astype('d') for x in data))):.1e}",
        None,
    ),
]


@contextmanager
def through_us(policy: str | None, fast: bool = False) -> Iterator[None]:
    with ps.accelerate(fast=fast), ps.override(policy):
        yield


def within(block: Callable[[], AbstractContextManager[Any]], work: Callable[[], Any]) -> Any:
    with block():
        return work()


def products_ms(work: Callable[[], Any], policy: str | None) -> float:
    """Under the rule `f32`, a recording times CuPy's own products."""
    with through_us(policy):
        work()
        with ps.record() as recording:
            for _ in range(5):
                work()
    return sum(row["time_us"] for row in recording.rows) / 5000


def rows_of(program: Program) -> Iterator[list[Any]]:
    data = program.module.make_data()
    work, policy = partial(program.work, *data), None
    if program.accept:
        print(tuning := ps.tune(work, accept=partial(program.accept, data)), end="\n\n")
        policy = tuning.policy
    ways = {
        "CuPy": (nullcontext, "f32"),
        "`CUPY_TF32=1`": (in_tf32, "f32"),
        "ours": (partial(through_us, None), None),
        "ours, `--fast`": (partial(through_us, None, fast=True), None),
        **({"ours, tuned": (partial(through_us, policy), policy)} if policy else {}),
    }
    reference, times = work(), race({name: partial(within, way[0], work) for name, way in ways.items()}, rounds=5)
    for name, (block, rules) in ways.items():
        result = within(block, work)
        verdict = "" if not program.accept else ": passes" if program.accept(data, result, reference) else ": fails"
        products = within(block, partial(products_ms, work, rules))
        yield [
            program.module.__name__.rpartition(".")[2],
            name,
            f"{products:.2f}",
            f"{times[name] / 1000:.2f}",
            program.score(data, result, reference) + verdict,
        ]


def main() -> None:
    rows = [row for program in PROGRAMS for row in rows_of(program)]
    header = ["Program", "Run as", "Products, ms", "Work, ms", "Result"]
    print_table("Whole programs", header, rows)


if __name__ == "__main__":
    main()
