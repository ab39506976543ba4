"""QR, the SVD and least squares of tall matrices."""

import numpy as np
import pytest

import precision_select as ps

from ..support import error, normal, wide
from .matrices import conditioned, roundings, units

M, N = 1100, 96
both_types = pytest.mark.parametrize("dtype", "fd")

MATRICES = {
    "normal": lambda: normal(M, N, dtype="d"),
    "a large mean": lambda: 1000 + normal(M, N, dtype="d"),
    "repeated values": lambda: (normal(M, N) > 1) * 3.7,
    "graded columns": lambda: conditioned(M, N, 30) * units(N, 12),
    "graded rows": lambda: normal(M, N, dtype="d") * units(M, 6)[:, None],
    **{f"condition 1e{power}": lambda power=power: conditioned(M, N, 10.0**power) for power in (0, 3, 6, 9, 12)},
}


def departure(q):
    """From orthogonality."""
    return np.linalg.norm(wide(q).T @ wide(q) - np.eye(q.shape[1]), 2)


def is_factorization(a, q, r):
    worst_column = error((wide(q) @ wide(r)).T, wide(a).T, axis=-1)
    return max(worst_column, departure(q)) < roundings(60, a.dtype) and not np.tril(r, -1).any()


@both_types
@pytest.mark.parametrize("name", MATRICES)
def test_qr(linalg, name, dtype):
    a = MATRICES[name]().astype(dtype, order="CF"[len(name) % 2])
    q, r = linalg.qr(a)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1] and is_factorization(a, q, r)
    if np.linalg.cond(wide(a) / np.linalg.norm(wide(a), axis=0)) * roundings(1, dtype) < 1e-4:  # or rounding decides
        assert np.array_equal(np.sign(r.diagonal()), np.sign(linalg.theirs[1].diagonal()))


@both_types
@pytest.mark.parametrize("kind", ["triangular", "a negative zero", "zeros on top"])
def test_signs_that_rest_on_exact_zeros_are_the_librarys_too(linalg, kind, dtype):
    a = normal(M, N, dtype=dtype)
    a[0, 0] = -0.0 if kind == "a negative zero" else a[0, 0]
    a = {"triangular": np.triu(a) + 30 * np.eye(M, N, dtype=dtype), "zeros on top": np.tril(a, -5)}.get(kind, a)
    q, r = linalg.qr(a)
    assert error(q, wide(linalg.theirs[0])) < 1e-4 and error(r, wide(linalg.theirs[1])) < 1e-4
    assert linalg.ran == (kind == "zeros on top")


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_svds_signs_depend_on_the_matrix_alone(linalg, is_wide):
    good, bad = (x.T if is_wide else x for x in (conditioned(M, N, 100), deficient("a zero column")))
    given = [linalg.put(x) for x in (good, bad, good, good)]
    if not linalg.is_cupy:
        given[-1].requires_grad_()
    with linalg.block("d"), ps.record() as recording:
        ours, _, *theirs = [linalg.xp.linalg.svd(x, full_matrices=False) for x in given]
    assert sum(row["calls"] for row in recording.rows if not row["passed_on"]) == 1
    assert all(error(linalg.get(x), linalg.get(y)) < 1e-9 for each in theirs for x, y in zip(each, ours, strict=True))


@pytest.mark.parametrize(("dtype", "weight"), [("d", 1e11), ("d", 1e4), ("f", 1e4)])
@pytest.mark.parametrize("columns", [N, 3])
def test_weighted_rows_keep_what_the_library_keeps(linalg, dtype, weight, columns):
    a, exact = normal(M, N, dtype="d"), normal(N, dtype="d")
    a[:2, columns:] = 0
    a[:2] *= weight
    x = linalg.lstsq(a.astype(dtype), (a @ exact).astype(dtype))[0]
    # CuPy's is built on its SVD, which we can make in FP64 for a float32 matrix.
    assert linalg.ran if linalg.is_cupy and dtype == "f" else "outweigh" in linalg.row["passed_on"]
    assert error(x, exact) <= 2 * error(linalg.theirs[0], exact)


