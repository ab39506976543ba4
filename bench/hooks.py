"""What `ps.accelerate` and `ps.record` cost a CuPy program, and what `ps.einsum` saves on transposed operands."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import cupy

import precision_select as ps
from precision_select.diagnostics.timing import burst_us

from .harness import (
    SWEEP,
    accelerated,
    held_out_shapes,
    host_us,
    label,
    normal,
    print_table,
    race_in,
    sweep_operands,
    timed_with_errors,
)

CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "`a @ b`": lambda a, b: a @ b,
    "`a.dot(b)`": lambda a, b: a.dot(b),
    "`matmul`": lambda a, b: cupy.matmul(a, b),
    "`inner`": lambda a, b: cupy.inner(a, b),
    "`tensordot`": lambda a, b: cupy.tensordot(a, b, 1),
    "`einsum`": lambda a, b: cupy.einsum("...k,...k", a, b),
}
TYPES = ("int32", "float16", "float32", "float64", "complex64")


def speed(work: Callable[[], Any], timer: Any, rounds: int, rules: str | None = None, fast: bool = False) -> float:
    ours = partial(accelerated, rules, fast=fast) if rules else partial(ps.accelerate, fast=fast)
    times = race_in({"theirs": nullcontext, "ours": ours}, work, rounds, timer)
    return times["theirs"] / times["ours"]


def summary(name: str, speeds: dict[str, float]) -> list[Any]:
    worst, values = min(speeds, key=speeds.__getitem__), speeds.values()
    return [name, len(speeds), f"{min(values):.2f} ({worst})", f"{statistics.median(values):.2f}", f"{max(values):.1f}"]


def tiny(rules: str | None, types: tuple[str, ...] = TYPES) -> dict[str, float]:
    found = {}
    for (name, call), dtype, shape in itertools.product(CALLS.items(), types, ((4,), (4, 4))):
        a = cupy.ones(shape, dtype)
        found[f"{name}, {dtype} {shape}"] = speed(partial(call, a, a), host_us, 15, rules)
    return found


def swept(dtype: str, fast: bool = False) -> dict[str, float]:
    found = {}
    for index, shape in enumerate([*SWEEP, *held_out_shapes()]):
        a, b = (x.astype(dtype) for x in sweep_operands(*shape, transposed=index % 2 == 0))
        found[label(*shape)] = speed(partial(CALLS["`a @ b`"], a, b), burst_us, 7, fast=fast)
    return found


@contextmanager
def recording() -> Iterator[None]:
    with ps.accelerate(), ps.record():
        yield


def recorded() -> Iterator[list[Any]]:
    a = normal(64, 64)
    for name, work in (("`ps.matmul`", partial(ps.matmul, a, a)), ("`a @ b`, passed on", lambda: a @ a)):
        without, with_it = race_in({"without": ps.accelerate, "with": recording}, work, 31, host_us).values()
        yield [name, f"{without:.1f}", f"{with_it:.1f}", f"{with_it - without:.1f}"]


def transposed() -> Iterator[list[Any]]:
    for virtual, equation in itertools.product((96, 97), ("ijcd,abcd->ijab", "icjd,acbd->ijab", "cidj,cadb->ijab")):
        sizes = dict.fromkeys("abcd", virtual) | dict.fromkeys("ij", 40)
        arrays = [normal(*(sizes[x] for x in term)) for term in equation.partition("->")[0].split(",")]
        contestants = {
            **{name: partial(ps.einsum, equation, *arrays, precision=name) for name in ("bf16_f32", "f16_f16")},
            "theirs": partial(cupy.einsum, equation, *arrays),
        }
        exact = cupy.einsum(equation, *(x.astype("d") for x in arrays))
        yield [f"`{equation}`", virtual, *timed_with_errors(contestants, exact).values()]


def main() -> None:
    speeds = {
        "tiny": tiny(None),
        "tiny, under a tuned policy": tiny("f32,solver.step:12=bf16", ("int32", "float32", "float64")),
        **{f"the sweeps, {dtype}": swept(dtype) for dtype in ("float32", "float16")},
        "the sweeps, float32, `fast`": swept("float32", fast=True),
    }
    header = ["Products", "Cases", "Least", "Median", "Most"]
    print_table("Speed within accelerate over CuPy's", header, itertools.starmap(summary, speeds.items()))
    print_table("Recording", ["64 x 64 x 64", "Without, µs", "With, µs", "Added"], recorded())
    print_table("Einsum", ["Equation", "a to d", "`bf16_f32`", "`f16_f16`", "`cupy.einsum`"], transposed())


if __name__ == "__main__":
    main()
