"""Classic cuBLAS, through CuPy's own wrappers on handles of ours: works wherever CuPy does."""

import functools
import threading
import weakref
from typing import Any

from ...arrays.cupy_arrays import cupy_stream
from ...errors import UnavailableError
from ...hardware.cublas_faults import has_split_k_fault, sound_length
from ...hardware.cuda_libraries import cublas_version, cupy_cublas
from ...hardware.devices import Device
from ...precisions import ComputeType
from ..enqueue import Enqueue
from ..plans import Factor, Gemm, GemmShape
from ..views import Address, Addresses
from .interface import CUDA_TYPES, BlasApi, factor_addresses

_DEFAULT_ALGORITHM = -1
# Split-K may otherwise add its partial sums in a 16-bit output type.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16


class _Handle:
    def __init__(self) -> None:
        cublas = cupy_cublas()
        self.address = cublas.create()
        weakref.finalize(self, cublas.destroy, self.address).atexit = False
        cublas.setMathMode(self.address, _DISALLOW_REDUCED_PRECISION_REDUCTION)


class _ClassicSession(threading.local):
    """A handle carries its stream, so each thread has its own. No shape needs preparing."""

    workspace_bytes = 0

    def __init__(self, card: Device) -> None:
        self._card = card

    @functools.cached_property
    def _handle(self) -> _Handle:
        return _Handle()

    def prepare(self, shape: GemmShape) -> "_ClassicSession":
        return self

    def bind(self, step: Gemm, workspace_offset: int) -> Enqueue:
        """This API hides its algorithm, so a K that it might split wrongly is cut in two."""
        shape, card = step.shape, self._card
        if not (_uses_tensor_cores(shape) and has_split_k_fault(card.gpu, cublas_version())):
            return self._bind_whole(step)
        if (length := sound_length(shape.k, shape.input_dtype, card.multiprocessors or 1)) == shape.k:
            return self._bind_whole(step)
        # The short rest comes first, so that a 16-bit result is rounded at its full size only once.
        rest = self.bind(_terms(step, length, shape.k), workspace_offset)
        most = self._bind_whole(_terms(step, 0, length)._replace(beta=Factor.ONE))

        def multiply(*arguments: Any) -> None:
            rest(*arguments)
            most(*arguments)

        return multiply

    def _bind_whole(self, step: Gemm) -> Enqueue:
        import cupy

        cublas, shape = cupy_cublas(), step.shape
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

        def multiply(addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
            if stream and cupy.cuda.runtime.streamIsCapturing(stream):
                raise UnavailableError(
                    "capturing a CUDA graph needs the backend cublaslt, and so nvmath-python; got cublas"
                )
            alpha_at, beta_at, _owner = given(alpha, beta) if given else (fixed_alpha, fixed_beta, None)
            a, b, d = (addresses[slot] + offset for slot, offset in (step.a, step.b, step.d))
            arguments = (*sizes, alpha_at, a, *a_layout, b, *b_layout, beta_at, d, *d_layout, *ending)
            # CuPy's wrappers take the stream from CuPy, whatever the handle had.
            with cupy_stream(stream):
                gemm(self._handle.address, *arguments)

        return multiply


def _uses_tensor_cores(shape: GemmShape) -> bool:
    return shape.input_dtype.itemsize <= 2 or shape.compute_type is ComputeType.CUBLAS_COMPUTE_32F_FAST_TF32


def _terms(step: Gemm, start: int, stop: int) -> Gemm:
    """The step for a part of K. This API reads K from the shape, and not from its matrices."""
    shape, size = step.shape, step.shape.input_dtype.itemsize
    in_a, in_b = 1 if shape.a.transposed else shape.a.ld, shape.b.ld if shape.b.transposed else 1
    a, b = (Address(at.slot, at.offset + start * stride * size) for at, stride in ((step.a, in_a), (step.b, in_b)))
    return step._replace(shape=shape._replace(k=stop - start), a=a, b=b)


API = BlasApi(
    name="cublas",
    fuses=False,
    reads_fp8=False,
    oldest_version=110000,
    version=cublas_version,
    start=_ClassicSession,
)
