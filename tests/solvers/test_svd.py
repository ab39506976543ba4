"""The SVD and the pseudo-inverse of square, wide and complex matrices, against FP64 and beside the library's own."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.solvers import svd

from ..support import error, normal, wide
from .matrices import conditioned, roundings, with_values

N = 160
all_types = pytest.mark.parametrize("dtype", "fdFD")
MATRICES = {
    "normal": lambda m, dtype: normal(m, N, dtype=dtype),
    "a large mean": lambda m, dtype: 1000 + normal(m, N, dtype=dtype),
    "whole numbers": lambda m, dtype: (normal(m, N) > 0.5) * 3,
    "repeated singular values": lambda m, dtype: with_values(m, N, np.repeat([2, 1, 1e-5, 0], N // 4), dtype),
    "repeated columns": lambda m, dtype: np.tile(normal(m, N // 2, dtype=dtype), 2),
    **{f"condition 1e{p}": lambda m, dtype, p=p: conditioned(m, N, 10.0**p, dtype) for p in (0, 3, 5, 9, 18)},
}


def errors(a, u, values, vt):
    """Of the values, of both factors' orthogonality, and of the product."""
    u, vt, exact = wide(u), wide(vt), np.linalg.svdvals(wide(a))
    departures = (np.linalg.norm(x - np.eye(len(x)), 2) for x in (u.conj().T @ u, vt @ vt.conj().T))
    return np.array([abs(values - exact).max() / exact[0], *departures, error(u * values @ vt, wide(a))])


def rank(values, a):
    return (values > values[0] * max(a.shape) * np.finfo(a.dtype).eps).sum()


@all_types
@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("shape", ["square", "oblong", "wide"])
def test_svd(linalg, shape, name, dtype):
    a = MATRICES[name]({"square": N, "oblong": 220, "wide": 400}[shape], dtype).astype(dtype)
    u, values, vt = linalg.svd(a := a.T if shape == "wide" else a)
    # In this one so few directions count that it may look graded.
    if name == "condition 1e18" and linalg.is_cupy and "outweigh" in str(linalg.row["passed_on"]):
        return
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1] and (np.diff(values) <= 0).all() and values[-1] >= 0
    ours, theirs = errors(a, u, values, vt), errors(a, *linalg.theirs)
    assert (ours < 10 * np.maximum(theirs, roundings(2, dtype))).all(), (ours, theirs)
    assert abs(rank(values, a) - rank(linalg.theirs[1], a)) <= ("condition" in name)


def graded(dtype, row_bits, column_bits, is_sorted):
    """A matrix, its singular values and its inverse. The small values are the inverse's large ones."""
    inner, random = conditioned(N, N, 3, dtype).astype(dtype), np.random.default_rng(0)
    rows, columns = (2.0 ** -np.linspace(0, bits, N).round() for bits in (row_bits, column_bits))
    rows, columns = (x if is_sorted else random.permutation(x) for x in (rows, columns))
    a, inverse = rows[:, None] * wide(inner) * columns, np.linalg.inv(wide(inner)) / rows / columns[:, None]
    large, small = np.linalg.svdvals(a), 1 / np.linalg.svdvals(inverse)[::-1]
    return a.astype(dtype), np.where(large > (large[0] * small[-1]) ** 0.5, large, small), inverse


@all_types
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("bits", [(2, 0), (12, 0), (40, 0), (0, 40), (20, 20), (70, 0)], ids=str)
def test_a_graded_matrix_keeps_its_small_values_or_is_the_librarys(linalg, bits, is_sorted, dtype):
    a, exact, inverse = graded(dtype, *bits, is_sorted)
    u, values, vt = linalg.svd(a)
    assert linalg.ran == (sum(bits) <= (2 if dtype in "dD" and linalg.is_cupy else 40))

    def errors(u, values, vt):
        return np.array([abs(values / exact - 1).max(), error(wide(vt).conj().T / values @ wide(u).conj().T, inverse)])

    if not linalg.ran:
        assert np.array_equal(values, linalg.theirs[1])
    elif dtype in "fF":
        assert errors(u, values, vt).max() < roundings(30, dtype)
    elif linalg.device != "cpu":  # where LAPACK stands in for cuSOLVER
        assert (errors(u, values, vt) < 10 * errors(*linalg.theirs)).all()


@pytest.mark.parametrize("dtype", "fD")
@pytest.mark.parametrize("flaw", ["zeros", "a zero row", "a zero column", "bidiagonal", "a NaN", "an infinity"])
def test_what_the_library_may_get_exact_or_refuse_is_its_own(linalg, monkeypatch, flaw, dtype):
    monkeypatch.setattr(svd, "LEAST_SVD_VALUES", 0)
    monkeypatch.setattr(svd, "LEAST_POLAR_SIDE", n := 12)  # the libraries take long to give up on a NaN
    a = {"zeros": np.zeros((n, n)), "bidiagonal": np.eye(n) + 2 * np.eye(n, k=1)}.get(flaw, normal(n, n)).astype(dtype)
    a[7] *= flaw != "a zero row"
    a[:, 7] *= flaw != "a zero column"
    a[3, 3] = {"a NaN": np.nan, "an infinity": np.inf}.get(flaw, a[3, 3])
    try:
        linalg.xp.linalg.svd(linalg.put(a), full_matrices=False)
    except RuntimeError as theirs:
        with pytest.raises(type(theirs)):
            linalg.svd(a)
    else:
        assert np.array_equal(linalg.svd(a)[1], linalg.theirs[1], equal_nan=True)
        assert "ours met" in linalg.row["passed_on"] or "outweigh" in linalg.row["passed_on"]


