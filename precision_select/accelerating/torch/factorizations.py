"""PyTorch's factorizations that a block catches."""

from collections.abc import Callable
from typing import Any

import torch

from ...solvers.base import Times
from ...solvers.cholesky import Cholesky
from ...solvers.exponential import Exponential
from ...solvers.inverses import CholeskyInverse, LuSolve
from ...solvers.lu import LogDeterminant, Lu
from ...solvers.svd import LEAST_SVD_VALUES, PseudoInverse, Svd, SvdWithV
from ...solvers.tall import LeastSquares, Qr, is_tall
from ...solvers.triangular import TriangularSolve
from ...torch.gradients import requires_grad
from ...versions import version_of
from ..factorizing import Attempts, Factorizer, Runner, Task, are_pivots, is_system, listed, solving
from .factor_gradients import with_gradients
from .routines import TorchRoutines


class _TorchFactorizer(Factorizer):
    def runner(self, attempts: Attempts, task: Task) -> tuple[Runner | None, Times]:
        if not (torch.is_grad_enabled() and requires_grad(*task.arrays)):
            return super().runner(attempts, task)
        return with_gradients(attempts, task)


def _cholesky(input: Any, *, upper: Any = False) -> Task | None:
    if not is_system(input, input) or type(upper) is not bool:
        return None
    return Task(Cholesky(input.T, "C"), [input], torch.t) if upper else Task(Cholesky(input, "F"), [input])


def _with_info(describe: Callable[..., Task | None], kind: str) -> Callable[..., Task | None]:
    """For the twin of a function that returns an `info` in place of raising an error. Ours is always zero."""

    def described(*arguments: Any, check_errors: Any = False, **keywords: Any) -> Task | None:
        if type(check_errors) is not bool or (task := describe(*arguments, **keywords)) is None:
            return None

        def as_theirs(found: Any) -> Any:
            results = found if isinstance(found := task.as_theirs(found), tuple) else (found,)
            return getattr(torch.return_types, kind)((*results, results[0].new_zeros((), dtype=torch.int32)))

        return task._replace(as_theirs=as_theirs)

    return described


def _solve_triangular(input: Any, B: Any, *, upper: Any, left: Any = True, unitriangular: Any = False) -> Task | None:
    if {type(upper), type(left), type(unitriangular)} != {bool} or not is_system(input, B if left else B.T):
        return None
    if left:
        return Task(TriangularSolve(input, B, not upper, "F", unitriangular), [input, B])
    return Task(TriangularSolve(input.T, B.T, upper, "C", unitriangular), [input, B], torch.t)


def _cholesky_solve(input: Any, input2: Any, upper: Any = False) -> Task | None:
    if type(upper) is not bool or not is_system(input2, input):
        return None
    return Task(TriangularSolve(input2.mH if upper else input2, input, True, "F", and_transposed=True), [input2, input])


def _qr(A: Any, mode: Any = "reduced") -> Task | None:
    if not is_tall(A) or mode not in ("reduced", "r"):
        return None
    return Task(
        Qr(A, mode == "reduced"),
        [A],
        lambda found: torch.return_types.linalg_qr((A.new_empty(0), found[1]) if mode == "r" else found),
    )


def _svd(A: Any, full_matrices: Any = True, *, driver: Any = None) -> Task | None:
    if type(full_matrices) is not bool or driver is not None or (full_matrices and not is_system(A, A)):
        return None
    return Task(Svd(A, ("F", "C" if A.is_cuda else "F")), [A], torch.return_types.linalg_svd)


def _svd_with_v(input: Any, some: Any = True, compute_uv: Any = True) -> Task | None:
    if type(some) is not bool or compute_uv is not True or not (some or is_system(input, input)):
        return None
    return Task(SvdWithV(input, ("F", "C" if input.is_cuda else "F")), [input], torch.return_types.svd)


def _svdvals(A: Any, *, driver: Any = None) -> Task | None:
    return Task(Svd(A, None), [A]) if driver is None else None


def _pinv(input: Any, *, atol: Any = None, rtol: Any = None, hermitian: Any = False) -> Task | None:
    if hermitian is not False or not {type(atol), type(rtol)} <= {int, float, type(None)}:
        return None
    if rtol is None:
        rtol = 0 if atol and atol > 0 else max(input.shape) * torch.finfo(input.dtype).eps
    return Task(PseudoInverse(input, atol or 0, rtol), [input])


def _pinv_by_rcond(input: Any, rcond: Any = None, **keywords: Any) -> Task | None:
    return _pinv(input, **keywords) if rcond is None else _pinv(input, atol=0, rtol=rcond, **keywords)


