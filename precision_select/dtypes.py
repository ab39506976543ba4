"""The element types that arrays may have."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from .errors import BadTypeError, must_be, one_of

DType: TypeAlias = np.dtype[Any]

F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)
# These only lie between our own steps.
F8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
I8: DType = np.dtype(np.int8)
I32: DType = np.dtype(np.int32)
C32: DType = np.dtype([("re", F16), ("im", F16)])

SHORT_NAMES = {F16: "f16", BF16: "bf16", F32: "f32", F64: "f64", C64: "c64", C128: "c128"}
ACCEPTED = one_of(dtype.name for dtype in SHORT_NAMES)

_BY_NAME = {
    name: dtype
    for dtype, short in SHORT_NAMES.items()
    for name in (short, dtype.name, dtype.name.replace("float", "fp") if dtype.kind == "f" else short)
}


def find_dtype(value: Any) -> DType | None:
    """The supported type that a name, a NumPy type or a PyTorch type stands for."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and (named := _BY_NAME.get(value.strip().lower())) is not None:
        return named
    if value is None:
        return None
    try:
        dtype = np.dtype(value)
        return dtype if dtype in SHORT_NAMES else _BY_NAME.get(dtype.name)
    except (TypeError, ValueError, SyntaxError):
        return None


def parse_dtype(value: Any, argument: str) -> DType:
    dtype = find_dtype(value)
    if dtype is None:
        raise BadTypeError(must_be(argument, ACCEPTED, value))
    return dtype


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_double(dtype: DType) -> bool:
    return dtype in (F64, C128)


def complex_of(dtype: DType) -> DType:
    return C128 if is_double(dtype) else C64


def real_of(dtype: DType) -> DType:
    return F64 if is_double(dtype) else F32


def working_dtype(*dtypes: DType) -> DType:
    """The narrowest type, FP32 at least, that holds all of these."""
    real = F64 if any(map(is_double, dtypes)) else F32
    return complex_of(real) if any(map(is_complex, dtypes)) else real


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, with float16 and bfloat16 meeting in float32."""
    return first if first == second else working_dtype(first, second)


@functools.cache
def unit_roundoff(dtype: DType) -> float:
    """The largest relative error of rounding to this type."""
    return float(ml_dtypes.finfo(dtype).eps) / 2