@pytest.mark.parametrize("name", ["normal", "graded columns", "condition 1e3", "condition 1e6"])
def test_float32_where_fp64_is_slow(linalg, name):
    linalg.cards["f"] = linalg.cards["d"]
    q, r = linalg.qr(a := MATRICES[name]().astype("f"))
    assert linalg.ran and is_factorization(a, q, r)
    assert linalg.row["precision"] == "split_f64" or name != "condition 1e6"


def deficient(kind):
    a = conditioned(M, N, 1e20 if kind == "condition 1e20" else 10)
    a[:, 50] = {"a zero column": 0, "a repeated column": a[:, 3], "a NaN": np.nan, "an infinity": np.inf}.get(
        kind, a[:, 50]
    )
    return a[:, :5] @ normal(5, N) if kind == "rank 5" else a


@both_types
@pytest.mark.parametrize("kind", ["condition 1e20", "rank 5", "a repeated column"])
def test_dependent_columns_still_give_a_factorization(linalg, kind, dtype):
    q, r = linalg.qr(a := deficient(kind).astype(dtype))
    assert is_factorization(a, q, r) if linalg.ran else linalg.gave_theirs(q, r)


@both_types
@pytest.mark.parametrize("kind", ["a zero column", "a NaN", "an infinity"])
def test_a_bad_matrix_gets_what_the_library_gives(linalg, kind, dtype):
    assert linalg.gave_theirs(*linalg.qr(deficient(kind).astype(dtype)))


@pytest.mark.parametrize(("dtype", "scale"), [("f", 1e-30), ("f", 1e36), ("d", 1e-200), ("d", 1e200), ("d", 1e-158)])
def test_the_ends_of_the_range(linalg, dtype, scale):
    a = (scale * normal(M, N, dtype="d")).astype(dtype)
    q, r = linalg.qr(a)
    assert is_factorization((a / scale).astype(dtype), q, wide(r) / scale) if linalg.ran else linalg.gave_theirs(q, r)


def test_r_alone(linalg):
    a = conditioned(M, N, 100).astype("f")
    found = linalg.qr(a, "r")
    r = found if linalg.is_cupy else found[1]
    assert linalg.ran and error(r, np.linalg.qr(wide(a), "r")) < 1e-6


@both_types
@pytest.mark.parametrize("name", ["normal", "a large mean", "condition 1e3", "condition 1e6"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_svd(linalg, name, is_wide, dtype):
    a = MATRICES[name]().astype(dtype)
    u, values, vt = linalg.svd(a := a.T if is_wide else a)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]

    def errors(u, values, vt):
        off = abs(values - (exact := np.linalg.svdvals(wide(a)))).max() / exact[0]
        return np.array([off, departure(u), departure(vt.T), error(wide(u) * values @ vt, wide(a))])

    assert errors(u, values, vt).max() < max(3 * errors(*linalg.theirs).max(), roundings(60, dtype))


@pytest.mark.parametrize(("dtype", "power", "limit"), [("f", 3, 1e-5), ("f", 5, 1e-2), ("d", 12, 1e-3)])
def test_small_singular_values_keep_their_accuracy(linalg, dtype, power, limit):
    a = conditioned(M, N, 10.0**power).astype(dtype)
    assert abs(linalg.singular_values(a) / np.linalg.svdvals(wide(a)) - 1).max() < limit and linalg.ran


@both_types
@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("name", ["normal", "condition 1e3"])
def test_least_squares(linalg, name, columns, dtype):
    a = MATRICES[name]().astype(dtype)
    b = (a @ normal(N, *columns) + 1e-3 * normal(M, *columns)).astype(dtype)
    (x, squares, *_), (exact, exact_squares, *_) = linalg.lstsq(a, b), np.linalg.lstsq(wide(a), wide(b))
    limit = max(3 * error(linalg.theirs[0], exact), roundings(100 + np.linalg.cond(wide(a)), dtype))
    assert linalg.ran and error(x, exact) < limit
    assert np.allclose(squares, exact_squares, rtol=1e-2)


def test_least_squares_with_dependent_columns(linalg):
    found = linalg.lstsq(deficient("rank 5").astype("f"), normal(M, 2))
    if linalg.is_cupy:
        assert found[2] == linalg.theirs[2] == 5 and error(found[0], wide(linalg.theirs[0])) < 1e-4
    else:
        assert not linalg.ran and "dependent" in linalg.row["passed_on"]
