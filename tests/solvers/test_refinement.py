"""A float64 `solve` from float32 factors."""

import numpy as np
import pytest

from precision_select.solvers import base, inverses

from ..support import normal
from .matrices import conditioned, kernel, roundings, units

N = 300
SYSTEMS = {
    "normal": lambda: normal(N, N, dtype="d"),
    "condition 1e5": lambda: conditioned(N, N, 1e5),
    "a large mean": lambda: 100 + normal(N, N, dtype="d"),
    "kernel": lambda: kernel(N, 1e-2),
    "graded columns": lambda: conditioned(N, N, 10) * units(N, 10),
    "graded rows": lambda: conditioned(N, N, 10) * units(N, 100)[:, None],
}


@pytest.fixture(autouse=True)
def without_the_other_way(monkeypatch):
    monkeypatch.setattr(inverses.LuSolve, "times", lambda *_: base.Times(1, np.inf))


@pytest.mark.parametrize("columns", [(), (200,)])
@pytest.mark.parametrize("name", SYSTEMS)
def test_it_meets_lapacks_test_and_each_equation_its_own(linalg, name, columns):
    a = SYSTEMS[name]().copy("CF"[len(name) % 2])
    exact = (normal(N, *columns, dtype="d").T / (units(N, 10) if name == "graded columns" else 1)).T
    if columns:
        exact *= units(*columns, 20) * (np.arange(*columns) != 5)
    x = linalg.solve(a, b := a @ exact)
    assert linalg.ran and linalg.layouts[0] == linalg.layouts[1]
    residual = abs(a.astype(np.longdouble) @ x - b)
    assert (residual.max(0) <= roundings(N**0.5, "d") * abs(x).max(0) * abs(a).sum(1).max()).all()
    assert (residual <= roundings(200, "d") * (abs(a) @ abs(x))).all()


@pytest.mark.parametrize("flaw", ["condition 1e9", "condition 1e18", "a NaN", "an infinity on the right"])
def test_what_float32_cannot_solve_is_the_librarys(linalg, flaw):
    a, b = conditioned(N, N, float(flaw[10:]) if "condition" in flaw else 10), normal(N, 2, dtype="d")
    a[5, 6] *= np.nan if flaw == "a NaN" else 1
    b[3, 1] *= np.inf if "infinity" in flaw else 1
    assert linalg.gave_theirs(linalg.solve(a, b))


def test_a_singular_matrix_raises_the_librarys_error(pytorch):
    a = normal(N, N, dtype="d")
    a[:, 7] = 0
    with pytest.raises(pytorch.xp.linalg.LinAlgError, match="singular"):
        pytorch.solve(a, a[:, 0].copy())


def test_so_does_one_whose_right_hand_side_is_consistent(pytorch):
    a = np.eye(N)
    a[:3, :3] = [[2, 6, 4], [2, 4, 9], [4, 10, 13]]
    with pytest.raises(pytorch.xp.linalg.LinAlgError, match="singular"):
        pytorch.solve(a, a @ np.ones(N))


@pytest.mark.parametrize("odds", [0.4, 0.49])
def test_the_gamblers_ruin_has_every_element(linalg, odds):
    n = 1024
    a, b = np.eye(n) - odds * np.eye(n, k=1) - (1 - odds) * np.eye(n, k=-1), odds * np.eye(n)[-1]
    logs = np.log((1 - odds) / odds) * np.arange(1, n + 2)
    assert abs(linalg.solve(a, b) / (np.expm1(logs[:-1]) / np.expm1(logs[-1])) - 1).max() < 1e-10
