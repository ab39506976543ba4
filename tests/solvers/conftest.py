import contextlib
import importlib
import math

import numpy as np
import pytest

import precision_select as ps
from precision_select.accelerating import factorizing
from precision_select.solvers import arithmetic, base, cholesky, costs, lu, triangular


class Linalg:
    """One library's routines on NumPy's arrays. Each says in `ran` whether ours gave its result."""

    def __init__(self, kind, cards):
        self.is_cupy, self.cards = kind == "cupy", cards
        self.xp, self.device = pytest.importorskip("cupy" if self.is_cupy else "torch"), kind

    def put(self, a):
        if self.is_cupy:
            return self.xp.asarray(a, order="K")
        return self.xp.from_numpy(a.copy(order="K")).to(self.device)

    def get(self, x):
        return x.get() if self.is_cupy else x.numpy(force=True)

    def block(self, dtype):
        stack = contextlib.ExitStack()
        stack.enter_context(ps.accelerate())
        stack.enter_context(ps.override(gpu=self.cards[np.dtype(dtype).char.lower()]))
        return stack

    def call(self, function, *arrays):
        """The results, which have the library's own types, shapes and layouts. The arrays must stay as they were."""
        given = [self.put(a) for a in arrays]
        with self.block(arrays[0].dtype), ps.record() as recording:
            found = function(*given)
        (self.row,) = (
            row for row in recording.rows if "rebuilt" in str(row["reason"]) or "own" in str(row["passed_on"])
        )
        self.ran = not self.row["passed_on"]
        print(self.row["passed_on"])  # a failing test then shows why
        assert all(np.array_equal(self.get(x), a, equal_nan=True) for x, a in zip(given, arrays, strict=True))
        theirs = function(*given)
        assert type(found) is type(theirs)
        found, theirs = (list(x) if isinstance(x, tuple) else [x] for x in (found, theirs))
        assert [(x.shape, x.dtype, str(x.device)) for x in found] == [(x.shape, x.dtype, str(x.device)) for x in theirs]
        found, self.theirs = ([self.get(x) for x in each] for each in (found, theirs))
        self.layouts = [[self.is_in_rows(x) for x in each if x.ndim == 2] for each in (found, self.theirs)]
        return found if len(found) > 1 else found[0]

    @staticmethod
    def is_in_rows(x):
        return x.strides[0] >= x.strides[1]

    def gave_theirs(self, *found):
        same = (np.array_equal(x, y, equal_nan=True) for x, y in zip(found, self.theirs, strict=True))
        return not self.ran and all(same)

    def cholesky(self, a):
        if self.is_cupy:
            return self.call(lambda a: self.xp.linalg.cholesky(a), a)
        return self.call(lambda a: self.xp.linalg.cholesky_ex(a).L, a)

    def solve_triangular(self, a, b, lower, unit=False):
        if not self.is_cupy:
            return self.call(lambda *x: self.xp.linalg.solve_triangular(*x, upper=not lower, unitriangular=unit), a, b)
        from cupyx.scipy import linalg

        return self.call(lambda *x: linalg.solve_triangular(*x, lower=lower, unit_diagonal=unit), a, b)

    def cholesky_solve(self, factor, b, lower):
        if not self.is_cupy:
            return self.call(lambda factor, b: self.xp.cholesky_solve(b, factor, not lower), factor, b)
        from cupyx import lapack

        return self.call(lambda factor, b: lapack.potrs(factor, b.copy("F"), lower), factor, b)

    def qr(self, a, mode="reduced"):
        return self.call(lambda a: self.xp.linalg.qr(a, mode), a)

    def svd(self, a):
        return self.call(lambda a: self.xp.linalg.svd(a, full_matrices=False), a)

    def singular_values(self, a):
        return self.call(
            lambda a: self.xp.linalg.svd(a, compute_uv=False) if self.is_cupy else self.xp.linalg.svdvals(a), a
        )

    def lstsq(self, a, b):
        keywords = {"driver": "gels"} if self.device == "cpu" else {}
        return self.call(lambda a, b: self.xp.linalg.lstsq(a, b, **keywords), a, b)

    def solve(self, a, b):
        return self.call(lambda a, b: self.xp.linalg.solve(a, b), a, b)

    def of(self, name, a, **keywords):
        """A function of one matrix that both libraries have under that name."""
        return self.call(lambda a: getattr(self.xp.linalg, name)(a, **keywords), a)

    @property
    def scipy(self):
        """The module with `lu_factor`, `lu_solve` and `solve_triangular`."""
        return importlib.import_module("cupyx.scipy.linalg") if self.is_cupy else self.xp.linalg

    def lu_factor(self, a):
        return self.call(lambda a: self.scipy.lu_factor(a), a)

    def lu_solve(self, a, b, is_transposed):
        factors, pivots = (self.get(x) for x in self.scipy.lu_factor(self.put(a)))
        if self.is_cupy:
            return self.call(lambda *x: self.scipy.lu_solve(x[:2], x[2], trans=int(is_transposed)), factors, pivots, b)
        if is_transposed and a.dtype.kind == "c":
            return self.call(lambda *x: self.scipy.lu_solve(*x, left=False).T, factors, pivots, b.T)
        return self.call(lambda *x: self.scipy.lu_solve(*x, adjoint=is_transposed), factors, pivots, b)


@pytest.fixture
def eager_cards(monkeypatch, slow_h100, slow_card):
    """By type, a card on which even small matrices are ours, in small blocks and tiles, with our own products."""
    monkeypatch.setattr(cholesky, "_block_side", lambda arithmetic: 96)
    monkeypatch.setattr(triangular, "substituted_side", lambda dtype: 64)
    monkeypatch.setattr(base.Times, "gain", property(lambda times: 2 if times.ours < math.inf else 0))
    monkeypatch.setattr(arithmetic, "_LEAST_TILE", 128)
    monkeypatch.setattr(factorizing, "_LEAST_ROOM", 0)
    monkeypatch.setattr(costs, "_QR_COLUMN_US", 1e15)
    monkeypatch.setattr(lu, "_PANEL", 64)
    return {"f": slow_h100, "d": slow_card}


def routines_of(kind, cards):
    routines = Linalg(kind, cards)
    if kind != "cpu":
        yield routines
        return
    # With several threads, what LAPACK leaves past a failed pivot differs from call to call, and we compare two calls.
    threads = routines.xp.get_num_threads()
    routines.xp.set_num_threads(1)
    yield routines
    routines.xp.set_num_threads(threads)


@pytest.fixture(params=["cpu", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "cupy"))])
def linalg(request, eager_cards):
    yield from routines_of(request.param, eager_cards)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pytorch(request, eager_cards):
    yield from routines_of(request.param, eager_cards)
