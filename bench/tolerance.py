"""Products with a tolerance beside TF32, CuPy and JAX, and the regret of the automatic choice."""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import cupy
import torch

import precision_select as ps
from precision_select.diagnostics.timing import interleaved_us

from .harness import SWEEP, error, label, print_table, sweep_operands, verdict

TOLERANCES = (2e-3, 1e-4, 2e-5)
TARGETS = {2e-3: {"TF32": 1.1}, 1e-4: {"CuPy": 3.8, "JAX X3": 1.25}, 2e-5: {"CuPy": 2.8, "JAX X6": 1.7}}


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


def tf32_product(a: Any, b: Any) -> Any:
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return torch.mm(a, b)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def speed() -> Iterator[list[Any]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    a, b = sweep_operands(1, 4096, 4096, 4096)
    ja, jb = jax.numpy.asarray(a.get()), jax.numpy.asarray(b.T.get())
    contestants = {
        "TF32": functools.partial(tf32_product, torch.from_dlpack(a), torch.from_dlpack(b)),
        "CuPy": lambda: a @ b,
        **{str(t): functools.partial(ps.matmul, a, b, tolerance=t) for t in TOLERANCES},
    }
    for name in ("X3", "X6"):
        product = jax.jit(lambda x, y, name=name: jax.numpy.dot(x, y.T, precision=f"BF16_BF16_F32_{name}"))
        contestants[f"JAX {name}"] = functools.partial(product, ja, jb)
    exact = a.astype("d") @ b.astype("d")
    errors = {name: error(cupy.from_dlpack(work()), exact) for name, work in contestants.items()}
    times = interleaved_us(contestants, 15, 6000, timer=wall_us)
    for tolerance, targets in TARGETS.items():
        ours = times[str(tolerance)]
        against = (
            f"{verdict(times[peer] / ours, target)} over {peer} ({times[peer]:.0f} µs, {errors[peer]:.1e})"
            for peer, target in targets.items()
        )
        precision = ps.select(a, b, tolerance=tolerance).precision
        yield [f"{tolerance:.0e}", f"`{precision}`", f"{ours:.0f}", f"{errors[str(tolerance)]:.1e}", "; ".join(against)]


def allowed_times(a: Any, b: Any, tolerance: float) -> dict[str, float]:
    contestants = {}
    for precision in ps.Precision:
        try:
            decision = ps.select(a, b, precision=precision, tolerance=tolerance)
        except ValueError:
            continue
        contestants[precision] = functools.partial(ps.matmul, a, b, precision=decision)
    return interleaved_us(contestants, 15, 1000)


def regret() -> Iterator[list[Any]]:
    """The chosen precision's time over the fastest allowed one's, both from the same interleaved run."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        caches = {"before calibration": os.path.join(folder, "empty"), "after calibration": folder}
        os.environ["PRECISION_SELECT_CACHE"] = folder
        ps.calibrate()
        regrets: dict[str, dict[str, float]] = {state: {} for state in caches}
        for shape in SWEEP:
            a, b = sweep_operands(*shape)
            for tolerance in TOLERANCES:
                times = allowed_times(a, b, tolerance)
                for state, cache in caches.items():
                    os.environ["PRECISION_SELECT_CACHE"] = cache
                    chosen, best = ps.select(a, b, tolerance=tolerance).precision, min(times, key=times.__getitem__)
                    case = f"{label(*shape)} at {tolerance:.0e}: `{chosen}` for `{best}`"
                    regrets[state][case] = times[chosen] / times[best]
    for (state, found), most in zip(regrets.items(), (1.3, 1.15), strict=True):
        median, worst = statistics.median(found.values()), max(found, key=found.__getitem__)
        shown = verdict(median, 1.02, "", at_most=True) if state.startswith("after") else f"{median:.3g}"
        yield [state, len(found), shown, verdict(found[worst], most, "", at_most=True), worst]


def main() -> None:
    print_table("4096 x 4096 x 4096 with a tolerance", ["Tolerance", "Precision", "µs", "Error", "Speed-up"], speed())
    print_table("Regret", ["", "Cases", "Median", "Worst", "Worst case"], regret())


if __name__ == "__main__":
    main()
