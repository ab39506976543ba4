"""Each query's nearest point, in plain CuPy.

The points lie far from the origin, so their products differ only in the fourth digit.
"""

import cupy
from cupyx.profiler import benchmark


def make_data() -> tuple[cupy.ndarray, cupy.ndarray]:
    random = cupy.random.default_rng(0)
    queries, points = (10 + random.standard_normal((count, 1024), dtype="f") for count in (8192, 32768))
    return queries, points


def nearest(queries: cupy.ndarray, points: cupy.ndarray) -> cupy.ndarray:
    closeness = queries @ points.T
    closeness -= (points**2).sum(axis=1) / 2
    return closeness.argmax(axis=1)


if __name__ == "__main__":
    queries, points = make_data()
    distances = cupy.linalg.norm(queries - points[nearest(queries, points)], axis=1)
    seconds = benchmark(nearest, (queries, points), n_repeat=20, n_warmup=1).gpu_times.mean()
    print(f"mean distance {float(distances.mean()):.4f}, in {1000 * seconds:.2f} ms")
