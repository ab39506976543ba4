"""The matrix exponential, by Taylor's series of the scaled matrix and repeated squaring."""

import math
from dataclasses import dataclass
from typing import Any

from ..dtypes import unit_roundoff
from . import costs
from .arithmetic import Arithmetic
from .base import Factorization, RejectedError, Times, probes, require_close

# The forms of the series, each with one more product than the last: the power that it is a polynomial in, and its
# whole degree (Paterson and Stockmeyer, 1973). The library has nothing to lose where less than the first will do.
_FORMS = (2, 4), (3, 6), (3, 9), (4, 12), (4, 16)
_TRIVIAL_DEGREE = 2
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
        result, degree, squarings, scaled = _series(arithmetic, arithmetic.routines.arrays.plain(self.a))
        expected = x = probes(arithmetic, len(result))
        for k in range(degree, 0, -1):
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


def _series(arithmetic: Arithmetic, a: Any) -> tuple[Any, int, int, Any]:
    """The exponential of a / 2^s, the series' degree, the number s, and a / 2^s."""

    def reach(degree: int) -> float:
        """Up to this norm, the first term that is left out is at most a rounding of `a` itself."""
        return (unit_roundoff(arithmetic.dtype) * math.factorial(degree + 1)) ** (1 / degree)

    if not reach(_TRIVIAL_DEGREE) < (size := _one_norm(a)) < 2.0**60:
        raise RejectedError("its norm is tiny, huge or not finite")
    step, degree = next((form for form in _FORMS if size <= reach(form[1])), _FORMS[-1])
    squarings, spared = max(math.ceil(math.log2(size / reach(degree))), 0), 0
    powers = [a * 2.0**-squarings]
    for _ in range(step - 1):
        powers.append(arithmetic.product(powers[-1], powers[0]))
    if squarings:  # the norms of powers bound the series' rest too (Al-Mohy and Higham, 2009), and are often smaller
        share = max(_one_norm(powers[2]) ** (1 / 3), _one_norm(powers[3]) ** (1 / 4)) / reach(degree)
        spared = min(max(math.floor(-math.log2(max(share, 2.0**-_MOST_SPARED))), 0), squarings)
    factors = [2.0 ** (spared * k) / math.factorial(k) for k in range(degree + 1)]
    result = powers[-1] * factors[-1]
    for first in range(degree - step, -1, -step):
        for k in range(step - 1, 0, -1):
            result += factors[first + k] * powers[k - 1]
        result.diagonal()[...] += factors[first]
        result = arithmetic.product(result, powers[-1]) if first else result
    return result, degree, squarings - spared, powers[0] * 2.0**spared


def _one_norm(a: Any) -> float:
    return float(abs(a).sum(0).max())
