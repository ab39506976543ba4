"""Every benchmark that needs no file, each in a process of its own so that none warms another's caches.

Name some to run only those.
"""

import subprocess
import sys
import time

NAMES = (
    "ecosystem",
    "programs",
    "choices",
    "accurate",
    "attention",
    "centring",
    "solvers",
    "hooks",
    "dense",
    "sweep",
    "host_time",
    "first_call",
    "watching",
    "weights",
    "fused_shapes",
    "tolerance",
    "float64",
    "estimates",
    "checking",
    "cliffs",
    "calibration",
    "models",
    "geforce",
    "fp8",
    "gguf_model",
    "gguf_opening",
    "accuracy",
    "split_parts",
)

for name in sys.argv[1:] or NAMES:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", f"bench.{name}"], check=True)
    print(f"\nbench.{name} took {time.perf_counter() - start:.0f} s.", flush=True)
