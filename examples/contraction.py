"""The costliest term of a coupled-cluster iteration, in plain CuPy. Without a GPU, NumPy runs a small one."""

import time
from typing import Any

import numpy as np

try:
    import cupy

    xp = cupy if cupy.is_available() else np
except ImportError:
    xp = np

OCCUPIED, VIRTUAL, REPEATS = (8, 16, 100) if xp is np else (40, 96, 2000)


def make_data() -> tuple[Any, Any]:
    random = xp.random.default_rng(0)
    amplitudes = random.standard_normal((OCCUPIED, OCCUPIED, VIRTUAL, VIRTUAL), dtype="f")
    return amplitudes, random.standard_normal((VIRTUAL,) * 4, dtype="f")


def ladder(amplitudes: Any, integrals: Any) -> Any:
    return xp.einsum("ijcd,abcd->ijab", amplitudes, integrals)


if __name__ == "__main__":
    (amplitudes, integrals), start = make_data(), time.perf_counter()
    for _ in range(REPEATS):
        term = ladder(amplitudes, integrals)
    norm, first = float(xp.linalg.norm(term.ravel())), term.ravel()[:3].tolist()
    print(
        f"norm {norm:.1f}, first {first[0]:.3f} {first[1]:.3f} {first[2]:.3f}, in {time.perf_counter() - start:.1f} s"
    )
