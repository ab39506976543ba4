"""The largest singular values of a matrix, by subspace iteration in plain CuPy."""

import cupy
from cupyx.profiler import benchmark

WANTED, BLOCK, ROUNDS = 512, 1024, 4


def make_data() -> tuple[cupy.ndarray]:
    """Its singular values fall like 1 / i."""
    random, rank = cupy.random.default_rng(0), 4096
    left, right = (random.standard_normal(shape, dtype="f") for shape in ((32768, rank), (rank, 8192)))
    return ((left / cupy.arange(1, rank + 1, dtype="f")) @ right,)


def singular_values(a: cupy.ndarray) -> cupy.ndarray:
    basis = cupy.random.default_rng(1).standard_normal((a.shape[1], BLOCK), dtype="f")
    for _ in range(ROUNDS):
        image = a @ basis
        basis = cupy.linalg.qr(a.T @ image)[0]
    image = (a @ basis).astype("d")
    return cupy.linalg.eigvalsh(image.T @ image)[::-1][:WANTED] ** 0.5


if __name__ == "__main__":
    (a,) = make_data()
    values = singular_values(a)
    seconds = benchmark(singular_values, (a,), n_repeat=5, n_warmup=1).gpu_times.mean()
    print(f"singular values from {float(values[0]):.2f} down to {float(values[-1]):.4f}, in {1000 * seconds:.2f} ms")
