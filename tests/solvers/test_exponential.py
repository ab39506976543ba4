"""The matrix exponential, against higher precision and beside PyTorch's own."""

import numpy as np
import pytest

from ..support import error, normal, wide
from .matrices import definite, roundings, wider

N = 128


def generator(rate):
    """Of a Markov chain."""
    a = abs(normal(N, N, dtype="d")) * rate / N
    return a - np.diag(a.sum(1))


MATRICES = {
    **{f"norm {x}": lambda dtype, x=x: abs(normal(N, N)) * x / N for x in (1e-3, 0.03, 0.2, 0.6, 1.3)},
    "normal": lambda dtype: normal(N, N, dtype=dtype) / N**0.5,
    "large": lambda dtype: normal(N, N, dtype=dtype) * 2,
    "positive": lambda dtype: abs(normal(N, N)) / 8,
    "decaying": lambda dtype: -30 * definite(N, 3, dtype),
    "a rotation": lambda dtype: 5 * ((a := normal(N, N, dtype=dtype)) - a.conj().T),
    "a Markov chain": lambda dtype: generator(3000),
    "a heat equation": lambda dtype: 100 * (np.eye(N, k=1) + np.eye(N, k=-1) - 2 * np.eye(N)),
    "triangular": lambda dtype: np.triu(normal(N, N, dtype=dtype)),
    "far from normal": lambda dtype: np.kron(np.eye(N // 2), [[1, 1e4], [0, -1]]),
}


def exponential(a):
    squarings = max(int(np.log2(abs(a).sum(0).max())) + 2, 0)
    scaled, identity = wider(a) / 2**squarings, np.eye(len(a))
    change = scaled / 18
    for k in range(17, 0, -1):
        change = scaled @ (identity + change) / k
    for _ in range(squarings - 6):
        change = 2 * change + change @ change
    return wide(np.linalg.matrix_power(identity + change, 2 ** min(squarings, 6)))


@pytest.mark.parametrize("dtype", "fdF")
@pytest.mark.parametrize("name", MATRICES)
def test_it_is_as_accurate_as_pytorchs(pytorch, name, dtype):
    found, exact = pytorch.of("matrix_exp", a := MATRICES[name](dtype).astype(dtype)), exponential(a)
    assert pytorch.ran and pytorch.row["precision"].startswith("split") and pytorch.layouts[0] == pytorch.layouts[1]
    assert error(found, exact) < 10 * max(error(pytorch.theirs[0], exact), roundings(1, dtype))


@pytest.mark.parametrize("flaw", ["zeros", "overflow", "underflow", "a NaN"])
def test_a_result_that_cannot_be_checked_is_pytorchs(pytorch, flaw):
    a = normal(N, N) * (flaw != "zeros") + {"overflow": 200, "underflow": -200}.get(flaw, 0) * np.eye(N, dtype="f")
    a[3, 4] *= np.nan if flaw == "a NaN" else 1
    assert pytorch.gave_theirs(pytorch.of("matrix_exp", a))
