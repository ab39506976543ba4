"""What cuBLAS's two APIs, the classic one and cuBLASLt, have in common."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...dtypes import BF16, C64, C128, F8, F16, F32, F64, I8, I32, SHORT_NAMES, DType, complex_of, is_complex
from ...errors import UnavailableError
from ...hardware.devices import Device
from ...precisions import ComputeType
from ..enqueue import Enqueue
from ..plans import Factor, Gemm, GemmShape

# cudaDataType_t
CUDA_TYPES = {F32: 0, F64: 1, F16: 2, C64: 4, C128: 5, BF16: 14, I8: 3, I32: 10, F8: 28}

_16F, _32F, _64F, _TF32, _32I = ComputeType
_SCALE_DTYPES = {_16F: F16, _32F: F32, _TF32: F32, _64F: F64, _32I: I32}
# Input type, output type and compute type.
COMBINATIONS = (
    (F16, F16, _16F),
    (F16, F16, _32F),
    (F16, F32, _32F),
    (BF16, BF16, _32F),
    (BF16, F32, _32F),
    (F32, F32, _32F),
    (F32, F32, _TF32),
    (C64, C64, _32F),
    (C64, C64, _TF32),
    (F64, F64, _64F),
    (C128, C128, _64F),
    (I8, I32, _32I),
    (F8, F16, _32F),
    (F8, BF16, _32F),
    (F8, F32, _32F),
)


class RefusedError(Exception):
    """An API cannot run a GEMM; the next one may."""


class FaultError(UnavailableError):
    """This cuBLAS cannot be trusted with a GEMM's input type, through either API."""


class PreparedGemm(Protocol):
    """An API's state for one GEMM shape."""

    workspace_bytes: int

    def bind(self, step: Gemm, workspace_offset: int) -> Enqueue: ...


class BlasSession(Protocol):
    """An API's handles and caches for one device."""

    def prepare(self, shape: GemmShape) -> PreparedGemm: ...


@dataclass(frozen=True, eq=False)
class BlasApi:
    name: str
    fuses: bool  # takes a bias, and a c that is not the output
    reads_fp8: bool
    oldest_version: int
    version: Callable[[], int]
    start: Callable[[Device], BlasSession]

    @property
    def supports(self) -> str:
        types = (f"{SHORT_NAMES.get(i, i)}->{SHORT_NAMES.get(o, o)} in {c.name}" for i, o, c in COMBINATIONS)
        return f"cuBLAS {version_text(self.oldest_version)} or later, with {', '.join(types)}"

    def open(self, card: Device) -> BlasSession:
        try:
            version = self.version()
        except Exception as error:  # the bindings raise their own types for a missing library
            raise RefusedError(f"it cannot be loaded ({error})") from error
        if version < self.oldest_version:
            raise RefusedError(f"cuBLAS is version {version_text(version)}")
        return self.start(card)


def check_types(shape: GemmShape) -> None:
    if (shape.input_dtype, shape.output_dtype, shape.compute_type) not in COMBINATIONS:
        raise RefusedError(f"it has no {shape.input_dtype} to {shape.output_dtype} product")


def version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def scale_dtype(shape: GemmShape) -> DType:
    """The type in which cuBLAS reads alpha and beta."""
    real = _SCALE_DTYPES[shape.compute_type]
    return complex_of(real) if is_complex(shape.input_dtype) else real


_CONSTANTS = {dtype: np.array([0, 1], dtype) for dtype in (F16, F32, F64, C64, C128, I32)}
_CONSTANT_ADDRESSES = {dtype: constants.ctypes.data for dtype, constants in _CONSTANTS.items()}


def factor_addresses(
    step: Gemm,
) -> tuple[int, int, Callable[[complex, complex], tuple[int, int, Any]] | None]:
    """Host addresses of alpha and beta; if either is the call's, a function that gives both and their owner."""
    dtype = scale_dtype(step.shape)
    zero = _CONSTANT_ADDRESSES[dtype]
    fixed_alpha = 0 if step.alpha is Factor.GIVEN else zero + step.alpha * dtype.itemsize
    fixed_beta = 0 if step.beta is Factor.GIVEN else zero + step.beta * dtype.itemsize
    if fixed_alpha and fixed_beta:
        return fixed_alpha, fixed_beta, None
    real = ctypes.c_double if step.shape.compute_type is _64F else ctypes.c_float
    block, pair_bytes = real * 4, 2 * ctypes.sizeof(real)

    def given(alpha: complex, beta: complex) -> tuple[int, int, Any]:
        owner = block(alpha.real, alpha.imag, beta.real, beta.imag)
        address = ctypes.addressof(owner)
        return fixed_alpha or address, fixed_beta or address + pair_bytes, owner

    return fixed_alpha, fixed_beta, given
