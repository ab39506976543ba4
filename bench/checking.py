"""What measuring a tolerance and balancing along K cost, and what they catch."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import cupy

import precision_select as ps
from precision_select.algorithms.passes import staging
from precision_select.runtime.recording.observers import Observation, observing

from .accuracy import contract_error, reference
from .harness import SWEEP, error, label, normal, print_table, race, sweep_operands

SIDE = 1024


def mixed_units(m: int, n: int, k: int) -> tuple[Any, Any]:
    units = cupy.logspace(-6, 6, k, dtype="f")
    return normal(m, k) * units, (normal(n, k) / units).T


def two_values(k: int) -> tuple[Any, Any]:
    ones = (normal(SIDE, k) > 0.5244).astype("f")  # 30% of them
    return (ones - ones.mean(1, keepdims=True)) / ones.std(1, keepdims=True), 100 + normal(k, SIDE)


def huge_term(k: int) -> tuple[Any, Any]:
    a = cupy.ones((SIDE, k), "f")
    a[:, 0] = 33000
    return a, cupy.full((k, SIDE), 1.00146, "f")


def final_decision(a: Any, b: Any, **keywords: Any) -> tuple[ps.Decision, Any]:
    seen: list[Observation] = []
    with observing(seen.append):
        result = ps.matmul(a, b, **keywords)
    return seen[0].decision, result


def hard_data() -> Iterator[list[Any]]:
    for name, (a, b), tolerance, gpu in (
        ("two values, standardised, by 100 + normal; K = 4096", two_values(4096), 1e-2, None),
        ("the same; K = 100,000", two_values(100_000), 2e-3, None),
        ("units from 1e-6 to 1e6; K = 2048", mixed_units(SIDE, SIDE, 2048), 1e-4, None),
        ("ones and one 33000, by 1.00146; K = 5000, as on an RTX 4090", huge_term(5000), 2e-5, "RTX 4090"),
    ):
        exact, cells = reference(a, b), []
        for check in (False, True):
            decision, result = final_decision(a, b, tolerance=tolerance, gpu=gpu, check=check, op=name)
            cells.append(f"{contract_error(result, *exact):.1e} in `{decision.precision}`")
        yield [name, f"{tolerance:.0e}", *cells]


def check_cost() -> Iterator[list[Any]]:
    for side in (1024, 4096, 8192):
        for transposed in (False, True):
            a, b = sweep_operands(1, side, side, side, transposed)
            product = partial(ps.matmul, a, b, precision="bf16", tolerance=1e-2)
            without, checked = race({check: partial(product, check=check) for check in (False, True)}).values()
            form = "`a @ b.T`" if transposed else "`a @ b`"
            yield [label(side, side, side), form, f"{without:.0f}", f"{checked:.0f}", f"{checked - without:.0f}"]


def balancing_cost() -> Iterator[list[Any]]:
    for precision, shape in (
        *(("f16_f16", shape) for shape in ((2048,) * 3, (4096,) * 3, (4096, 4096, 14336), (8192,) * 3)),
        *((precision, (4096,) * 3) for precision in ("f16_f32", "split_f32")),
    ):
        ordinary, mixed = sweep_operands(1, *shape), mixed_units(*shape)
        # `check` does nothing without a tolerance, but gives the unbalanced product a route of its own.
        unbalanced = partial(ps.matmul, *ordinary, precision=precision, check=False)
        with mock.patch.object(staging, "reserve_balance", return_value=None):
            unbalanced()
        product = partial(ps.matmul, precision=precision)
        times = race({"without": unbalanced, "with": partial(product, *ordinary), "mixed": partial(product, *mixed)})
        miss = error(product(*mixed), mixed[0].astype("d") @ mixed[1].astype("d"))
        added = f"{times['with'] / times['without'] - 1:.1%}"
        yield [
            label(*shape),
            f"`{precision}`",
            f"{times['without']:.0f}",
            f"{times['with']:.0f}",
            added,
            f"{times['mixed']:.0f}",
            f"{miss:.1e}",
        ]


def redone() -> Iterator[list[Any]]:
    """A product is redone without need if its first attempt was within the tolerance."""
    counts = {name: [0, 0, 0] for name in ("`tolerance=`", "`fastest`", "`fastest`, as on an RTX 4090")}
    for shape in SWEEP:
        a, b = sweep_operands(*shape)
        exact = reference(a, b)
        for tolerance in (1e-2, 5e-3, 2e-3, 1e-3, 1e-4, 2e-5):
            modes = ({}, {"precision": "fastest"}, {"precision": "fastest", "gpu": "RTX 4090"})
            for count, keywords in zip(counts.values(), modes, strict=True):
                keywords = {**keywords, "tolerance": tolerance, "op": str(shape)}
                first = ps.select(a, b, **keywords)
                final, result = final_decision(a, b, **keywords)
                count[0] += 1
                count[1] += final != first and contract_error(ps.matmul(a, b, precision=first), *exact) <= tolerance
                count[2] += contract_error(result, *exact) > tolerance
    yield from ([name, *count] for name, count in counts.items())


def main() -> None:
    print_table("Hard data", ["Operands", "Tolerance", "`check=False`", "Checked"], hard_data())
    print_table("The check, in BF16", ["M x N x K", "Form", "Without, µs", "With, µs", "Added"], check_cost())
    header = ["M x N x K", "Precision", "Without, µs", "With, µs", "Added", "Mixed units, µs", "Their error"]
    print_table("Balancing", header, balancing_cost())
    print_table(
        "Normal data over the sweep", ["Request", "Products", "Redone without need", "Over the tolerance"], redone()
    )


if __name__ == "__main__":
    main()
