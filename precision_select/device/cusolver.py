"""The routines of cuSOLVER that CuPy and PyTorch do not both offer, through nvmath's binding.

Their matrices are float64 or complex128 in Fortran's order, and are overwritten. Each call waits for its end.
"""

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays.base import Library
from ..dtypes import F64, I32, DType, is_complex
from ..errors import UnavailableError
from ..hardware.cuda_libraries import cupy_cublas
from .blas.interface import CUDA_TYPES
from .resources import resources_of

_WITH_VECTORS, _THIN = 1, 1
_one_at_a_time = threading.Lock()  # a handle serves one stream


@functools.cache
def has_cusolver() -> bool:
    return importlib.util.find_spec("nvmath") is not None


@functools.cache
def _handles(binding: Any, device: int) -> tuple[int, int]:
    return binding.create(), binding.create_params()


@contextlib.contextmanager
def _session(arrays: Library, device: int) -> Iterator[tuple[Any, int, int]]:
    """The binding, a handle on the library's stream, and its parameters."""
    cupy_cublas()  # CuPy loads its cuBLAS first, so that both use one installation
    from nvmath.bindings import cusolver, cusolverDn

    with _one_at_a_time, resources_of(device).made_current():
        try:
            handle, parameters = _handles(cusolverDn, device)
            cusolverDn.set_stream(handle, arrays.stream(device))
            yield cusolverDn, handle, parameters
        except cusolver.cuSOLVERError as error:
            raise UnavailableError(f"cuSOLVER failed: {error}") from error


def polar_svd(arrays: Library, a: Any, dtype: DType, device: int) -> tuple[Any, Any, Any, float]:
    """U, the singular values and V, not Vᴴ, of a matrix that is not wide. Then by how much it has perturbed that."""
    (m, n), kind, address = a.shape, CUDA_TYPES[dtype], arrays.address
    u, v = (arrays.empty((n, rows), dtype, device).T for rows in (m, n))
    values, info = arrays.empty((n,), F64, device), arrays.empty((1,), I32, device)
    matrices = kind, address(a), m, CUDA_TYPES[F64], address(values), kind, address(u), m, kind, address(v), n
    with _session(arrays, device) as (binding, handle, parameters):
        problem = handle, parameters, _WITH_VECTORS, _THIN, m, n, *matrices, kind
        device_bytes, host_bytes = binding.xgesvdp_buffer_size(*problem)
        on_device, on_host = arrays.empty((device_bytes // 8 + 1,), F64, device), np.empty(host_bytes + 1, np.uint8)
        workspaces = address(on_device), device_bytes, on_host.ctypes.data, host_bytes
        perturbation = binding.xgesvdp(*problem, *workspaces, address(info))
        if arrays.download(info)[0]:
            raise UnavailableError("cuSOLVER's polar SVD did not converge")
    return u, values, v, perturbation


def factor_panel(arrays: Library, a: Any, dtype: DType, device: int) -> Any:
    """LU of a tall matrix, which PyTorch would give to a slower routine. Its pivots are on the host, from 0."""
    (m, n), name, address = a.shape, "zgetrf" if is_complex(dtype) else "dgetrf", arrays.address
    pivots, info = arrays.empty((n,), I32, device), arrays.empty((1,), I32, device)
    with _session(arrays, device) as (binding, handle, _):
        size = getattr(binding, f"{name}_buffer_size")(handle, m, n, address(a), m)
        workspace = arrays.empty((size + 1,), dtype, device)
        getattr(binding, name)(handle, m, n, address(a), m, address(workspace), address(pivots), address(info))
        return arrays.download(pivots) - 1
