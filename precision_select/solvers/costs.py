"""The microseconds of a library's own routines. The constants are fitted on an H100, by `python -m bench.solvers`."""

from ..precisions import native_precision
from .arithmetic import Arithmetic

# Each column waits for the one before it, which a faster card does not help.
_CHOLESKY_COLUMN_US, _SOLVING_COLUMN_US, _QR_COLUMN_US, _LU_COLUMN_US = 0.45, 0.2, 5, 2.5
# Of the rate of the card's products.
_SOLVING_SHARE, _QR_SHARE = 0.8, 0.5
# A panel of Householder's method is read again for each of its columns.
_QR_PASSES = 40


def arithmetic_us(arithmetic: Arithmetic, multiplications: float) -> float:
    return 2e-6 * multiplications / arithmetic.rates.tflops(native_precision(arithmetic.dtype))


def reading_us(arithmetic: Arithmetic, values: float) -> float:
    return 1e-3 * values * arithmetic.dtype.itemsize / arithmetic.rates.bandwidth_gb_s


def launches_us(arithmetic: Arithmetic, count: float) -> float:
    return count * arithmetic.rates.launch_us


def cholesky_us(arithmetic: Arithmetic, n: int) -> float:
    return _CHOLESKY_COLUMN_US * n + arithmetic_us(arithmetic, n**3 / 6) + reading_us(arithmetic, 4 * n * n)


def solving_us(arithmetic: Arithmetic, n: int, columns: int) -> float:
    """A triangular system."""
    work = arithmetic_us(arithmetic, n * n * columns / 2) / _SOLVING_SHARE
    return _SOLVING_COLUMN_US * n + work + reading_us(arithmetic, n * n / 2 + 2 * n * columns)


def qr_us(arithmetic: Arithmetic, m: int, n: int) -> float:
    """With Q. R alone takes about half of it."""
    work = arithmetic_us(arithmetic, 2 * m * n * n - 2 * n**3 / 3) / _QR_SHARE
    return _QR_COLUMN_US * n + work + reading_us(arithmetic, _QR_PASSES * m * n)


def lu_latency_us(n: int) -> float:
    return _LU_COLUMN_US * n
