"""Every benchmark that needs no file, each in a process of its own so that none warms another's caches."""

import subprocess
import sys

for name in (
    "ecosystem",
    "programs",
    "accurate",
    "centring",
    "solvers",
    "hooks",
    "dense",
    "sweep",
    "host_time",
    "weights",
    "fused_shapes",
    "tolerance",
    "float64",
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
):
    subprocess.run([sys.executable, "-m", f"bench.{name}"], check=True)
