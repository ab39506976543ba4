"""The one comparison of ways to run some work, by estimated or by measured times.

The first way is the library's own, or the more accurate one. It runs unless another is clearly faster.
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from ..hardware.calibration import WayTimes

Way = TypeVar("Way", bound=Hashable)

# What another way must gain over the first. An estimate needs more room, as the cost model can be off.
MEASURED_GAIN, ESTIMATED_GAIN = 1.1, 1.2
# Even this estimate makes a way worth timing, so that a card which the model misjudges finds its gains too.
PROPOSED_GAIN = 0.7


def fastest(times: Mapping[Way, float], least_gain: float) -> Way:
    first, best = next(iter(times)), min(times, key=times.__getitem__)
    return best if times[first] > least_gain * times[best] else first


class Timing(NamedTuple):
    """The measured times of one kind of work. There are none if it could not be timed."""

    times: WayTimes

    @property
    def winner(self) -> str | None:
        """None for the first way."""
        winner = fastest(self.times, MEASURED_GAIN) if self.times else None
        return None if winner == next(iter(self.times), None) else winner

    @property
    def gain(self) -> float | None:
        """Of the best other way over the first."""
        first, *others = list(self.times.values()) or [0.0]
        return round(first / min(others), 2) if others else None

    def __str__(self) -> str:
        if not self.times:
            return "it could not be timed on this card"
        first, *others = self.times
        if not others:
            return f"{first} was measured on this card, and leaves no time to gain"
        best = min(others, key=self.times.__getitem__)
        return f"{best} was measured on this card at {self.gain:.2f} times the speed of {first}"


def rounded(size: int) -> int:
    """To the nearest power of the square root of 2. Sizes that round alike are one kind of work."""
    return size and round(2 ** (round(2 * math.log2(size)) / 2))
