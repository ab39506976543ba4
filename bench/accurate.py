"""`accurate` beside CuPy's own arithmetic: times, and each element's error as a share of its own terms."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

import precision_select as ps

from .harness import cupy_tf32, label, normal, print_table, race, sweep_operands
from .steps import plan_of, step_times, without_wgmma

SHAPES = [
    *((1, side, side, side) for side in (768, 1024, 2048, 2049, 4096, 8192)),
    *[
        (1, 12288, 768, 768),
        (1, 768, 768, 400_000),
        (1, 100_000, 64, 64),
        (1, 100_000, 256, 256),
        (1, 100_000, 1024, 1024),
    ],
    *[(1, 16384, 16384, 256), (1, 8192, 64, 8192), (64, 512, 512, 512)],
]
_ROWS = 256  # of each result, that errors are taken over


def element_error(result: Any, a: Any, b: Any) -> float:
    """With the allowances that float32 has at the end of its range."""
    a, b = (x.astype(cupy.result_type(x, "d")) for x in (a[..., :_ROWS, :], b))
    terms = cupy.maximum(abs(a), 1e-33 * (a != 0)) @ cupy.maximum(abs(b), 1e-33 * (b != 0))
    return float(((abs(result[..., :_ROWS, :] - a @ b) - 1e-37) / cupy.where(terms, terms, 1)).max())


def kinds_of_data(side: int, dtype: str) -> dict[str, Callable[[], Any]]:
    def values() -> Any:
        return normal(side, side).astype(dtype)

    def kernel() -> Any:
        points = cupy.random.default_rng(0).random((side, 2), dtype=dtype)
        return cupy.exp(-100 * cupy.square(points[:, None] - points).sum(-1))

    def softmax() -> Any:
        weights = cupy.exp(8 * values())
        return weights / weights.sum(1, keepdims=True)

    return {
        "normal": values,
        "mean 10": lambda: values() + 10,
        "exp(3 x normal)": lambda: cupy.exp(3 * values()),
        "lower triangular": lambda: cupy.tril(values()),
        "narrow kernel": kernel,
        "softmax": softmax,
        "one-hot": lambda: cupy.eye(side, dtype=dtype)[cupy.random.default_rng(0).integers(side, size=side)],
    }


def timed_row(name: str, a: Any, b: Any) -> list[object]:
    ours = partial(ps.matmul, a, b, precision="accurate")
    work = {"ours": ours, "CuPy": lambda: a @ b, "TF32": lambda: cupy_tf32(a, b)}
    errors = {key: element_error(run(), a, b) for key, run in work.items()}
    times, means = race(work, rounds=7), ps.select(a, b, precision="accurate").precision
    return [
        name,
        means,
        *(f"{times[key]:.0f} ({errors[key]:.0e})" for key in work),
        f"{times['CuPy'] / times['ours']:.2f}",
    ]


def single_precision() -> Iterator[list[object]]:
    for shape in SHAPES:
        yield timed_row(label(*shape), *sweep_operands(*shape, transposed=False))
    yield timed_row("4096 x 4096 x 4096, `a @ b.T`", *sweep_operands(1, 4096, 4096, 4096))
    yield timed_row("the same, complex64", *(normal(4096, 4096) + 1j * normal(4096, 4096) for _ in "ab"))
    x, tall = normal(8192, 8192), normal(400_000, 768)
    yield timed_row("`x @ x.T`, 8192 x 8192", x, x.T)
    yield timed_row("`x.T @ x`, 400000 x 768", tall.T, tall)


def by_data() -> Iterator[list[object]]:
    for name, make in kinds_of_data(4096, "f").items():
        a, b = make(), normal(4096, 4096) if name == "one-hot" else make().T.copy()
        work = {
            "accurate": partial(ps.matmul, a, b, precision="accurate"),
            "CuPy": partial(cupy.matmul, a, b),
            "split": partial(ps.matmul, a, b, precision="split_f32"),
        }
        errors, times = {key: element_error(run(), a, b) for key, run in work.items()}, race(work, rounds=7)
        cells = (f"{times[key]:.0f} ({max(errors[key], 0):.0e})" for key in work)
        yield [name, *cells, f"{times['CuPy'] / times['accurate']:.2f}"]


def geforce_form() -> Iterator[list[object]]:
    """With the instructions that a GeForce has, but at this card's rates."""
    a, b, out = (normal(4096, 4096) for _ in range(3))
    with without_wgmma():
        plan = plan_of(partial(ps.matmul, a, b, precision="split_tf32", gpu="RTX 4090", out=out))
    for name, time in (times := step_times(plan, a=a, b=b, out=out)).items():
        yield [name, f"{time:.0f}", f"{2e-6 * 4096**3 / time:.0f}" if time == max(times.values()) else ""]


def memory() -> Iterator[list[object]]:
    pool, wide = cupy.get_default_memory_pool(), normal(16384, 16384)
    thin, weights = normal(16384, 2048), normal(4096, 4096)
    rows = wide.reshape(-1, 4096)
    for name, pairs in {
        "16384 x 2048 x 16384": [(wide, thin)],
        "64 products with growing M": [(rows[: 192 * i], weights) for i in range(1, 65)],
    }.items():
        found = []
        for block in (contextlib.nullcontext, ps.accelerate):
            pool.free_all_blocks()
            before = pool.total_bytes()
            with block():
                for a, b in pairs:
                    a @ b
            found.append((pool.total_bytes() - before) // 2**20)
        yield [name, *found]


def double_precision() -> Iterator[list[object]]:
    """Its errors are against native FP64, so they hold that one's too."""
    for name, make in kinds_of_data(8192, "d").items():
        a, b = make(), make().T.copy()
        work = {
            "accurate": partial(ps.matmul, a, b, precision="accurate", gpu="RTX 4090"),
            "split": partial(ps.matmul, a, b, precision="split_f64"),
            "CuPy": partial(cupy.matmul, a, b),
        }
        exact, terms, times = a @ b, abs(a) @ abs(b), race(work, rounds=3)
        errors = {key: float((abs(run() - exact) / cupy.where(terms, terms, 1)).max()) for key, run in work.items()}
        yield [
            name,
            *(f"{times[key] / 1000:.1f} ({errors[key]:.0e})" for key in ("accurate", "split")),
            f"{times['CuPy'] / 1000:.1f}",
        ]


def main() -> None:
    print_table(
        "Float32: µs (error)", ["M x N x K", "Means", "`accurate`", "CuPy", "`CUPY_TF32=1`", "Gain"], single_precision()
    )
    print_table("At 4096³: µs (error)", ["Data", "`accurate`", "CuPy", "`split_f32`", "Gain"], by_data())
    print_table("The steps at 4096³, as on an RTX 4090", ["Step", "µs", "TFLOP/s"], geforce_form())
    print_table("What CuPy's pool grows by, in MiB", ["Work", "Plain", "In a block"], memory())
    print_table(
        "Float64 at 8192³, as on an RTX 4090: ms (error)",
        ["Data", "`accurate`", "`split_f64`", "CuPy"],
        double_precision(),
    )


if __name__ == "__main__":
    main()
