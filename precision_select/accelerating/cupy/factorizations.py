"""CuPy's factorizations that a block catches. Its `lstsq` is built on its `svd`, and so gains with that."""

from typing import Any

import cupy

from ...solvers.cholesky import Cholesky
from ...solvers.tall import Qr, Svd, is_tall
from ...solvers.triangular import TriangularSolve
from ..factorizing import Factorizer, Task, is_system, listed, solving
from .routines import CupyRoutines


def _cholesky(a: Any) -> Task | None:
    return Task(Cholesky(a, "C"), [a]) if is_system(a, a) else None


def _into(b: Any, x: Any) -> Any:
    """Where CuPy would overwrite the right-hand sides, a program may read the solution from there."""
    if not b.flags.f_contiguous:
        return x
    b[...] = x
    return b


def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = False,
) -> Task | None:
    # With `check_finite`, CuPy also refuses a NaN in the triangle that is not used.
    if not is_system(a, b) or trans not in (0, 1, 2, "N", "T", "C") or (check_finite and not cupy.isfinite(a).all()):
        return None
    is_turned = trans not in (0, "N")
    solve = TriangularSolve(a.T if is_turned else a, b, bool(lower) != is_turned, "F", bool(unit_diagonal))
    return Task(solve, [a, b], lambda x: _into(b, x) if overwrite_b else x)


def _potrs(L: Any, b: Any, lower: Any) -> Task | None:
    if not is_system(L, b):
        return None
    return Task(TriangularSolve(L if lower else L.T, b, True, "F", and_transposed=True), [L, b], lambda x: _into(b, x))


def _qr(a: Any, mode: Any = "reduced") -> Task | None:
    if not is_tall(a) or mode not in ("reduced", "r"):
        return None
    return Task(Qr(a, mode == "reduced"), [a], lambda found: found[1] if mode == "r" else found)


def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Task | None:
    if (full_matrices and compute_uv) or not (is_tall(a) or is_tall(a.T)):
        return None
    svd = Svd(a if is_tall(a) else a.T, ("F", "F") if compute_uv else None)
    if is_tall(a) or not compute_uv:
        return Task(svd, [a])
    return Task(svd, [a], lambda found: (found[2].T, found[1], found[0].T))


_operation = Factorizer(CupyRoutines()).operation
# By the module that has to be imported for them to exist.
OPERATIONS = {
    "cupy": [
        _operation(["cupy:linalg.cholesky"], _cholesky),
        _operation(["cupy:linalg.qr"], _qr),
        _operation(["cupy:linalg.svd"], _svd),
        _operation(["cupy:linalg.solve"], solving),
        *listed(f"cupy:linalg.{name}" for name in ("eigh", "eigvalsh", "inv", "slogdet")),
    ],
    "cupyx.scipy.linalg": [_operation(["cupyx.scipy.linalg:solve_triangular"], _solve_triangular)],
    "cupyx.lapack": [_operation(["cupyx.lapack:potrs"], _potrs)],
}
