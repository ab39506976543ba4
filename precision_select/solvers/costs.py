"""The microseconds of a library's own routines. The constants are fitted on an H100, by `python -m bench.solvers`."""

from ..dtypes import is_complex
from ..precisions import native_precision
from .arithmetic import Arithmetic

# Each column waits for the one before it, which a faster card does not help.
_CHOLESKY_COLUMN_US, _SOLVING_COLUMN_US, _QR_COLUMN_US, _LU_COLUMN_US = 0.4, 0.21, 4.5, 2.5
_SVD_COLUMN_US, _EIGH_COLUMN_US = 50, 10
_SOLVING_VALUE_US = 6e-5  # for each value of a solution, in the library's small blocks
# For each value of a column of Householder's method, and further for its first so many.
_QR_VALUE_US, _QR_FIRST_VALUES_US, _QR_FIRST_VALUES = 1.6e-4, 5.5e-4, 20_000
_SUBSTITUTION_SHARE, _SUBSTITUTION_LAUNCHES = 0.35, 5  # of the rate of the card's products; the least that one takes


def arithmetic_us(arithmetic: Arithmetic, multiplications: float, is_wide: bool = False) -> float:
    rate = arithmetic.rates.tflops(native_precision(arithmetic.wide if is_wide else arithmetic.dtype))
    return (8e-6 if is_complex(arithmetic.dtype) else 2e-6) * multiplications / rate


def reading_us(arithmetic: Arithmetic, values: float) -> float:
    return 1e-3 * values * arithmetic.dtype.itemsize / arithmetic.rates.bandwidth_gb_s


def launches_us(arithmetic: Arithmetic, count: float) -> float:
    return count * arithmetic.rates.launch_us


def cholesky_us(arithmetic: Arithmetic, n: int) -> float:
    """Of a block."""
    return _CHOLESKY_COLUMN_US * n + arithmetic_us(arithmetic, n**3 / 6)


def whole_cholesky_us(arithmetic: Arithmetic, n: int) -> float:
    waiting = arithmetic.routines.cholesky_column_us * n
    return waiting + arithmetic_us(arithmetic, n**3 / 6) + reading_us(arithmetic, 5 * n * n)


def solving_us(arithmetic: Arithmetic, n: int, columns: int) -> float:
    """A triangular system."""
    return max(_SOLVING_COLUMN_US, _SOLVING_VALUE_US * columns) * n + arithmetic_us(arithmetic, n * n * columns / 2)


def substitution_us(arithmetic: Arithmetic, n: int, columns: int) -> float:
    """This one is our own kernel."""
    share = 1 if arithmetic.is_in_slow_fp64 else _SUBSTITUTION_SHARE
    work = arithmetic_us(arithmetic, n * n * columns / 2) / share + reading_us(arithmetic, 2 * n * columns)
    return max(work, launches_us(arithmetic, _SUBSTITUTION_LAUNCHES))


def qr_us(arithmetic: Arithmetic, m: int, n: int, forms_q: bool) -> float:
    column = _QR_COLUMN_US + _QR_VALUE_US * m + _QR_FIRST_VALUES_US * min(m, _QR_FIRST_VALUES)
    return column * n + arithmetic_us(arithmetic, (1 + forms_q) * (m * n * n - n**3 / 3))


def lu_latency_us(n: int) -> float:
    return _LU_COLUMN_US * n


def lu_us(arithmetic: Arithmetic, m: int, n: int) -> float:
    return lu_latency_us(n) + arithmetic_us(arithmetic, m * n * n / 2 - n**3 / 6)


def svd_us(arithmetic: Arithmetic, m: int, n: int) -> float:
    """With vectors. Most of it is spent on rotations, which are bound by memory."""
    square = _SVD_COLUMN_US * n + reading_us(arithmetic, 10 * n**3) + arithmetic_us(arithmetic, 10 * n**3)
    return square + (m > n) * qr_us(arithmetic, m, n, forms_q=True)


def eigh_us(arithmetic: Arithmetic, n: int) -> float:
    """In FP64."""
    reading = reading_us(arithmetic, n**3 / 3) * arithmetic.wide.itemsize / arithmetic.dtype.itemsize
    return _EIGH_COLUMN_US * n + reading + arithmetic_us(arithmetic, 2.5 * n**3, is_wide=True)
