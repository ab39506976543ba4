"""Products with a tolerance beside TF32, CuPy and JAX, and the regret of the automatic choice."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import cupy

import precision_select as ps
from precision_select.algorithms.method import Method
from precision_select.diagnostics.timing import interleaved_us

from .harness import cupy_tf32, error, held_out_shapes, label, print_table, sweep_operands

TOLERANCES = (2e-3, 1e-4, 2e-5)


def wall_us(work: Callable[[], Any], calls: int) -> float:
    """JAX has streams of its own, which CuPy's events do not see."""

    def wait(result: Any) -> None:
        getattr(result, "block_until_ready", cupy.cuda.Device().synchronize)()

    wait(work())
    start = time.perf_counter()
    for _ in range(calls):
        result = work()
    wait(result)
    return (time.perf_counter() - start) * 1e6 / calls


def speed() -> Iterator[list[Any]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    a, b = sweep_operands(1, 4096, 4096, 4096)
    ja, jb = jax.numpy.asarray(a.get()), jax.numpy.asarray(b.T.get())
    contestants = {
        **{
            f"`tolerance={t:g}`{note}, in `{ps.select(a, b, tolerance=t).precision}`": functools.partial(
                ps.matmul, a, b, tolerance=t, check=not note
            )
            for t in TOLERANCES
            for note in ("", ", unchecked")
        },
        "CuPy with TF32": lambda: cupy_tf32(a, b),
        "CuPy": lambda: a @ b,
    }
    for name in ("X3", "X6"):
        product = jax.jit(lambda x, y, name=name: jax.numpy.dot(x, y.T, precision=f"BF16_BF16_F32_{name}"))
        contestants[f"JAX, `BF16_BF16_F32_{name}`"] = functools.partial(product, ja, jb)
    exact = a.astype("d") @ b.astype("d")
    errors = {name: error(cupy.from_dlpack(work()), exact) for name, work in contestants.items()}
    for name, took in interleaved_us(contestants, 15, 6000, timer=wall_us).items():
        yield [name, f"{took:.0f}", f"{errors[name]:.1e}"]


def allowed_times(a: Any, b: Any, tolerance: float, chosen: Iterable[ps.Decision]) -> dict[Method, float]:
    """By method, as two methods may show the same precision."""
    decisions = list(chosen)
    for precision in (p for p in ps.Precision if p != "split_f64"):  # which a bare tolerance never takes
        with contextlib.suppress(ValueError):
            decisions.append(ps.select(a, b, precision=precision, tolerance=tolerance))
    return interleaved_us({x._method: functools.partial(ps.matmul, a, b, precision=x) for x in decisions}, 15, 1000)


def regret() -> Iterator[list[Any]]:
    """The chosen precision's time over the fastest allowed one's, both from the same interleaved run."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        caches = {"before calibration": os.path.join(folder, "empty"), "after calibration": folder}
        os.environ["PRECISION_SELECT_CACHE"] = folder
        ps.calibrate()
        regrets: dict[str, dict[str, float]] = {state: {} for state in caches}
        for index, shape in enumerate(held_out_shapes()):
            a, b = sweep_operands(*shape, transposed=index % 2 == 0)
            for tolerance in TOLERANCES:
                chosen = {}
                for state, cache in caches.items():
                    os.environ["PRECISION_SELECT_CACHE"] = cache
                    chosen[state] = ps.select(a, b, tolerance=tolerance)
                times = allowed_times(a, b, tolerance, chosen.values())
                best = min(times, key=times.__getitem__)
                for state, decision in chosen.items():
                    case = f"{label(*shape)} at {tolerance:.0e}: `{decision._method.name}` for `{best.name}`"
                    regrets[state][case] = times[decision._method] / times[best]
    for state, found in regrets.items():
        deciles, worst = statistics.quantiles(found.values(), n=10), max(found, key=found.__getitem__)
        yield [state, len(found), f"{deciles[4]:.2f}", f"{deciles[8]:.2f}", f"{found[worst]:.2f}", worst]


def main() -> None:
    print_table("4096 x 4096 x 4096 with a tolerance", ["Product", "µs", "Error"], speed())
    print_table("Regret", ["", "Cases", "Median", "9th decile", "Worst", "Worst case"], regret())


if __name__ == "__main__":
    main()