@pytest.mark.parametrize(("dtype", "scale"), [("f", 1e-30), ("f", 1e30), ("d", 1e-100), ("d", 1e100), ("d", 1e200)])
def test_the_ends_of_the_range(linalg, dtype, scale):
    a = (scale * normal(N, N, dtype="d")).astype(dtype)
    values = linalg.singular_values(a)
    assert linalg.ran == (scale < 1e200)
    assert not linalg.ran or error(wide(values) / scale, np.linalg.svdvals(wide(a) / scale)) < roundings(30, dtype)


@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.parametrize("shape", [(N, N), (N, 200)])
def test_signs_and_phases_depend_on_the_matrix_alone(linalg, shape, dtype):
    good = conditioned(*shape[::-1], 100, dtype).T
    with linalg.block(dtype), ps.record() as recording:
        given = map(linalg.put, (good, good * (np.arange(N) > 0)[:, None], good))
        ours, _, theirs = [linalg.xp.linalg.svd(x, full_matrices=False) for x in given]
    assert sum(row["calls"] for row in recording.rows if not row["passed_on"]) == 1
    assert all(error(linalg.get(x), linalg.get(y)) < 1e-9 for x, y in zip(theirs, ours, strict=True))


def test_a_square_matrix_is_ours_with_full_matrices_too(linalg):
    found = linalg.of("svd", a := normal(N, N, dtype="F"))
    assert linalg.ran and errors(a, *found).max() < roundings(60, "f")


def test_pytorchs_other_spellings(pytorch):
    a, torch = normal(200, N, dtype="F"), pytorch.xp
    u, values, v = pytorch.call(lambda a: a.svd(), a)
    assert pytorch.ran and pytorch.layouts[0] == pytorch.layouts[1]
    assert errors(a, u, values, v.conj().T).max() < roundings(60, "f")
    found = pytorch.call(lambda a: torch.linalg.svd(a.mH, False), a)
    assert pytorch.ran and errors(a.conj().T, *found).max() < roundings(60, "f")
    assert error(pytorch.call(lambda a: torch.pinverse(a), a), np.linalg.pinv(wide(a))) < 1e-5 and pytorch.ran


def test_the_gradient_of_the_librarys_result_is_unchanged_by_our_phases(pytorch):
    a, torch = pytorch.put(conditioned(N, N, 10, "D")).requires_grad_(), pytorch.xp

    def gradient():
        u, values, vt = torch.linalg.svd(a)
        return torch.autograd.grad((u[:, :9] * values[:9] @ vt[:9]).real.sin().sum(), a)[0]

    with pytorch.block("d"):
        found = gradient()
    assert error(pytorch.get(found), pytorch.get(gradient())) < 1e-12


@pytest.mark.gpu
def test_a_named_driver_is_obeyed(eager_cards):
    import torch

    a = torch.randn(N, N, device="cuda")
    with ps.accelerate(), ps.override(gpu=eager_cards["f"]):
        found = torch.linalg.svd(a, driver="gesvd")
    assert all(map(torch.equal, found, torch.linalg.svd(a, driver="gesvd")))


@all_types
@pytest.mark.parametrize("shape", [(N, N), (400, N), (N, 220)])
@pytest.mark.parametrize("kept", [N, 40])
def test_pinv(linalg, kept, shape, dtype):
    a = with_values(max(shape), N, np.geomspace(1, 1e-2, N) * (np.arange(N) < kept), dtype).astype(dtype)
    a = a if shape[1] == N else a.T
    found, exact = linalg.of("pinv", a, rcond=1e-4), np.linalg.pinv(wide(a), 1e-4)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]
    assert error(found, exact) < 10 * max(error(linalg.theirs[0], exact), roundings(10, dtype))


def test_a_pinv_that_keeps_rounding_errors_is_the_librarys(linalg):
    linalg.of("pinv", np.tile(normal(N, N // 2), 2), rcond=1e-15)
    assert "may keep rounding errors" in linalg.row["passed_on"]


@pytest.mark.parametrize("keywords", [{}, {"atol": 1e-3}, {"rtol": 1e-3}, {"atol": 1e-6, "rtol": 1e-3}, {"atol": 0.0}])
def test_pytorchs_cutoffs(pytorch, keywords):
    a = with_values(N, N, np.repeat([100, 1e-2, 1e-5, 1e-13], N // 4))
    assert error(pytorch.of("pinv", a, **keywords), pytorch.theirs[0]) < 1e-6 and pytorch.ran
