"""`accurate` beside CuPy's own arithmetic: times, and each element's error as a share of its own terms."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

import precision_select as ps

from .harness import cupy_tf32, label, normal, print_table, race, sweep_operands

SHAPES = [
    *((1, side, side, side) for side in (768, 1024, 2048, 2049, 4096, 8192)),
    *[(1, 768, 768, 400_000), (1, 100_000, 64, 64), (1, 100_000, 256, 256), (1, 100_000, 1024, 1024)],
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
    }


def timed_row(name: str, a: Any, b: Any) -> list[object]:
    ours = partial(ps.matmul, a, b, precision="accurate")
    work = {"ours": ours, "CuPy": lambda: a @ b, "TF32": lambda: cupy_tf32(a, b)}
    errors = {key: element_error(run(), a, b) for key, run in work.items()}
    times, decision = race(work, rounds=7), ps.select(a, b, precision="accurate")
    means = f"{decision.precision}{', one kernel' * ('one kernel' in decision.reason)}"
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


def errors_by_data() -> Iterator[list[object]]:
    for name, make in kinds_of_data(4096, "f").items():
        a, b = make(), make().T.copy()
        results = a @ b, *(ps.matmul(a, b, precision=precision) for precision in ("accurate", "split_f32"))
        thin = ps.matmul(a[:_ROWS], b, precision="accurate")
        yield [name, *(f"{element_error(x, a, b):.0e}" for x in (*results[:2], thin, results[2]))]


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
        errors = {key: float((abs(run() - exact) / terms).max()) for key, run in work.items()}
        yield [
            name,
            *(f"{times[key] / 1000:.1f} ({errors[key]:.0e})" for key in ("accurate", "split")),
            f"{times['CuPy'] / 1000:.1f}",
        ]


def main() -> None:
    print_table(
        "Float32: µs (error)", ["M x N x K", "Means", "`accurate`", "CuPy", "`CUPY_TF32=1`", "Gain"], single_precision()
    )
    print_table(
        "Errors at 4096³", ["Data", "FP32", "`accurate`", "the same, 256 rows", "`split_f32`"], errors_by_data()
    )
    print_table(
        "Float64 at 8192³, as on an RTX 4090: ms (error)",
        ["Data", "`accurate`", "`split_f64`", "CuPy"],
        double_precision(),
    )


if __name__ == "__main__":
    main()
