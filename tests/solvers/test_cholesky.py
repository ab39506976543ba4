"""Cholesky's factorization and triangular solves, against FP64 and beside the library's own."""

import numpy as np
import pytest

from ..support import error, normal, wide
from .matrices import definite, kernel, roundings, units, wider, with_junk

N = 300
both_types = pytest.mark.parametrize("dtype", "fd")


def residual(factor, a):
    """The worst element's, beside its row's and column's diagonal."""
    factor, scales = wider(factor), np.sqrt(wide(a.diagonal()))
    return float(abs(np.tril(factor @ factor.T - a) / scales / scales[:, None]).max())


MATRICES = {
    "identity": lambda: np.eye(N),
    "condition 1e4": lambda: definite(N, 1e4),
    "kernel": lambda: kernel(N, 1e-3),
    "narrow kernel": lambda: kernel(N, 1e-3, width=0.05),
    "graded": lambda: definite(N, 100) * units(N, 12) * units(N, 12)[:, None],
    "constant": lambda: np.eye(N) + 7.3,
}


@both_types
@pytest.mark.parametrize("name", MATRICES)
def test_cholesky(linalg, name, dtype):
    a = MATRICES[name]().astype(dtype)
    factor = linalg.cholesky(np.asarray(with_junk(a, True), order="CF"[len(name) % 2]))
    assert linalg.ran and linalg.row["precision"].startswith("split") and linalg.layouts[0] == linalg.layouts[1]
    assert not np.triu(factor, 1).any() and residual(factor, a) < roundings(100, dtype)


@pytest.mark.parametrize(("dtype", "powers"), [("f", range(2, 10)), ("d", range(10, 19, 2))])
def test_a_barely_definite_matrix_is_factored_well_or_left_to_the_library(linalg, dtype, powers):
    outcomes = set()
    for power in powers:
        for a in (definite(N + power, 10.0**power), kernel(N - power, 10.0**-power)):
            factor = linalg.cholesky(a := a.astype(dtype))
            assert not linalg.ran or residual(factor, a) < roundings(100, dtype)
            outcomes.add(linalg.ran)
    assert outcomes == {True, False}


@both_types
@pytest.mark.parametrize(
    ("at", "value"), [((0, 0), -1), ((-1, -1), 0), ((200, 3), np.nan), ((70, 70), np.inf), ((-1, 0), 1e3)]
)
def test_a_bad_matrix_gets_what_the_library_gives(linalg, dtype, at, value):
    a = definite(N, 10).astype(dtype)
    a[at] = value
    assert linalg.gave_theirs(linalg.cholesky(a))


def test_a_last_pivot_that_is_barely_negative(linalg):
    a = np.eye(N, dtype="f")
    a[-1, 0], a[-1, -1] = 1, 1 - 2.0**-23
    assert linalg.gave_theirs(linalg.cholesky(a))


def backward_error(a, x, b):
    """The worst column's, beside the size of its terms."""
    a, x = wider(a), wider(x)
    return float((np.linalg.norm(a @ x - b, axis=0) / np.linalg.norm(abs(a) @ abs(x), axis=0)).max())


@both_types
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("name", ["condition 1e4", "kernel", "graded"])
def test_triangular_solves(linalg, name, lower, dtype):
    a = np.linalg.cholesky(MATRICES[name]()).astype(dtype)
    a, b = a if lower else a.T, ((10 + normal(N, 270)) * units(270, 3)).astype(dtype, order="CF"[len(name) % 2])
    x = linalg.solve_triangular(with_junk(a, lower), b, lower)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]
    assert backward_error(a, x, b) < roundings(30, dtype)


@both_types
@pytest.mark.parametrize("step", [1, 2, -1])
def test_a_triangle_is_read_where_it_lies_in_a_larger_array(linalg, step, dtype):
    step = step if linalg.is_cupy else abs(step)  # PyTorch has no negative strides
    a, b = np.linalg.cholesky(definite(N, 100)).astype(dtype), normal(N, 256, dtype=dtype)
    whole, part = np.full((2 * N + 3, 2 * N + 3), np.nan, dtype), slice(N + 1 if step < 0 else 1, None, step)
    whole[part, part][:N, :N] = np.where(np.tri(N), a, np.nan)

    def solve(whole, b):
        if linalg.is_cupy:
            return linalg.scipy.solve_triangular(whole[part, part][:N, :N], b, lower=True)
        return linalg.scipy.solve_triangular(whole[part, part][:N, :N], b, upper=False)

    x = linalg.call(solve, whole, b)
    assert linalg.ran and backward_error(a, x, b) < roundings(30, dtype)


