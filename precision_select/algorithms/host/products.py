"""Products of NumPy arrays: at NumPy's speed in FP32 and FP64, and with a GPU's rounding otherwise."""

import math
from collections.abc import Iterator

import numpy as np

from ...dtypes import DType, complex_of, is_complex, real_of, working_dtype
from ...precisions import TRAITS
from ...rounding import Array
from ...specs import Shape
from ..method import Method
from .centring import centred
from .lines import Lines
from .scaling import Rounded, balancing_shifts, round_operand


def multiply(a: Lines, b: Lines, method: Method, shape: Shape, result_dtype: DType, may_centre: bool = False) -> Array:
    """a @ b.T, in FP32 or wider, as a new array of this shape."""
    traits = TRAITS[method.precision]
    of_a = math.prod(a.shape[:-1]) if math.prod(b.shape[:-2]) == 1 else a.shape[-2]
    is_centred = may_centre and traits.centres(a.dtype, b.dtype, of_a, b.shape[-2])
    is_whole = 0 not in (*shape, a.shape[-1]) and not (a.is_expanded or b.is_expanded)
    if is_centred and is_whole and (found := centred(a.whole(), b.whole(), traits)):
        of_rests = multiply(Lines.of(found.a), Lines.of(found.b), method, shape, result_dtype)
        with np.errstate(all="ignore"):
            return (of_rests + found.terms).astype(working_dtype(of_rests.dtype, result_dtype))
    if traits.embeds_complex and (is_complex(a.dtype) or is_complex(b.dtype)):
        reals = method.for_reals()
        parts = multiply(a.as_reals(False), b.as_reals(True), reals, (*shape[:-1], 2 * shape[-1]), result_dtype)
        return np.ascontiguousarray(parts).view(complex_of(parts.dtype))
    of_both = [None if x.is_encoded else x.dtype for x in (a, b)]
    in_place = {1: method.reads_in_place(*of_both), -1: method.reads_in_place(*of_both[::-1])}
    shifts, sums = None if any(in_place.values()) else balancing_shifts(a, b, method.precision), None

    def rounded(lines: Lines, sign: int) -> Iterator[tuple[slice, Rounded]]:
        own = None if shifts is None else sign * shifts[(0,) * (shifts.ndim - len(lines.shape))]
        for part, slab in lines.slabs():
            yield part, Rounded(slab, None) if in_place[sign] else round_operand(slab, method.precision, own)

    whole_a = None if a.is_expanded else list(rounded(a, 1))
    for columns, right in rounded(b, -1):
        for rows, left in whole_a or rounded(a, 1):
            tile = _tile(left, right, method, result_dtype)
            if tile.shape == shape:
                return tile
            sums = np.empty(shape, tile.dtype) if sums is None else sums
            sums[..., rows, columns] = tile
    assert sums is not None
    return sums


def _tile(left: Rounded, right: Rounded, method: Method, result_dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        sums = method.imitate(left.values, right.values)
        exponents = [] if left.exponents is None else [left.exponents]
        exponents += [] if right.exponents is None else [right.exponents.mT]
        if exponents:
            sums = np.ldexp(sums.astype(real_of(result_dtype), copy=False), sum(exponents))
    return sums


def finish(sums: Array, alpha: complex, beta: complex, c: Array | None, bias: Array | None, dtype: DType) -> Array:
    """alpha * sums + beta * c + bias, rounded once to `dtype`. It may overwrite `sums`."""
    addends = [addend.dtype for addend in (c, bias) if addend is not None]
    working = working_dtype(sums.dtype, dtype, *addends)
    with np.errstate(all="ignore"):
        sums = sums.astype(working, copy=False)
        if alpha != 1:
            sums *= alpha
        if c is not None:
            sums += c if beta == 1 else beta * c.astype(working, copy=False)
        if bias is not None:
            sums += bias
        return sums.astype(dtype, copy=False)
