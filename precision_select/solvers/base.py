"""What each factorization has, and the check of its residual with a few random vectors, in O(n²)."""

import contextlib
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..caches import KIB, Cache, cached
from ..dtypes import DType, real_of, unit_roundoff
from ..policies.choosing import ESTIMATED_GAIN
from .arithmetic import Arithmetic
from .routines import Routines

PROBES = 4
_TIMES_TYPICAL = 10
# Outside these, squares could have left FP64's range.
_LEAST_SIZE, _MOST_SIZE = 1e-120, 1e150
_kept_times = Cache(KIB // 2)


class RejectedError(ArithmeticError):
    """Our result cannot be vouched for, so the library's routine has to run."""


class Times(NamedTuple):
    """The cost model's microseconds."""

    theirs: float
    ours: float

    @property
    def gain(self) -> float:
        return self.theirs / self.ours


class Factorization(ABC):
    """One call. Its matrices all have one type, float32 or wider, and are never written to."""

    takes_complex = True
    room = 0.75  # for the temporaries of one product, as a multiple of the largest matrix
    has_free_signs = False  # which `settled` has to set, also where the library has run

    @abstractmethod
    def times(self, arithmetic: Arithmetic) -> Times: ...

    def kept_times(self, arithmetic: Arithmetic) -> Times:
        """For a choice that each call makes. The estimate rests on shapes alone, so it is worked out once."""
        key = arithmetic, type(self), *(getattr(field, "shape", field) for field in vars(self).values())
        if (times := _kept_times[key]) is None:
            times = _kept_times[key] = self.times(arithmetic)
        return times

    @abstractmethod
    def run(self, arithmetic: Arithmetic) -> Any:
        """It checks its result, which waits for the GPU, and may raise `RejectedError`."""

    def settled(self, arithmetic: Arithmetic, found: Any) -> Any:
        """A result in the library's form, ours or its own, with whatever is free in it set by one rule."""
        return found


class Alternatives(Factorization):
    """Several ways to one result. The fastest by estimate runs first, and if it fails, any other that still gains."""

    def __init__(self, *ways: Factorization) -> None:
        self.ways = ways

    def times(self, arithmetic: Arithmetic) -> Times:
        times = [way.times(arithmetic) for way in self.ways]
        return Times(times[0].theirs, min(x.ours for x in times))

    def run(self, arithmetic: Arithmetic) -> Any:
        times = {place: way.kept_times(arithmetic) for place, way in enumerate(self.ways)}
        first, *others = sorted(times, key=lambda place: times[place].ours)
        *earlier, last = first, *(place for place in others if times[place].gain > ESTIMATED_GAIN)
        for place in earlier:
            with contextlib.suppress(RejectedError):
                return self.ways[place].run(arithmetic)
        return self.ways[last].run(arithmetic)


def probes(arithmetic: Arithmetic, rows: int, seed: int = 0) -> Any:
    """They are drawn on the host, so the program's own random numbers stay as they would be."""
    return _probes(arithmetic.routines, arithmetic.dtype, arithmetic.device, rows, seed)


@cached(256 * KIB)
def _probes(routines: Routines, dtype: DType, device: int | None, rows: int, seed: int) -> Any:
    values = np.random.default_rng(seed).standard_normal((rows, PROBES), real_of(dtype))
    return routines.arrays.from_numpy(values.astype(dtype), device)


def norm(arithmetic: Arithmetic, x: Any) -> float:
    wide = arithmetic.cast(x, arithmetic.wide)
    return math.sqrt(float((wide * wide.conj()).sum().real))


def typical_residual(dtype: DType, terms: int) -> float:
    """Of the library's routine where its sums have so many terms, with what the probes' own products add."""
    return unit_roundoff(dtype) * max(math.sqrt(terms) / 5, 5)


def require_small(arithmetic: Arithmetic, residual: float, size: float, terms: int) -> None:
    if not (math.isfinite(residual) and _LEAST_SIZE < size < _MOST_SIZE):
        raise RejectedError("ours met values that are not finite, or too large or small to be checked")
    if residual > _TIMES_TYPICAL * typical_residual(arithmetic.dtype, terms) * size:
        raise RejectedError("ours had too large a residual")


def require_close(arithmetic: Arithmetic, found: Any, expected: Any, terms: int) -> None:
    require_small(arithmetic, norm(arithmetic, found - expected), norm(arithmetic, expected), terms)


def require_finite(arithmetic: Arithmetic, x: Any) -> None:
    if norm(arithmetic, x - x) != 0:
        raise RejectedError("ours met values that are not finite")
