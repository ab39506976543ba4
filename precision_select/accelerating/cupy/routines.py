"""CuPy's own routines, for the small blocks of our factorizations."""

import warnings
from collections.abc import Sequence
from typing import Any

import cupy

from ...arrays.cupy_arrays import cupy_library
from ...dtypes import DType
from ...solvers.routines import Order, Routines


def _scipy_linalg() -> Any:
    """It takes a while to import, and most programs never need it."""
    import cupyx.scipy.linalg

    return cupyx.scipy.linalg


class CupyRoutines(Routines):
    cholesky_column_us = 1.05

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
        return cupy.maximum(a.max(axis), -a.min(axis))

    def cholesky(self, a: Any) -> Any:
        """`cupy.linalg.cholesky` asks cuSOLVER for the upper factor, which takes it half as long again."""
        cusolver, handle, n = cupy.cuda.cusolver, cupy.cuda.device.get_cusolver_handle(), len(a)
        name = "dpotrf" if a.dtype == cupy.float64 else "spotrf"
        matrix = handle, cupy.cuda.cublas.CUBLAS_FILL_MODE_LOWER, n, a.data.ptr, n
        size = getattr(cusolver, f"{name}_bufferSize")(*matrix)
        workspace, info = cupy.empty(size, a.dtype), cupy.empty(1, cupy.int32)
        getattr(cusolver, name)(*matrix, workspace.data.ptr, size, info.data.ptr)
        return a

    def solve_triangular(self, a: Any, b: Any, is_lower: bool) -> Any:
        return _scipy_linalg().solve_triangular(a, b, lower=is_lower)

    def lu_factor(self, a: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that it is singular, which it may be only in FP32
            return _scipy_linalg().lu_factor(a, overwrite_a=True, check_finite=False)

    def lu_solve(self, factors: Any, b: Any) -> Any:
        return _scipy_linalg().lu_solve(factors, b, overwrite_b=True, check_finite=False)

    def eigh(self, a: Any) -> tuple[Any, Any]:
        values, vectors = cupy.linalg.eigh(a)
        return values[::-1], cupy.asfortranarray(vectors[:, ::-1])

    def svd(self, a: Any) -> tuple[Any, Any, Any]:
        return cupy.linalg.svd(a)

    def singular_values(self, a: Any) -> Any:
        return cupy.linalg.svd(a, compute_uv=False)
