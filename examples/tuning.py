"""A small tuning: on the GPU if there is one, and otherwise on the host, which imitates an RTX 4090."""

from typing import Any

import numpy as np

import precision_select as ps

try:
    import cupy

    has_gpu = cupy.is_available()
except ImportError:
    has_gpu = False

xp, side = (cupy, 4096) if has_gpu else (np, 1280)
random = xp.random.default_rng(0)
inputs, weights = (random.standard_normal((side, side), dtype="f") for _ in range(2))
points = 10 + random.standard_normal((side, side), dtype="f")


def features() -> Any:
    return xp.tanh(ps.matmul(inputs, weights) / side**0.5)


def squared_distances() -> Any:
    """These are small differences of large numbers, so their error is far above the product's."""
    squares = (points**2).sum(axis=1)
    return squares[:, None] + squares - 2 * ps.matmul(points, points.T)


print(ps.tune(lambda: (features(), squared_distances()), tolerance=5e-3, gpu=None if has_gpu else "RTX 4090"))
