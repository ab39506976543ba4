"""PyTorch's factorizations that a block catches."""

from typing import Any

import torch

from ...solvers.base import Times
from ...solvers.cholesky import Cholesky
from ...solvers.tall import LeastSquares, Qr, Svd, is_tall
from ...solvers.triangular import TriangularSolve
from ...torch.gradients import requires_grad
from ..factorizing import Attempts, Factorizer, Runner, Task, is_system, listed, solving
from .factor_gradients import with_gradients
from .routines import TorchRoutines


class _TorchFactorizer(Factorizer):
    def runner(self, attempts: Attempts, task: Task) -> tuple[Runner | None, Times]:
        if not (torch.is_grad_enabled() and requires_grad(*task.arrays)):
            return super().runner(attempts, task)
        if isinstance(task.factorization, Cholesky | TriangularSolve):
            return with_gradients(attempts, task)
        return None, task.factorization.times(attempts.arithmetic)


def _cholesky(input: Any, *, upper: Any = False) -> Task | None:
    if not is_system(input, input) or type(upper) is not bool:
        return None
    return Task(Cholesky(input.T, "C"), [input], torch.t) if upper else Task(Cholesky(input, "F"), [input])


def _cholesky_ex(input: Any, *, upper: Any = False, check_errors: Any = False) -> Task | None:
    if type(check_errors) is not bool or (task := _cholesky(input, upper=upper)) is None:
        return None
    return task._replace(
        as_theirs=lambda factor: torch.return_types.linalg_cholesky_ex(
            (task.as_theirs(factor), input.new_zeros((), dtype=torch.int32))
        )
    )


def _solve_triangular(input: Any, B: Any, *, upper: Any, left: Any = True, unitriangular: Any = False) -> Task | None:
    if {type(upper), type(left), type(unitriangular)} != {bool} or not is_system(input, B if left else B.T):
        return None
    if left:
        return Task(TriangularSolve(input, B, not upper, "F", unitriangular), [input, B])
    return Task(TriangularSolve(input.T, B.T, upper, "C", unitriangular), [input, B], torch.t)


def _cholesky_solve(input: Any, input2: Any, upper: Any = False) -> Task | None:
    if type(upper) is not bool or not is_system(input2, input):
        return None
    return Task(TriangularSolve(input2.T if upper else input2, input, True, "F", and_transposed=True), [input2, input])


def _qr(A: Any, mode: Any = "reduced") -> Task | None:
    if not is_tall(A) or mode not in ("reduced", "r"):
        return None
    return Task(
        Qr(A, mode == "reduced"),
        [A],
        lambda found: torch.return_types.linalg_qr((A.new_empty(0), found[1]) if mode == "r" else found),
    )


def _svd(A: Any, full_matrices: Any = True, *, driver: Any = None) -> Task | None:
    if full_matrices is not False or driver is not None:
        return None
    if is_tall(A):
        return Task(Svd(A, ("F", "C" if A.is_cuda else "F")), [A], torch.return_types.linalg_svd)
    if not is_tall(A.T):
        return None
    svd = Svd(A.T, ("F" if A.is_cuda else "C", "C"))
    return Task(svd, [A], lambda found: torch.return_types.linalg_svd((found[2].T, found[1], found[0].T)))


def _svdvals(A: Any, *, driver: Any = None) -> Task | None:
    tall = A if is_tall(A) else A.T
    return Task(Svd(tall, None), [A]) if is_tall(tall) and driver is None else None


def _lstsq(input: Any, b: Any, rcond: Any = None, *, driver: Any = None) -> Task | None:
    """On a GPU it has only the driver "gels", which takes the columns to be independent and ignores `rcond`."""
    is_gels = driver == "gels" or (driver is None and input.is_cuda)
    if not (is_gels and is_tall(input) and len(b) == len(input) and (rcond is None or type(rcond) in (int, float))):
        return None

    def as_theirs(found: tuple[Any, Any]) -> Any:
        unknown = input.new_empty(0, dtype=torch.int64), input.new_empty(0)
        return torch.return_types.linalg_lstsq((found[0] if b.ndim == 2 else found[0][:, 0], found[1], *unknown))

    return Task(LeastSquares(input, b.reshape(len(b), -1)), [input, b], as_theirs)


def _solve(A: Any, B: Any, *, left: Any = True) -> Task | None:
    return solving(A, B) if left is True else None


_operation = _TorchFactorizer(TorchRoutines()).operation
_LISTED = ("eig", "eigh", "eigvalsh", "inv", "pinv", "lu_factor", "slogdet", "matrix_exp")
OPERATIONS = [
    _operation(["torch:linalg.cholesky"], _cholesky),
    _operation(["torch:linalg.cholesky_ex"], _cholesky_ex),
    _operation(["torch:linalg.solve_triangular"], _solve_triangular),
    _operation(["torch:cholesky_solve", "torch:Tensor.cholesky_solve"], _cholesky_solve),
    _operation(["torch:linalg.qr"], _qr),
    _operation(["torch:linalg.svd"], _svd),
    _operation(["torch:linalg.svdvals"], _svdvals),
    _operation(["torch:linalg.lstsq"], _lstsq),
    _operation(["torch:linalg.solve"], _solve),
    *listed([*(f"torch:linalg.{name}" for name in _LISTED), "torch:svd", "torch:matrix_exp"]),
]
