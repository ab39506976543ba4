"""cuSOLVER's SVD by the polar decomposition, which neither CuPy nor PyTorch offers, through nvmath's binding."""

import functools
import importlib.util
import threading
from typing import Any

import numpy as np

from ..arrays.base import Library
from ..dtypes import F64, I32, DType, real_of
from ..errors import UnavailableError
from ..hardware.cuda_libraries import cupy_cublas
from .blas.interface import CUDA_TYPES
from .resources import resources_of

_WITH_VECTORS, _THIN = 1, 1
_one_at_a_time = threading.Lock()  # a handle serves one stream, and each call waits for its end anyway


@functools.cache
def has_polar_svd() -> bool:
    return importlib.util.find_spec("nvmath") is not None


@functools.cache
def _session(device: int) -> tuple[Any, int, int]:
    """The binding, a handle and its parameters."""
    cupy_cublas()  # CuPy loads its cuBLAS first, so that both use one installation
    try:
        from nvmath.bindings import cusolverDn
    except ImportError as error:
        raise UnavailableError(f"cannot load cuSOLVER's binding: {error}") from error
    return cusolverDn, cusolverDn.create(), cusolverDn.create_params()


def polar_svd(arrays: Library, a: Any, dtype: DType, device: int) -> tuple[Any, Any, Any]:
    """U, the singular values and V, not Vᴴ. It overwrites `a`, which is in Fortran's order and is not wide."""
    m, n = a.shape
    u, v = (arrays.empty((n, rows), dtype, device).T for rows in (m, n))
    values, info = arrays.empty((n,), real_of(dtype), device), arrays.empty((1,), I32, device)
    with _one_at_a_time, resources_of(device).made_current():
        kind, address = CUDA_TYPES[dtype], arrays.address
        matrices = kind, address(a), m, CUDA_TYPES[real_of(dtype)], address(values), kind, address(u), m, kind
        try:
            binding, handle, parameters = _session(device)
            binding.set_stream(handle, arrays.stream(device))
            problem = handle, parameters, _WITH_VECTORS, _THIN, m, n, *matrices, address(v), n, kind
            device_bytes, host_bytes = binding.xgesvdp_buffer_size(*problem)
            on_device, on_host = arrays.empty((device_bytes // 8 + 1,), F64, device), np.empty(host_bytes + 1, np.uint8)
            binding.xgesvdp(*problem, address(on_device), device_bytes, on_host.ctypes.data, host_bytes, address(info))
        except MemoryError:
            raise
        except Exception as error:  # the binding's own errors have no narrower base
            raise UnavailableError(f"cuSOLVER's polar SVD failed: {error}") from error
        if arrays.download(info)[0]:
            raise UnavailableError("cuSOLVER's polar SVD did not converge")
    return u, values, v
