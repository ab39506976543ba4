"""Float64 and complex products beside CuPy's, and beside cuBLAS 13's own emulation of FP64."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import precision_select as ps

from .harness import print_table, race

CASES = [
    ("float64", 8192, None),
    ("float64", 4096, None),
    ("float64", 2048, None),
    ("float64", 8192, 1e-13),
    ("float64", 8192, 1e-7),
    ("float64", 8192, 1e-4),
    ("float64", 8192, 1e-2),
    ("complex128", 4096, None),
    ("complex64", 4096, 1e-2),
    ("complex64", 4096, 1e-4),
]
# cuBLAS reads these when it starts, so its emulation runs in another process.
EMULATION = {
    "CUBLAS_EMULATE_DOUBLE_PRECISION": "1",
    "CUBLAS_EMULATION_STRATEGY": "eager",
    "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT": "55",
}
_CORNER = 48


def operands(dtype: str, side: int) -> list[Any]:
    random, real = cupy.random.default_rng(0), np.finfo(dtype).dtype
    return [
        random.standard_normal((side, side * np.dtype(dtype).itemsize // real.itemsize), real).view(dtype) for _ in "ab"
    ]


def corner_error(result: Any, a: Any, b: Any) -> float:
    """Against sums in the host's extended precision."""
    exact = a[:_CORNER].get().astype(np.clongdouble) @ b[:, :_CORNER].get().astype(np.clongdouble)
    return float(np.linalg.norm(result[:_CORNER, :_CORNER].get() - exact) / np.linalg.norm(exact))


def keywords_for(tolerance: float | None) -> dict[str, Any]:
    return {"precision": "fastest", "tolerance": tolerance} if tolerance else {"precision": "split_f64"}


def what_ran(work: Any) -> str:
    with ps.record() as recording:
        work()
    (row,) = recording.rows
    return f"`{row['precision']}`" + row["reason"].partition("; it uses")[2].removesuffix(".").replace(" ", ", ", 1)


def emulated() -> dict[str, str]:
    found = {}
    for side in (8192, 4096):
        a, b = operands("float64", side)
        work = partial(cupy.matmul, a, b)
        found[str(side)] = f"{race({'': work}, 5)['']:.0f} ({corner_error(work(), a, b):.1e})"
    return found


def rows() -> Iterator[list[Any]]:
    command = [sys.executable, "-m", __spec__.name, "emulated"]
    theirs = json.loads(subprocess.run(command, env=os.environ | EMULATION, check=True, stdout=subprocess.PIPE).stdout)
    for dtype, side, tolerance in CASES:
        a, b = operands(dtype, side)
        contestants = {}
        for form, right in (("b", b), ("b.T", b.T)):
            contestants["ours", form] = partial(ps.matmul, a, right, **keywords_for(tolerance))
            contestants["CuPy", form] = partial(cupy.matmul, a, right)
        times = race(contestants, 7)  # type: ignore[arg-type]
        ours, cupys = (
            f"{times[who, 'b']:.0f} ({corner_error(contestants[who, 'b'](), a, b):.1e})" for who in ("ours", "CuPy")
        )
        gains = (f"{times['CuPy', form] / times['ours', form]:.2f}" for form in ("b", "b.T"))
        request = f"`fastest`, {tolerance:g}" if tolerance else "`split_f64`"
        emulation = theirs.get(str(side), "") if dtype == "float64" and not tolerance else ""
        yield [
            f"{dtype}, {side}³",
            request,
            what_ran(contestants["ours", "b"]),
            ours,
            cupys,
            ", ".join(gains),
            emulation,
        ]


def main() -> None:
    header = ["Product", "Request", "Ran in", "Ours", "CuPy", "Gain: `a @ b`, `a @ b.T`", "cuBLAS's emulation"]
    print_table("Float64 and complex, µs", header, rows())


if __name__ == "__main__":
    print(json.dumps(emulated())) if sys.argv[1:] == ["emulated"] else main()
