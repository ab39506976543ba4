"""CuPy's own routines, for the small blocks of our factorizations."""

import warnings
from collections.abc import Sequence
from typing import Any

import cupy

from ...arrays.cupy_arrays import cupy_library
from ...dtypes import DType, is_complex
from ...solvers.routines import Order, Routines


def _scipy_linalg() -> Any:
    """It takes a while to import, and most programs never need it."""
    import cupyx.scipy.linalg

    return cupyx.scipy.linalg


class CupyRoutines(Routines):
    cholesky_column_us, first_pivot, svd_is_jacobi = 1.05, 0, False

    def __init__(self) -> None:
        self.arrays = cupy_library()

    def is_plain(self, array: Any) -> bool:
        return type(array) is cupy.ndarray and array.data.device_id == cupy.cuda.runtime.getDevice()

    def empty(self, like: Any, shape: Sequence[int], order: Order, dtype: DType | None = None) -> Any:
        return cupy.empty(shape, dtype or like.dtype, order)

    def eye(self, like: Any) -> Any:
        return cupy.eye(len(like), dtype=like.dtype, order="F")

    def fill_diagonal(self, a: Any, value: float) -> None:
        a.diagonal()[...] = value

    def largest(self, a: Any, axis: int) -> Any:
        return abs(a).max(axis) if is_complex(a.dtype) else cupy.maximum(a.max(axis), -a.min(axis))

    def cholesky(self, a: Any) -> Any:
        """`cupy.linalg.cholesky` asks cuSOLVER for the upper factor, which takes it half as long again."""
        cusolver, handle, n = cupy.cuda.cusolver, cupy.cuda.device.get_cusolver_handle(), len(a)
        name = {"f": "spotrf", "d": "dpotrf", "F": "cpotrf", "D": "zpotrf"}[a.dtype.char]
        matrix = handle, cupy.cuda.cublas.CUBLAS_FILL_MODE_LOWER, n, a.data.ptr, n
        size = getattr(cusolver, f"{name}_bufferSize")(*matrix)
        workspace, info = cupy.empty(size, a.dtype), cupy.empty(1, cupy.int32)
        getattr(cusolver, name)(*matrix, workspace.data.ptr, size, info.data.ptr)
        return a

    def solve_triangular(self, a: Any, b: Any, is_lower: bool, has_unit_diagonal: bool = False) -> Any:
        return _scipy_linalg().solve_triangular(a, b, lower=is_lower, unit_diagonal=has_unit_diagonal)

    def lu_factor(self, a: Any) -> tuple[Any, Any]:
        with warnings.catch_warnings(action="ignore"):  # that it is singular, which it may be only in FP32
            return _scipy_linalg().lu_factor(a, overwrite_a=True, check_finite=False)

    def lu_solve(self, factors: Any, b: Any) -> Any:
        return _scipy_linalg().lu_solve(factors, b, overwrite_b=True, check_finite=False)

    def eigh(self, a: Any) -> tuple[Any, Any]:
        values, vectors = cupy.linalg.eigh(a)
        return values[::-1], cupy.asfortranarray(vectors[:, ::-1])

    def qr(self, a: Any) -> tuple[Any, Any]:
        return cupy.linalg.qr(a)

    def svd(self, a: Any) -> tuple[Any, Any, Any]:
        return cupy.linalg.svd(a, full_matrices=False)
