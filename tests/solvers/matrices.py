"""Matrices that are hard to factor, in float64."""

import numpy as np

from precision_select.dtypes import unit_roundoff

from ..support import normal


def roundings(count, dtype):
    return count * unit_roundoff(np.dtype(dtype))


def orthogonal(m, n, seed=0):
    return np.linalg.qr(normal(m, n, dtype="d", seed=seed))[0]


def conditioned(m, n, condition):
    return orthogonal(m, n) * np.geomspace(1, 1 / condition, n) @ orthogonal(n, n, seed=1)


def definite(n, condition):
    root = conditioned(n, n, condition**0.5)
    return root @ root.T


def kernel(n, jitter, width=1.0):
    points = np.random.default_rng(0).random((n, 4))
    return np.exp(-np.square(points[:, None] - points).sum(-1) / (2 * width**2)) + jitter * np.eye(n)


def units(n, decades):
    return 10 ** np.random.default_rng(1).permutation(np.linspace(-decades, decades, n))


def with_junk(a, keeps_lower):
    """NaN in the triangle that must not be read."""
    return np.where(np.tri(len(a), dtype=bool) if keeps_lower else np.tri(len(a), dtype=bool).T, a, np.nan).astype(
        a.dtype
    )


def wider(a):
    return a.astype(np.float64 if a.dtype == np.float32 else np.longdouble)
