"""CuPy's factorizations that a block catches. Its `lstsq` is built on its `svd`, and so gains with that."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import cupy

from ...dtypes import is_complex
from ...solvers.cholesky import Cholesky
from ...solvers.inverses import LuSolve
from ...solvers.lu import LogDeterminant, Lu
from ...solvers.routines import Order
from ...solvers.svd import LEAST_SVD_VALUES, PseudoInverse, Svd
from ...solvers.tall import Qr, is_tall
from ...solvers.triangular import TriangularSolve
from ..factorizing import Factorizer, Task, are_pivots, is_system, listed, solving
from ..measuring import flattened
from .routines import CupyRoutines


def _cholesky(a: Any) -> Task | None:
    return Task(Cholesky(a, "C"), [a]) if is_system(a, a) else None


def _into(b: Any, x: Any) -> Any:
    """Where CuPy would overwrite an argument, a program may read the result from there."""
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
    if trans in (2, "C") and is_complex(a.dtype):
        return None
    is_turned = trans not in (0, "N")
    solve = TriangularSolve(a.T if is_turned else a, b, bool(lower) != is_turned, "F", bool(unit_diagonal))
    return Task(solve, [a, b], lambda x: _into(b, x) if overwrite_b else x)


def _potrs(L: Any, b: Any, lower: Any) -> Task | None:
    if not is_system(L, b) or (is_complex(L.dtype) and not lower):
        return None
    return Task(TriangularSolve(L if lower else L.T, b, True, "F", and_transposed=True), [L, b], lambda x: _into(b, x))


def _qr(a: Any, mode: Any = "reduced") -> Task | None:
    if not is_tall(a) or mode not in ("reduced", "r"):
        return None
    return Task(Qr(a, mode == "reduced"), [a], lambda found: found[1] if mode == "r" else found)


def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Task | None:
    if full_matrices and compute_uv and not is_system(a, a):
        return None
    order: Order = "F" if len(a) > a.shape[1] else "C"
    return Task(Svd(a, (order, order) if compute_uv else None), [a])


def _pinv(a: Any, rcond: Any = 1e-15) -> Task | None:
    return Task(PseudoInverse(a, 0, rcond), [a]) if isinstance(rcond, int | float) else None


def _inv(a: Any) -> Task | None:
    if not is_system(a, a):
        return None
    return Task(LuSolve(a), [a]) if a.flags.f_contiguous else Task(LuSolve(a.T), [a], lambda x: x.T)


def _slogdet(a: Any) -> Task | None:
    return Task(LogDeterminant(a), [a]) if is_system(a, a) else None


def _lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Task | None:
    if not is_system(a, a):
        return None
    return Task(Lu(a), [a], lambda found: (_into(a, found[0]), found[1]) if overwrite_a else found)


def _lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True
) -> Task | None:
    if type(lu_and_piv) not in (tuple, list) or len(lu_and_piv) != 2:
        return None
    factors, pivots = lu_and_piv
    is_known = trans in (0, 1) or (trans == 2 and not is_complex(b.dtype))
    if not (is_known and is_system(factors, b) and are_pivots(pivots, factors)):
        return None
    return Task(LuSolve(factors, b, pivots, trans != 0), [factors, b], lambda x: _into(b, x) if overwrite_b else x)


def _lu_solve_key(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """The usual key would take the pivots for a product of integers."""
    given = list(flattened((*arguments, *keywords.values())))
    if not all(type(x) in (cupy.ndarray, int, bool) for x in given):
        return None
    return *keywords, *[(x.shape, x.dtype, x.data.device_id) if type(x) is cupy.ndarray else x for x in given]


_operation = Factorizer(CupyRoutines()).operation
# By the module that has to be imported for them to exist.
OPERATIONS = {
    "cupy": [
        _operation(["cupy:linalg.cholesky"], _cholesky),
        _operation(["cupy:linalg.qr"], _qr),
        _operation(["cupy:linalg.svd"], _svd, LEAST_SVD_VALUES),
        _operation(["cupy:linalg.pinv"], _pinv, LEAST_SVD_VALUES),
        _operation(["cupy:linalg.solve"], lambda a, b: solving(a, b)),
        _operation(["cupy:linalg.inv"], _inv),
        _operation(["cupy:linalg.slogdet"], _slogdet),
        *listed(["cupy:linalg.eigh", "cupy:linalg.eigvalsh"]),
    ],
    "cupyx.scipy.linalg": [
        _operation(["cupyx.scipy.linalg:solve_triangular"], _solve_triangular),
        _operation(["cupyx.scipy.linalg:lu_factor"], _lu_factor),
        dataclasses.replace(_operation(["cupyx.scipy.linalg:lu_solve"], _lu_solve), key_of=_lu_solve_key),
    ],
    "cupyx.lapack": [_operation(["cupyx.lapack:potrs"], _potrs)],
}
