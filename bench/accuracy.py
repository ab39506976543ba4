"""Fit the error model's constants (`--fit`), or test `expected_error` on other data than that."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy

import precision_select as ps
from precision_select.algorithms.f16_sums.method import ShortF16Sums
from precision_select.policies.decisions import decision_for

from .harness import print_table

# Large enough that cuBLAS fills the card without cutting K itself, which would flatter the errors.
SIDE = 2048
FIT_K = (32, 128, 512, 2048, 8192, 32768)
TEST_K = (16, 100, 1000, 4096, 20000, 131072)
TOLERANCES = (None, 3e-2, 2e-3, 1e-4, 2e-5, 5e-6)


def _normal(random: Any, k: int) -> Any:
    return random.standard_normal((SIDE, k), dtype=cupy.float32)


def _outlier_channels(random: Any, k: int) -> Any:
    values = _normal(random, k)
    values[:, ::97] *= 300
    return values


KINDS: dict[str, Callable[[Any, int], Any]] = {
    "normal": _normal,
    "all positive": lambda random, k: random.random((SIDE, k), dtype=cupy.float32),
    "constant": lambda random, k: cupy.full((SIDE, k), 1 + float(random.random(1)[0]), cupy.float32),
    "heavy-tailed": lambda random, k: _normal(random, k) * cupy.exp(2 * _normal(random, k)),
    "outlier channels": _outlier_channels,
    "rows of different scale": lambda random, k: _normal(random, k) * 10 ** (3 * _normal(random, 1)),
}

# The reference is FP64, which cannot judge `split_f64`.
PRECISIONS: dict[str, Any] = {precision.value: precision for precision in ps.Precision if precision != "split_f64"}
PRECISIONS["f16_f16, short sums"] = decision_for(ShortF16Sums(ps.Precision.F16_F16))


class Measurement(NamedTuple):
    precision: str
    out_dtype: str
    tolerance: float | None
    measured: float
    expected: float


def reference(a: Any, b: Any) -> tuple[Any, float]:
    """The exact product, and the size that errors are relative to."""
    a, b = a.astype("d"), b.astype("d")
    exact = a @ b
    uncancelled = cupy.sqrt((cupy.square(a).sum(-2) * cupy.square(b).sum(-1)).sum())
    return exact, float(max(cupy.linalg.norm(exact.ravel()), uncancelled))


def contract_error(result: Any, exact: Any, size: float) -> float:
    return float(cupy.linalg.norm((result.astype("d") - exact).ravel())) / size


def measurements(kind: str, k: int) -> Iterator[Measurement]:
    """Each precision and result type, whole and cut to meet each tolerance that it can."""
    random = cupy.random.default_rng(1000 + k)
    a, b = KINDS[kind](random, k), KINDS[kind](random, k).T
    # A power of two keeps the result within FP16's range.
    a *= 2.0 ** -int(cupy.log2(abs(a @ b).max() / 1000))
    exact, size = reference(a, b)
    seen = set()
    for name, precision in PRECISIONS.items():
        for dtype in ("f16", "bf16", "f32", "f64"):
            for tolerance in TOLERANCES:
                try:
                    decision = ps.select(a, b, precision=precision, out_dtype=dtype, tolerance=tolerance)
                except ValueError:
                    continue
                if decision not in seen:
                    seen.add(decision)
                    measured = contract_error(ps.matmul(a, b, precision=decision, out_dtype=dtype), exact, size)
                    yield Measurement(name, dtype, tolerance, measured, decision.expected_error)


def held_out() -> Iterator[list[Any]]:
    found = {(kind, k): list(measurements(kind, k)) for kind in KINDS for k in TEST_K}
    for precision in PRECISIONS:
        own = [(kind, k, m) for (kind, k), ms in found.items() for m in ms if m.precision == precision]
        kind, k, worst = max(own, key=lambda entry: entry[2].measured / entry[2].expected)
        plain = {k: m for kind, k, m in own if kind == "normal" and m.out_dtype == "f32" and m.tolerance is None}
        slack = max(m.expected / m.measured for kind, _, m in own if kind == "normal" and m.measured)
        yield [
            f"`{precision}`",
            len(own),
            f"{plain[4096].measured:.1e}",
            f"{plain[4096].expected:.1e}",
            f"{worst.measured / worst.expected:.2f} ({kind}, K = {k}, {worst.out_dtype})",
            f"{slack:.1f}",
        ]


def fitted() -> Iterator[list[Any]]:
    """The drift of each accumulator: every element is another constant product, of inputs that lose no bits."""
    random = cupy.random.default_rng(1)
    for precision, narrow in (("bf16_f32", "bfloat16"), ("f16_f32", "e"), ("tf32_f32", "e"), ("f32_f32", "f")):
        a, b = ((1 + random.random((SIDE, 1), dtype=cupy.float32)).astype(narrow).astype("f") for _ in range(2))
        drifts = []
        for k in FIT_K:
            result = ps.matmul(cupy.tile(a, k), cupy.tile(b, k).T, precision=precision)
            drifts.append(float(abs(result / (k * a.astype("d") * b.T) - 1).max()) / k)
        yield [f"`{precision}`", *(f"{drift:.2e}" for drift in drifts)]


def main() -> None:
    if "--fit" in sys.argv:
        print_table("Largest relative error over K", ["Precision", *(f"K = {k}" for k in FIT_K)], fitted())
    else:
        header = ["Precision", "Cases", "Normal, K = 4096", "Its estimate", "Largest measured over estimate"]
        print_table("Error estimates", [*header, "Largest estimate over measured, normal data"], held_out())


if __name__ == "__main__":
    main()
