"""The costliest term of a coupled-cluster iteration, in plain CuPy."""

import cupy
from cupyx.profiler import benchmark

OCCUPIED, VIRTUAL = 40, 96


def make_data() -> tuple[cupy.ndarray, cupy.ndarray]:
    random = cupy.random.default_rng(0)
    amplitudes = random.standard_normal((OCCUPIED, OCCUPIED, VIRTUAL, VIRTUAL), dtype="f")
    return amplitudes, random.standard_normal((VIRTUAL,) * 4, dtype="f")


def ladder(amplitudes: cupy.ndarray, integrals: cupy.ndarray) -> cupy.ndarray:
    return cupy.einsum("ijcd,abcd->ijab", amplitudes, integrals)


if __name__ == "__main__":
    data = make_data()
    norm = cupy.linalg.norm(ladder(*data).ravel())
    seconds = benchmark(ladder, data, n_repeat=1000, n_warmup=1).gpu_times.mean()
    print(f"norm {float(norm):.1f}, in {1000 * seconds:.2f} ms")