@both_types
def test_a_unit_diagonal_is_not_read(linalg, dtype):
    a, b = np.tril(normal(N, N, dtype=dtype), -1) / 30, normal(N, 256, dtype=dtype)
    x = linalg.solve_triangular(a + np.diag(np.full(N, np.nan, dtype)), b, lower=True, unit=True)
    assert linalg.ran and backward_error(a + np.eye(N), x, b) < roundings(30, dtype)


@both_types
@pytest.mark.parametrize("lower", [True, False])
def test_cholesky_solve(linalg, lower, dtype):
    factor, b = np.linalg.cholesky(definite(N, 100)).astype(dtype), normal(N, 256, dtype=dtype)
    x = linalg.cholesky_solve(with_junk(factor if lower else factor.T, lower), b, lower)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]
    assert error(x, np.linalg.solve(wide(factor) @ wide(factor).T, wide(b))) < roundings(300, dtype)


@pytest.mark.parametrize("flaw", ["a NaN", "an infinity", "a zero pivot", "all zeros", "overflow"])
def test_a_bad_system_gets_what_the_library_gives(linalg, flaw):
    a, b = np.linalg.cholesky(definite(N, 10)).astype("f"), normal(N, 256)
    if flaw == "overflow":
        a = np.tril(normal(N, N))
    a[100, 100] *= flaw != "a zero pivot"
    b[7, 9] = {"a NaN": np.nan, "an infinity": np.inf}.get(flaw, 1)
    assert linalg.gave_theirs(linalg.solve_triangular(a, b * (flaw != "all zeros"), lower=True))


@pytest.mark.parametrize(("dtype", "decay", "limit"), [("f", 0.8, 1e-5), ("d", 0.3, 1e-13)])
def test_a_decaying_solution_has_every_element(linalg, dtype, decay, limit):
    a, b = np.eye(N) - decay * np.eye(N, k=-1), np.eye(N)
    a, exact = a.astype(dtype), np.linalg.inv(wide(a.astype(dtype)))
    x = linalg.solve_triangular(a, b.astype(dtype), lower=True)
    assert linalg.ran and (abs(x - exact) <= limit * exact).all()


@pytest.mark.parametrize(("dtype", "decay", "limit"), [("f", 0.8, 1e-4), ("d", 0.3, 1e-12)])
def test_so_has_a_decaying_factor(linalg, dtype, decay, limit):
    a = (decay ** abs(np.arange(N) - np.arange(N)[:, None])).astype(dtype)
    factor, exact = linalg.cholesky(a), np.linalg.cholesky(wide(a))
    assert linalg.ran and (abs(factor - exact) <= limit * exact).all()


@both_types
def test_an_exactly_singular_matrix_is_the_librarys(linalg, dtype):
    a = np.eye(N, dtype=dtype)
    a[-1, :-1] = a[:-1, -1] = np.random.default_rng(0).integers(1, 200, N - 1)
    a[-1, -1] = np.square(a[-1, :-1]).sum()
    assert linalg.gave_theirs(linalg.cholesky(a))


@pytest.mark.parametrize("dtype", "FD")
def test_complex_matrices(linalg, dtype):
    a, b = definite(N, 1e3, dtype).astype(dtype), normal(N, 256, dtype=dtype)
    factor = linalg.cholesky(with_junk(a, True))
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1] and not np.triu(factor, 1).any()
    assert error(factor, exact := np.linalg.cholesky(wide(a))) < max(10 * error(linalg.theirs[0], exact), 1e-13)
    x = linalg.cholesky_solve(factor, b, lower=True)
    assert linalg.ran and error(x, np.linalg.solve(wide(a), wide(b))) < roundings(3000, dtype)
    x = linalg.solve_triangular(factor.T, b, lower=False)
    assert linalg.ran and backward_error(factor.T, x, b) < roundings(30, dtype)