def _lstsq(input: Any, b: Any, rcond: Any = None, *, driver: Any = None) -> Task | None:
    """On a GPU it has only the driver "gels", which takes the columns to be independent and ignores `rcond`."""
    is_gels = driver == "gels" or (driver is None and input.is_cuda)
    if not (is_gels and is_tall(input) and len(b) == len(input) and (rcond is None or type(rcond) in (int, float))):
        return None

    def as_theirs(found: tuple[Any, Any]) -> Any:
        unknown = input.new_empty(0, dtype=torch.int64), input.new_empty(0)
        return torch.return_types.linalg_lstsq((found[0] if b.ndim == 2 else found[0][:, 0], found[1], *unknown))

    return Task(LeastSquares(input, b.reshape(len(b), -1)), [input, b], as_theirs)


def _factors_transpose(A: Any) -> bool:
    """Whether PyTorch's `slogdet` would, to save a copy."""
    return A.is_contiguous() and not A.is_complex()


def _solves_by_transpose(A: Any) -> bool:
    """Its `solve` and `inv` did the same before version 2.9."""
    return _factors_transpose(A) and version_of("torch") < (2, 9)


def _solve(A: Any, B: Any, *, left: Any = True) -> Task | None:
    return solving(A, B, _solves_by_transpose(A)) if left is True else None


def _inv(A: Any) -> Task | None:
    is_turned = _solves_by_transpose(A)
    return Task(LuSolve(A.T if is_turned else A, is_transposed=is_turned), [A]) if is_system(A, A) else None


def _lu_factor(A: Any, *, pivot: Any = True) -> Task | None:
    return Task(Lu(A), [A], torch.return_types.linalg_lu_factor) if pivot is True and is_system(A, A) else None


def _lu_solve(LU: Any, pivots: Any, B: Any, *, left: Any = True, adjoint: Any = False) -> Task | None:
    is_known = {type(left), type(adjoint)} == {bool} and not (adjoint and B.is_complex())
    if not (is_known and B.ndim == 2 and is_system(LU, B if left else B.T) and are_pivots(pivots, LU)):
        return None
    solve = LuSolve(LU, B if left else B.T, pivots, is_transposed=adjoint == left)
    return Task(solve, [LU, B]) if left else Task(solve, [LU, B], torch.t)


def _slogdet(A: Any, kind: str = "linalg_slogdet") -> Task | None:
    determinant = LogDeterminant(A.T if _factors_transpose(A) else A)
    return Task(determinant, [A], getattr(torch.return_types, kind)) if is_system(A, A) else None


def _cholesky_inverse(input: Any, upper: Any = False) -> Task | None:
    if type(upper) is not bool or not is_system(input, input):
        return None
    return Task(CholeskyInverse(input.mH if upper else input), [input])


def _matrix_exp(input: Any) -> Task | None:
    return Task(Exponential(input), [input]) if is_system(input, input) else None


def _as_function_and_method(name: str) -> list[str]:
    return [f"torch:{name}", f"torch:Tensor.{name}"]


_operation = _TorchFactorizer(TorchRoutines()).operation
OPERATIONS = [
    _operation(["torch:linalg.cholesky"], _cholesky),
    _operation(["torch:linalg.cholesky_ex"], _with_info(_cholesky, "linalg_cholesky_ex")),
    _operation(["torch:linalg.solve_triangular"], _solve_triangular),
    _operation(_as_function_and_method("cholesky_solve"), _cholesky_solve),
    _operation(_as_function_and_method("cholesky_inverse"), _cholesky_inverse),
    _operation(["torch:linalg.qr"], _qr),
    _operation(["torch:linalg.svd"], _svd, LEAST_SVD_VALUES),
    _operation(_as_function_and_method("svd"), _svd_with_v, LEAST_SVD_VALUES),
    _operation(["torch:linalg.svdvals"], _svdvals, LEAST_SVD_VALUES),
    _operation(["torch:linalg.pinv"], _pinv_by_rcond, LEAST_SVD_VALUES),
    _operation(
        _as_function_and_method("pinverse"), lambda input, rcond=1e-15: _pinv(input, rtol=rcond), LEAST_SVD_VALUES
    ),
    _operation(["torch:linalg.lstsq"], _lstsq),
    _operation(["torch:linalg.solve"], _solve),
    _operation(["torch:linalg.inv", *_as_function_and_method("inverse")], _inv),
    _operation(["torch:linalg.inv_ex"], _with_info(_inv, "linalg_inv_ex")),
    _operation(["torch:linalg.lu_factor"], _lu_factor),
    _operation(["torch:linalg.lu_factor_ex"], _with_info(_lu_factor, "linalg_lu_factor_ex")),
    _operation(["torch:linalg.lu_solve"], _lu_solve),
    _operation(["torch:linalg.slogdet"], lambda A: _slogdet(A)),
    _operation(_as_function_and_method("slogdet"), lambda input: _slogdet(input, "slogdet")),
    _operation(["torch:linalg.matrix_exp", *_as_function_and_method("matrix_exp")], _matrix_exp),
    *listed(f"torch:linalg.{name}" for name in ("eig", "eigh", "eigvalsh")),
]
