"""The arithmetic of `split_f64`: integers multiplied modulo several small numbers, and rebuilt from their residues."""

import math
from typing import NamedTuple

# The largest that are coprime and whose residues fit a byte. With all of them, a scaled value still fits 63 bits.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
COUNTS = range(3, len(MODULI) + 1)

# Norms are summed in FP32.
_NORM_MARGIN = 0.999
# The error that the count is chosen for where there is no tolerance.
_FP64_ERROR = 8e-16
# Balancing can leave the operands' norms this much above those of normal data, so less is not worth balancing.
_SLACK, _LEAST_SPREAD = 1.25, 16
# What the certificate allows an element, as a share of its terms. The rest of the promise is for the last rounding.
_FP64_BOUND, _FP32_BOUND = 2.7e-14, 1e-5
# An element's error over the limit on a norm: six standard deviations of rounding, and the most that rebuilding adds.
_DEVIATIONS, _REBUILDING = 6 / math.sqrt(3), 2.0**-58
# The magnitudes of a line at the limit are about this large, which leaves a byte room for its larger values.
_TYPICAL_MAGNITUDE = 32


class Certificate(NamedTuple):
    """How an INT8 product of magnitudes shows that an element's terms are large beside its error."""

    least: int  # of that product, for an element to be vouched for
    coarseness: int  # the bits that are dropped from a scaled value's magnitude
    rebuilt_unit: int


def piece_length(columns: int) -> int:
    """The real terms in one piece of K. Pieces are products of their own, and are added in FP64.

    Short ones let many rows' residues be held at once, which pays where many columns have to be converted for them.
    """
    return 2**16 if columns <= 256 else 2**14


def norm_limit(count: int, terms: int) -> float:
    """With rows and columns up to this norm, and then rounded, no sum passes half the moduli's product."""
    return _NORM_MARGIN * math.sqrt(math.prod(MODULI[:count]) / 2) - math.sqrt(terms)


def rebuilt_unit(count: int) -> int:
    """A scaled sum is rebuilt in 64 bits, as a multiple of this power of two."""
    return math.prod(MODULI[:count]).bit_length() - 64


def allowed_spread(k: int) -> float:
    """The most that ||a|| ||b|| can be over the product's size, once they are balanced or found not to need it."""
    return max(_SLACK * math.sqrt(k), _LEAST_SPREAD)


def typical_error(count: int, terms: int) -> float:
    """The error of rounding both operands, if each scale falls short of the limit by nearly the whole factor of 2."""
    return 2 * math.sqrt(max(terms, _LEAST_SPREAD) / 3) / norm_limit(count, terms)


def count_for_fp64(terms: int) -> int:
    return next(count for count in COUNTS if _SLACK * typical_error(count, terms) <= _FP64_ERROR)


def certificate_for(count: int, k: int, parts: int, is_double: bool) -> Certificate:
    """`parts` is 2 for complex values."""
    limit = norm_limit(count, k * parts)
    coarseness = max(math.ceil(math.log2(limit / (_TYPICAL_MAGNITUDE * math.sqrt(k)))), 0)
    error = (_DEVIATIONS + _REBUILDING * limit) * limit * math.sqrt(parts)
    least = error / (_FP64_BOUND if is_double else _FP32_BOUND) / 4**coarseness
    return Certificate(min(math.ceil(least), 2**31 - 1), coarseness, rebuilt_unit(count))
