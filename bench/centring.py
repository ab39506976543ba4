"""What centring and symmetry cost and gain, judged by answers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy

import precision_select as ps

from .harness import cupy_tf32, normal, print_table, race

# A product that is named as attention is not centred, and differs in nothing else.
UNCENTRED = "attention"
PRECISIONS = ("bf16_f32", "f16_f16")


def neighbours() -> Iterator[list[object]]:
    for dimensions in (1024, 4096):
        queries, points = (normal(8192, dimensions) + 10 for _ in "qp")
        squares = cupy.square(points.astype("d")).sum(1)
        products = [
            queries.astype("d") @ points.astype("d").T,
            queries @ points.T,
            cupy_tf32(queries, points.T),
            *(ps.matmul(queries, points.T, precision=p, op=op) for p in PRECISIONS for op in (UNCENTRED, None)),
        ]
        exact, *found = ((squares - 2 * x).argmin(1) for x in products)
        yield [dimensions, *(f"{float((x == exact).mean()):.1%}" for x in found)]


def covariance_error(x: Any, products: Any) -> str:
    wide = x.astype("d")
    found = products.astype("d") / len(x) - cupy.outer(wide.mean(0), wide.mean(0))
    return f"{float(abs(found - cupy.cov(wide.T, ddof=0)).max()):.1e}"


def covariances() -> Iterator[list[object]]:
    for count, features in ((200_000, 512), (20_000, 4096)):
        for every in (1, 2):
            x = normal(count, features)
            x[:, ::every] += cupy.linspace(10, 100, features // every, dtype="f")
            ours = (ps.matmul(x.T, x, precision=precision) for precision in ("accurate", *PRECISIONS))
            name = f"{count} x {features}{', every other with a mean' * (every - 1)}"
            yield [name, *(covariance_error(x, products) for products in (x.T @ x, cupy_tf32(x.T, x), *ours))]


def costs() -> Iterator[list[object]]:
    for precision in PRECISIONS:
        for form in ("a @ b.T", "a @ b"):
            cells = []
            for mean in (0, 10):
                a, b = normal(4096, 4096) + mean, normal(4096, 4096) + mean
                work = partial(ps.matmul, a, b.T if form.endswith("T") else b, precision=precision)
                times = race({"uncentred": partial(work, op=UNCENTRED), "centred": work})
                before, after = times.values()
                cells.append(f"{before:.0f}, {after:.0f} ({after / before - 1:+.0%})")
            yield [f"`{precision}`", f"`{form}`", *cells]


def symmetry() -> Iterator[list[object]]:
    for rows, k in ((8192, 8192), (4096, 4096), (8192, 1024), (8192, 64)):
        x, y = normal(rows, k), normal(rows, k)
        cells = []
        for precision in (*PRECISIONS, "accurate", "split_f64"):
            times = race(
                {name: partial(ps.matmul, x, other.T, precision=precision) for name, other in (("y", y), ("x", x))},
                rounds=5,
            )
            cells.append(f"{times['y']:.0f}, {times['x']:.0f}")
        yield [f"{rows} x {k}", *cells]


def main() -> None:
    each = [f"`{precision}`{way}" for precision in PRECISIONS for way in (", uncentred", "")]
    print_table("Nearest neighbours found, mean 10", ["Dimensions", "FP32", "TF32", *each], neighbours())
    print_table(
        "A one-pass covariance's largest error", ["Data", "FP32", "TF32", "`accurate`", *each[1::2]], covariances()
    )
    print_table("4096³: µs uncentred, and centred", ["Precision", "Product", "Normal data", "Mean 10"], costs())
    print_table("µs for `x @ y.T`, and for `x @ x.T`", ["x", *each[1::2], "`accurate`", "`split_f64`"], symmetry())


if __name__ == "__main__":
    main()
