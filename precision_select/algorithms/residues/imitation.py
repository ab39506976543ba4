"""`split_f64` on the host. It rounds as the kernels do, and then multiplies the integers in FP64 without residues."""

import numpy as np

from ...device.views import runs
from ...dtypes import F64, DType, is_complex, is_double, working_dtype
from ...rounding import Array
from .moduli import Certificate, allowed_spread, certificate_for, norm_limit, piece_length

_NO_EXPONENT, _VANISHING = -20000, 8000
# Integers whose lines have norms up to 2^26 have exact products in FP64.
_EXACT_BITS = 26


def multiply_by_residues(a: Array, b: Array, count: int, is_certified: bool) -> Array:
    own, dtype = working_dtype(a.dtype, b.dtype), working_dtype(a.dtype, b.dtype, F64)
    piece = piece_length(b.shape[-2]) // (1 + is_complex(dtype))
    with np.errstate(all="ignore"):
        cuts = (slice(*run) for run in runs(max(a.shape[-1], 1), piece))
        pieces = (_piece(a[..., k].astype(dtype), b[..., k].astype(dtype), count, is_certified, own) for k in cuts)
        return sum(pieces, next(pieces))


def _piece(a: Array, b: Array, count: int, is_certified: bool, own: DType) -> Array:
    parts = 1 + is_complex(a.dtype)
    finite: list[Array] = [np.isfinite(x) for x in (a, b)]
    left, right = (np.where(mask, x, 0) for mask, x in zip(finite, (a, b), strict=True))
    shifts, limit = _shifts(left, right), norm_limit(count, a.shape[-1] * parts)
    (left, row_scales), (right, column_scales) = _integers(left, shifts, limit), _integers(right, -shifts, limit)
    dropped = max(int(np.ceil(np.log2(limit))) - _EXACT_BITS, 0)
    high_left, high_right = (np.rint(x * 2.0**-dropped) * 2.0**dropped for x in (left, right))
    sums = high_left @ high_right.mT + (high_left @ (right - high_right).mT + (left - high_left) @ right.mT)
    sums = _scaled(sums, -row_scales - column_scales.mT)
    if is_certified and a.shape[-1]:
        certificate = certificate_for(count, a.shape[-1], parts, is_double(own))
        is_doubted = _doubted(left, right, row_scales + column_scales.mT, certificate) | _selects(a) | _selects(b).mT
        sums = np.where(is_doubted, a.astype(own) @ b.astype(own).mT, sums) if is_doubted.any() else sums
    if all(mask.all() for mask in finite):
        return sums
    rows, columns = (mask.all(-1, keepdims=True) for mask in finite)
    return np.where(rows & columns.mT, sums, a @ b.mT)


def _doubted(left: Array, right: Array, scales: Array, certificate: Certificate) -> Array:
    """As in kernels/doubt_tiles.cu, but element by element. It doubts all that may be a large whole number."""
    sizes = [np.maximum(abs(x.real), abs(x.imag)) for x in (left, right)]
    of_left, of_right = (np.minimum(np.floor(x * 2.0**-certificate.coarseness), 127) for x in sizes)
    sums = of_left @ of_right.mT
    at_least = np.ldexp(sums, 2 * certificate.coarseness - scales)
    return (sums < certificate.least) | ((at_least > 2**40) & (at_least < 2**53))


def _selects(values: Array) -> Array:
    return (abs(values).sum(-1, keepdims=True) <= 2) & (values == np.rint(values)).all(-1, keepdims=True)


def _scaled(values: Array, exponents: Array) -> Array:
    if not is_complex(values.dtype):
        return np.ldexp(values, exponents)
    return np.stack([np.ldexp(values.real, exponents), np.ldexp(values.imag, exponents)], -1).view(values.dtype)[..., 0]


def _log_norms(values: Array, shifts: Array | int, axis: int) -> Array:
    """The norms' logarithms to the base 2, found without overflow or underflow."""
    exponents = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1]
    top = np.where(values != 0, exponents + shifts, _NO_EXPONENT).max(axis, keepdims=True, initial=_NO_EXPONENT)
    return top + np.log2(np.linalg.norm(_scaled(values, shifts - top), axis=axis, keepdims=True))


def _shifts(a: Array, b: Array) -> Array:
    """As in kernels/balance_norms.cu."""
    of_a, of_b = _log_norms(a, 0, -2), _log_norms(b, 0, -2)
    whole_a, whole_b, size = (np.logaddexp2.reduce(2 * x, -1, keepdims=True) / 2 for x in (of_a, of_b, of_a + of_b))
    is_needed = whole_a + whole_b > size + np.log2(allowed_spread(a.shape[-1]))
    shifts = np.clip(np.nan_to_num(np.rint((of_b - of_a) / 2)), -_VANISHING, _VANISHING)
    return np.where(is_needed, shifts, 0).astype(np.int32)


def _integers(values: Array, shifts: Array, limit: float) -> tuple[Array, Array]:
    norms = _log_norms(values, shifts, -1)
    scales = np.where(np.isfinite(norms), np.floor(np.log2(limit) - norms), 0).astype(np.int32)
    scaled = _scaled(values, shifts + scales)
    return _rounded(scaled.real) + 1j * _rounded(scaled.imag) if is_complex(values.dtype) else _rounded(scaled), scales


def _rounded(values: Array) -> Array:
    """As in kernels/take_residues.cu."""
    dither = (np.arange(values.shape[-1], dtype=np.uint32) * np.uint32(0x9E3779B9) >> 21) / 2**11
    fraction, whole = np.modf(abs(values))
    return np.copysign(whole + (fraction + dither >= 1), values)
