"""LU, determinants, inverses and systems, against higher precision and beside the library's own."""

import warnings

import numpy as np
import pytest

import precision_select as ps

from ..support import error, normal, wide
from .conftest import Linalg
from .matrices import conditioned, definite, kernel, roundings, units, wider, with_junk

N = 200
all_types, double_types = (pytest.mark.parametrize("dtype", x) for x in ("fdFD", "dD"))
MATRICES = {
    "normal": lambda dtype: normal(N, N, dtype=dtype),
    "a large mean": lambda dtype: 100 + normal(N, N, dtype=dtype),
    "whole numbers": lambda dtype: (3 * normal(N, N)).round(),
    "kernel": lambda dtype: kernel(N, 1e-3),
    "graded rows": lambda dtype: conditioned(N, N, 10, dtype) * units(N, 4)[:, None],
    "graded columns": lambda dtype: conditioned(N, N, 10, dtype) * units(N, 4),
    **{f"condition 1e{p}": lambda dtype, p=p: conditioned(N, N, 10.0**p, dtype) for p in (0, 5)},
}


def matrix(name, dtype):
    return MATRICES[name](dtype).astype(dtype, order="CF"[len(name) % 2])


def solution(a, b):
    """Refined once with a residual in higher precision."""
    x = np.linalg.solve(wide(a), wide(b))
    return x + np.linalg.solve(wide(a), wide(b - wider(a) @ x))


def is_as_accurate(linalg, found, exact):
    return error(found, exact) < 10 * max(error(linalg.theirs[0], exact), roundings(1, found.dtype))


@all_types
@pytest.mark.parametrize("name", MATRICES)
def test_inv(linalg, name, dtype):
    found = linalg.of("inv", a := matrix(name, dtype))
    assert (
        linalg.ran and linalg.layouts[0] == linalg.layouts[1] and is_as_accurate(linalg, found, solution(a, np.eye(N)))
    )


@all_types
@pytest.mark.parametrize("name", ["normal", "graded rows", "condition 1e5"])
@pytest.mark.parametrize("way", ["solve", "lu_solve", "lu_solve, transposed"])
def test_many_right_hand_sides(linalg, way, name, dtype):
    a, b = matrix(name, dtype), (normal(N, 130, dtype=dtype) * units(130, 3)).astype(dtype, order="CF"[len(way) % 2])
    found = linalg.solve(a, b) if way == "solve" else linalg.lu_solve(a, b, "transposed" in way)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]
    assert is_as_accurate(linalg, found, solution(a.T if "transposed" in way else a, b))


@pytest.mark.parametrize(("dtype", "condition"), [("d", 1e10), ("D", 1e3)])
def test_one_right_hand_side_that_float32_factors_cannot_solve(linalg, dtype, condition):
    a, b = conditioned(N, N, condition, dtype), normal(N, dtype=dtype)
    assert is_as_accurate(linalg, linalg.solve(a, b), solution(a, b)) and linalg.ran


@pytest.mark.parametrize(("dtype", "condition"), [("f", 1e9), ("d", 1e18)])
def test_past_the_types_limit_the_residual_is_still_the_librarys(linalg, dtype, condition):
    found = linalg.of("inv", a := conditioned(N, N, condition).astype(dtype, order="F"))
    ours, theirs = (np.linalg.norm(wider(a) @ x - np.eye(N)) / np.linalg.norm(wide(x)) for x in (found, *linalg.theirs))
    assert linalg.ran == (dtype == "f") and ours < 10 * theirs


def test_the_transpose_is_factored_where_an_older_pytorch_does_that(pytorch, monkeypatch):
    monkeypatch.setattr("precision_select.accelerating.torch.factorizations.version_of", lambda _: (2, 8))
    a, b = matrix("graded rows", "d").copy("C"), normal(N, 130, dtype="d")
    assert error(pytorch.of("inv", a), solution(a, np.eye(N))) < 1e-13 and pytorch.ran
    assert error(pytorch.solve(a.astype("f"), b.astype("f")), solution(a, b)) < 1e-4 and pytorch.ran


@double_types
@pytest.mark.parametrize("name", ["normal", "a large mean", "graded columns", "graded rows", "condition 1e5"])
def test_lu_factor_has_the_librarys_pivots(linalg, name, dtype):
    factors, pivots = linalg.lu_factor(matrix(name, dtype))
    assert linalg.ran and linalg.row["precision"] == "split_f64" and linalg.layouts[0] == linalg.layouts[1]
    assert np.array_equal(pivots, linalg.theirs[1]) and error(factors, linalg.theirs[0]) < 1e-9


@double_types
@pytest.mark.parametrize("name", MATRICES)
def test_slogdet(linalg, name, dtype):
    sign, logarithm = linalg.of("slogdet", matrix(name, dtype))
    assert linalg.ran and abs(sign - linalg.theirs[0]) < 1e-9 and abs(logarithm - linalg.theirs[1]) < 1e-9


