"""Errors on GPT-2's layers, from the file that `bench.capture_layers` saves."""

import sys
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import precision_select as ps
from precision_select.diagnostics.compare import errors_against

from .accuracy import contract_error, reference
from .harness import label, print_table

SHOWN = (None, "f16_f16", "bf16_f32", "f16_f32", "split_f32", "f32_f32")


def layers(path: str) -> Iterator[tuple[str, Any, Any, Any]]:
    """A name, the activations, the weight, and its values."""
    with np.load(path) as arrays:
        for key in arrays:
            kind, name = key.split()
            if kind != "x":
                x, stored = cupy.asarray(arrays[f"x {name}"]), cupy.asarray(arrays[key])
                weight = stored if kind == "f32" else ps.quantized(stored, kind, (len(stored), x.shape[1]))
                yield (
                    f"{name.removeprefix('transformer.')}, {kind}",
                    x,
                    weight,
                    stored if kind == "f32" else weight.dequantize(),
                )


def rows(path: str) -> Iterator[list[Any]]:
    for name, x, weight, values in layers(path):
        exact, size = reference(x, values.T)
        cells, share = [], 0.0
        for precision in SHOWN:
            found = errors_against(ps.linear(x, weight, precision=precision).get(), exact.get())
            assert not found["non_finite_mismatches"]
            cells.append(f"{found['error']:.1e} ({found['worst_row_error']:.1e})")
        for precision in ps.Precision:
            for dtype in ("f16", "bf16", "f32"):
                decision = ps.select(x, weight.T, precision=precision, out_dtype=dtype)
                result = ps.linear(x, weight, precision=decision, out_dtype=dtype)
                share = max(share, contract_error(result, exact, size) / decision.expected_error)
        shape, automatic = label(len(x), *weight.shape), ps.select(x, weight.T).precision
        yield [name, shape, f"{float(abs(exact).max()):.0f}", f"`{automatic}`: {cells[0]}", *cells[1:], f"{share:.2f}"]


def main(path: str) -> None:
    header = ["Layer", "M x N x K", "Largest result", "Automatic", *(f"`{name}`" for name in SHOWN[1:])]
    print_table("Error in norm (worst row)", [*header, "Most of `expected_error`"], rows(path))


if __name__ == "__main__":
    main(sys.argv[1])
