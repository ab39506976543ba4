"""The matrix exponential, by Taylor's series of the scaled matrix and repeated squaring."""

import math
from dataclasses import dataclass
from typing import Any

from ..dtypes import is_double
from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times, probes, require_close

_DEGREE, _STEP = 16, 4  # the series is a polynomial in the fourth power, whose coefficients are cubics
_MOST_SINGLE_NORM, _MOST_DOUBLE_NORM = 2.0, 0.75  # up to these, the rest of the series is less than a rounding
_MOST_SPARED = 6  # squarings. With more, the powers that tell so could have underflowed.
_USUAL_PRODUCTS, _PASSES, _LAUNCHES = 8, 90, 300
_LEAST_TERMS = 1024


@dataclass
class Exponential(Factorization):
    """In C's order."""

    a: Any

    room = 4

    def times(self, arithmetic: Arithmetic) -> Times:
        n = len(self.a)
        passes = costs.reading_us(arithmetic, _PASSES * n * n)
        ours = max(_USUAL_PRODUCTS * arithmetic.time_us(n, n, n) + passes, costs.launches_us(arithmetic, _LAUNCHES))
        return Times(costs.arithmetic_us(arithmetic, _USUAL_PRODUCTS * n**3) + passes / 2, ours)

    def run(self, arithmetic: Arithmetic) -> Any:
        result, squarings, scaled = _series(arithmetic, arithmetic.routines.arrays.plain(self.a))
        expected = x = probes(arithmetic, len(result))
        for k in range(_DEGREE, 0, -1):
            expected = x + arithmetic.probed(scaled, expected) / k
        checks = [(found := arithmetic.probed(result, x), expected)]
        for _ in range(squarings):
            expected, result = arithmetic.probed(result, found), arithmetic.product(result, result)
            checks.append((found := arithmetic.probed(result, x), expected))
        # Tensor cores round towards zero, and each squaring doubles what the result has shrunk by. A Markov chain would
        # lose probability that way. The checks have no such bias, so they measure it, and it is undone.
        growth = 0.0
        for found, expected in checks:
            require_close(arithmetic, found, expected, max(len(x), _LEAST_TERMS))
            off, wide = (arithmetic.cast(y, arithmetic.wide) for y in (found - expected, expected))
            growth = 2 * growth + float((off * wide.conj()).sum().real / (wide * wide.conj()).sum().real)
        if not abs(growth) < 1:
            raise RejectedError("its squarings leave no digit")
        result += math.expm1(-growth) * result
        return result


def _series(arithmetic: Arithmetic, a: Any) -> tuple[Any, int, Any]:
    """The exponential of a / 2^s, the number s, and a / 2^s."""
    most_norm = _MOST_DOUBLE_NORM if is_double(arithmetic.dtype) else _MOST_SINGLE_NORM
    if not 0 < (size := _one_norm(a)) < 2.0**60:
        raise RejectedError("ours met zeros, or values that are not finite or too large")
    squarings = max(math.ceil(math.log2(size / most_norm)), 0)
    powers = [a * 2.0**-squarings]
    for _ in range(_STEP - 1):
        powers.append(arithmetic.product(powers[-1], powers[0]))
    # The norms of powers bound the series' rest too (Al-Mohy and Higham, 2009), and are often far smaller.
    size = max(_one_norm(powers[2]) ** (1 / 3), _one_norm(powers[3]) ** (1 / 4), 2.0**-_MOST_SPARED * most_norm)
    spared = min(max(math.floor(math.log2(most_norm / size)), 0), squarings)
    factors = [2.0 ** (spared * k) / math.factorial(k) for k in range(_DEGREE + 1)]
    result = powers[-1] * factors[-1]
    for first in range(_DEGREE - _STEP, -1, -_STEP):
        for k in range(_STEP - 1, 0, -1):
            result += factors[first + k] * powers[k - 1]
        result.diagonal()[...] += factors[first]
        result = arithmetic.product(result, powers[-1]) if first else result
    return result, squarings - spared, powers[0] * 2.0**spared


def _one_norm(a: Any) -> float:
    return float(abs(a).sum(0).max())