def outcome(function):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            found = function()
        except (RuntimeError, ValueError) as refusal:
            return np.nan, repr(refusal)
    return found, [str(x.message) for x in warned]


@pytest.mark.parametrize("dtype", "fD")
@pytest.mark.parametrize("flaw", ["a zero column", "a sum of rows", "a NaN", "an infinity"])
@pytest.mark.parametrize("name", ["inv", "slogdet", "lu_factor"])
def test_a_bad_matrix_gets_the_librarys_result_or_error(linalg, name, flaw, dtype):
    a = np.eye(N, dtype=dtype)
    a[-3:, -3:] = [[2, 6, 4], [2, 4, 9], [4, 10, 13 + (flaw != "a sum of rows")]]
    a[:, 7] *= flaw != "a zero column"
    a[150, 3] = {"a NaN": np.nan, "an infinity": np.inf}.get(flaw, 0)

    def call():
        found = getattr(linalg.scipy if name == "lu_factor" else linalg.xp.linalg, name)(linalg.put(a))
        return np.concatenate([linalg.get(x).ravel() for x in (found if isinstance(found, tuple) else [found])])

    with linalg.block(dtype), ps.record() as recording:
        found, said = outcome(call)
    theirs, they_said = outcome(call)
    assert said == they_said and np.allclose(found, theirs, rtol=1e-5, atol=1e-5, equal_nan=True)
    # In float32 we start from the library's own factors, which may be finite and regular even so.
    assert all(row["passed_on"] for row in recording.rows) or (dtype == "f" and np.isfinite(theirs).all())


def test_pivots_that_name_no_row_are_the_librarys_to_refuse(eager_cards):
    torch = pytest.importorskip("torch")
    factors, pivots = torch.linalg.lu_factor(torch.randn(1024, 1024))
    with ps.accelerate(), ps.override(gpu=eager_cards["f"]), pytest.raises(RuntimeError, match="Pivots"):
        torch.linalg.lu_solve(factors, 0 * pivots, factors)


@all_types
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("condition", [1, 1e5])
def test_cholesky_inverse(pytorch, condition, upper, dtype):
    factor = np.linalg.cholesky(definite(300, condition, dtype)).astype(dtype)
    given = with_junk(factor.conj().T if upper else factor, not upper)
    found = pytorch.call(lambda a: pytorch.xp.cholesky_inverse(a, upper), given)
    assert pytorch.ran and pytorch.layouts[0] == pytorch.layouts[1] and np.array_equal(found, found.conj().T)
    root = solution(factor, np.eye(300))
    assert is_as_accurate(pytorch, found, root.conj().T @ root)
    a = wide(factor) @ wide(factor).conj().T
    assert error(a @ found, np.eye(300)) < 10 * max(error(a @ pytorch.theirs[0], np.eye(300)), roundings(1, dtype))


def test_pytorchs_other_spellings(pytorch):
    a, torch = matrix("normal", "D"), pytorch.xp
    for function in (
        lambda a: a.inverse(),
        lambda a: torch.linalg.inv_ex(a.mH),
        lambda a: torch.linalg.lu_factor_ex(a.mH, check_errors=True),
        lambda a: torch.slogdet(a),
        lambda a: torch.linalg.solve(a.mH, a.conj()),
    ):
        found = pytorch.call(function, a)
        pairs = zip(found if isinstance(found, list) else [found], pytorch.theirs, strict=True)
        assert pytorch.ran and all(np.allclose(x, y, rtol=0, atol=1e-9) for x, y in pairs)


@pytest.mark.gpu
def test_cupy_overwrites_what_it_is_allowed_to(eager_cards):
    import cupy
    from cupyx.scipy import linalg

    a, b = matrix("normal", "d"), normal(N, 130, dtype="d")
    given = [cupy.asarray(x, order="F") for x in (a, b)]
    with ps.accelerate(), ps.override(gpu=eager_cards["d"]), ps.record() as recording:
        factors = linalg.lu_factor(given[0], overwrite_a=True)
        x = linalg.lu_solve(factors, given[1], overwrite_b=True)
    assert factors[0] is given[0] and x is given[1] and error(x, solution(a, b)) < 1e-10
    assert [row["passed_on"] for row in recording.rows] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cuda", "cupy"])
def test_a_call_with_pivots_can_be_timed(measuring, kind):
    linalg = Linalg(kind, cards={"f": None})
    a, b = normal(4096, 4096), normal(4096, 8192)
    x = linalg.lu_solve(a, b, is_transposed=False)
    assert linalg.row["measured_gain"] and error(a @ x[:, :8], wide(b[:, :8])) < 0.1
