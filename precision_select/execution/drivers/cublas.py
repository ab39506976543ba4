"""Classic cuBLAS, through CuPy's own wrappers on handles of ours: works wherever CuPy does."""

import threading
import weakref
from collections.abc import Sequence

from ...errors import UnavailableError
from ...hardware.devices import cublas_version
from ...libraries import cupy_stream
from ..kernel_calls import Call
from ..steps import Gemm, GemmShape
from .base import CUDA_TYPES, Driver, factor_addresses

_DEFAULT_ALGORITHM = -1
# Split-K may otherwise add its partial sums in a 16-bit output type.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16


class _Handle:
    def __init__(self) -> None:
        from cupy_backends.cuda.libs import cublas

        self.address = cublas.create()
        weakref.finalize(self, cublas.destroy, self.address).atexit = False
        cublas.setMathMode(self.address, _DISALLOW_REDUCED_PRECISION_REDUCTION)


class _Handles(threading.local):
    """A handle carries its stream, so threads cannot share one."""

    def __init__(self) -> None:
        self.by_device: dict[int, _Handle] = {}

    def on(self, device: int) -> int:
        if device not in self.by_device:
            self.by_device[device] = _Handle()
        return self.by_device[device].address


_handles = _Handles()


class _ClassicGemm:
    workspace_bytes = 0

    def __init__(self, shape: GemmShape, device: int) -> None:
        self._device = device

    def call(self, step: Gemm, workspace_offset: int) -> Call:
        import cupy
        from cupy_backends.cuda.libs import cublas

        shape = step.shape
        inputs, output = CUDA_TYPES[shape.input_dtype], CUDA_TYPES[shape.output_dtype]
        sizes = (int(shape.a.transposed), int(shape.b.transposed), shape.d.rows, shape.d.columns, shape.k)
        batched = shape.batch > 1
        gemm = cublas.gemmStridedBatchedEx if batched else cublas.gemmEx
        a_layout, b_layout, d_layout = (
            (cuda_type, matrix.ld, matrix.stride) if batched else (cuda_type, matrix.ld)
            for cuda_type, matrix in ((inputs, shape.a), (inputs, shape.b), (output, shape.d))
        )
        ending = (*([shape.batch] if batched else []), int(shape.compute_type), _DEFAULT_ALGORITHM)
        fixed_alpha, fixed_beta, given = factor_addresses(step)

        def multiply(slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
            if stream and cupy.cuda.runtime.streamIsCapturing(stream):
                raise UnavailableError(
                    "capturing a CUDA graph needs the backend cublaslt, and so nvmath-python; got cublas"
                )
            alpha_at, beta_at, _owner = given(alpha, beta) if given else (fixed_alpha, fixed_beta, None)
            a, b, d = (slots[slot] + offset for slot, offset in (step.a, step.b, step.d))
            arguments = (*sizes, alpha_at, a, *a_layout, b, *b_layout, beta_at, d, *d_layout, *ending)
            # CuPy's wrappers take the stream from CuPy, whatever the handle had.
            with cupy_stream(stream):
                gemm(_handles.on(self._device), *arguments)

        return multiply


DRIVER = Driver("cublas", False, 110000, cublas_version, _ClassicGemm)
