"""What each factorization has."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .arithmetic import Arithmetic

_CLEAR_GAIN = 1.15  # the cost model can be off


class RejectedError(ArithmeticError):
    """Our result cannot be vouched for, so the library's routine has to run."""


class Times(NamedTuple):
    """The cost model's microseconds."""

    theirs: float
    ours: float

    @property
    def is_gain(self) -> bool:
        return self.theirs > _CLEAR_GAIN * self.ours


class Factorization(ABC):
    """One call. Its matrices are all float32 or all float64, and are never written to."""

    @abstractmethod
    def times(self, arithmetic: Arithmetic) -> Times: ...

    @abstractmethod
    def run(self, arithmetic: Arithmetic) -> Any:
        """It checks its result, which waits for the GPU, and may raise `RejectedError`."""

    def settled(self, arithmetic: Arithmetic, found: Any) -> Any:
        """A result in the library's form, ours or its own, with whatever is free in it set by one rule."""
        return found
