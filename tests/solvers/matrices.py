"""Matrices that are hard to factor, in float64."""

import numpy as np

from precision_select.dtypes import unit_roundoff

from ..support import normal


def roundings(count, dtype):
    return count * unit_roundoff(np.dtype(dtype))


def orthogonal(m, n, seed=0, dtype="d"):
    """Complex if that type is."""
    return np.linalg.qr(normal(m, n, dtype=np.result_type(dtype, "d"), seed=seed))[0]


def with_values(m, n, values, dtype="d"):
    return orthogonal(m, n, 0, dtype) * values @ orthogonal(n, n, 1, dtype)


def conditioned(m, n, condition, dtype="d"):
    return with_values(m, n, np.geomspace(1, 1 / condition, n), dtype)


def definite(n, condition, dtype="d"):
    root = conditioned(n, n, condition**0.5, dtype)
    return root @ root.conj().T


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
    return a.astype({"f": "d", "d": "g", "F": "D", "D": "G"}[a.dtype.char])
