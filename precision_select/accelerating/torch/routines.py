"""PyTorch's own routines, for the small blocks of our factorizations."""

from collections.abc import Sequence
from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import PLAIN_TENSORS, TORCH, torch_dtype
from ...dtypes import DType
from ...solvers.routines import Order, Routines


class TorchRoutines(Routines):
    arrays, cholesky_column_us, first_pivot, svd_is_jacobi = TORCH, 0.45, 1, True

    def is_plain(self, array: Any) -> bool:
        is_dense = type(array) in PLAIN_TENSORS and array.layout is torch.strided and not array.is_nested
        return is_dense and (array.is_cuda or array.is_cpu) and not internals.is_intercepted()

    def empty(self, like: Any, shape: Sequence[int], order: Order, dtype: DType | None = None) -> Any:
        strides = (shape[1], 1) if order == "C" else (1, shape[0])
        return like.new_empty_strided(shape, strides, dtype=torch_dtype(dtype) if dtype else like.dtype)

    def eye(self, like: Any) -> Any:
        return torch.eye(len(like), dtype=like.dtype, device=like.device).T

    def fill_diagonal(self, a: Any, value: float) -> None:
        a.diagonal().fill_(value)

    def largest(self, a: Any, axis: int) -> Any:
        return torch.linalg.vector_norm(a, torch.inf, axis)

    def cholesky(self, a: Any) -> Any:
        return torch.linalg.cholesky_ex(a).L

    def solve_triangular(self, a: Any, b: Any, is_lower: bool, has_unit_diagonal: bool = False) -> Any:
        return torch.linalg.solve_triangular(a, b, upper=not is_lower, unitriangular=has_unit_diagonal)

    def lu_factor(self, a: Any) -> tuple[Any, Any]:
        return torch.linalg.lu_factor_ex(a)[:2]

    def lu_solve(self, factors: Any, b: Any) -> Any:
        return torch.linalg.lu_solve(*factors, b)

    def eigh(self, a: Any) -> tuple[Any, Any]:
        values, vectors = torch.linalg.eigh(a)
        return values.flip(0), vectors.flip(1)

    def qr(self, a: Any) -> tuple[Any, Any]:
        return torch.linalg.qr(a)

    def svd(self, a: Any) -> tuple[Any, Any, Any]:
        return torch.linalg.svd(a, full_matrices=False)
