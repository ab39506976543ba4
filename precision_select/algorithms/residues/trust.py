"""One small INT8 product, which cuBLAS must get right before it is trusted with more. See device/blas/int8.py."""

import functools

import numpy as np

from ...arrays.cupy_arrays import cupy_library
from ...device.blas.gemms import gemm_steps
from ...device.blas.interface import BlasApi, RefusedError
from ...device.bound_plans import BoundPlan
from ...device.plans import Plan
from ...device.resources import DeviceResources
from ...device.views import Addresses, dense_view
from ...dtypes import I8, I32
from ...precisions import ComputeType

_BATCH, _ROWS, _COLUMNS, _K = 3, 128, 96, 160


def require_exact_int8(device: DeviceResources, api: BlasApi) -> None:
    """The first time, it waits for the GPU."""
    if not _is_exact(device, api):
        raise RefusedError("it got a small INT8 product wrong, as CUDA 13.0 before Update 1 does")


@functools.cache
def _is_exact(device: DeviceResources, api: BlasApi) -> bool:
    library, random = cupy_library(), np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (_BATCH, lines, _K), I8) for lines in (_ROWS, _COLUMNS))
    given = {"a": a, "b": b, "out": np.zeros((_BATCH, _ROWS, _COLUMNS), I32)}
    views = [dense_view(slot, array.dtype, array.shape) for slot, array in given.items()]
    # Plans have both a batch and single products.
    parts = ([view.cut(0, *run) for view in views] for run in ((0, 1), (1, _BATCH)))
    steps = [step for x, y, sums in parts for step in gemm_steps(x, y.T, sums, ComputeType.CUBLAS_COMPUTE_32I)]
    with device.made_current():
        plan = BoundPlan(Plan(tuple(steps)), device, api)
        arrays = {slot: library.from_numpy(array, device.index) for slot, array in given.items()}
        addresses: Addresses = {slot: library.address(array) for slot, array in arrays.items()}
        plan.run(library, addresses)
        return np.array_equal(library.download(arrays["out"]), a.astype(float) @ b.astype(float).mT)
