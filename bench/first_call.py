"""A process's first product, with nothing compiled or timed yet, and with the caches on disk filled."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from .tables import print_table

CALLS = {
    "`ps.matmul`, `bf16_f32`": "ps.matmul(a, b)",
    "`f16_f16`": "ps.matmul(a, b, precision='f16_f16')",
    "`a @ b` in a block": "with ps.accelerate(): a @ b",
    "with a tolerance": "ps.matmul(a, b, tolerance=1e-4)",
    "float64 as on an RTX 4090": "ps.matmul(x, y, precision='accurate', gpu='RTX 4090')",
    "Q4_K, one token": "ps.linear(a[:1], w)",
    "Q4_K, 128 tokens": "ps.linear(a[:128], w)",
}
CACHES = "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "PRECISION_SELECT_CACHE"
PROGRAM = """
import time, cupy, numpy, precision_select as ps
a, b, x, y = (cupy.asarray(numpy.random.default_rng(0).standard_normal((4096, 4096), kind)) for kind in "ffdd")
w = ps.quantized(cupy.asarray(numpy.zeros((14336, 2304), "B")), "q4_k", shape=(14336, 4096))
start = time.perf_counter()
{}
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def cold_and_warm(call: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: str(Path(folder, name)) for name in CACHES}
        command = sys.executable, "-c", PROGRAM.format(call)
        return [f"{float(subprocess.check_output(command, env={**os.environ, **caches})):.2f}" for _ in range(2)]


def start_seconds(*launcher: str) -> float:
    """Of a program that only imports CuPy."""
    with tempfile.NamedTemporaryFile(suffix=".py", buffering=0) as program:
        program.write(b"import cupy")
        command = sys.executable, *launcher, program.name
        return statistics.median(timeit.repeat(lambda: subprocess.check_call(command), number=1, repeat=5))


def main() -> None:
    cold_and_warm(next(iter(CALLS.values())))  # so that the libraries' files are in memory
    rows = ([name, *cold_and_warm(call)] for name, call in CALLS.items())
    print_table("The first call, in seconds", ["Call", "Cold", "Warm"], rows)
    print(f"`run` starts a program {start_seconds('-m', 'precision_select', 'run') - start_seconds():.2f} s later.")


if __name__ == "__main__":
    main()
