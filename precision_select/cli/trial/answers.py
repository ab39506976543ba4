"""How far the numbers of some runs are from those on which two plain runs agree."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .outputs import Line, Printed, lines_of

# A residual is noise around zero, and no two ways agree on its digits. So under SMALL, up to FLOOR is no difference.
FLOOR, SMALL = 1e-5, 1e-2


@dataclass
class Counts:
    compared: int = 0
    varying: int = 0
    timings: int = 0
    # Of those that were compared:
    under_floor: int = 0
    whole: int = 0

    @property
    def has_only_counters(self) -> bool:
        """Where results vary and only whole numbers repeat, those are likely steps and sizes, and no answers."""
        return self.varying > 0 and self.whole == self.compared


class Difference(NamedTuple):
    excess: float  # over what it may be
    relative: float
    found: Printed
    plain: str


@dataclass
class Answers:
    """Of one run."""

    largest: Difference | None = None
    failure: str | None = None
    failed_at: Printed | None = None

    def fail(self, failure: str, at: Printed | None) -> None:
        if self.failure is None:
            self.failure, self.failed_at = failure, at

    def note(self, found: Printed, plain: str, tolerance: float) -> None:
        ours, theirs = _value(found.text), _value(plain)
        if not (math.isfinite(ours) and math.isfinite(theirs)):
            if str(ours) != str(theirs):
                self.fail(f"{found.text} in place of {plain}", found)
            return
        distance = abs(ours - theirs)
        if distance == 0 or (abs(theirs) < SMALL and distance <= FLOOR):
            return
        allowed = max(tolerance * abs(theirs), min(_last_digit(found.text), _last_digit(plain)))
        excess = distance / (allowed * (1 + 1e-6)) if allowed else math.inf  # decimals do not subtract exactly
        if self.largest is None or excess > self.largest.excess:
            size = max(abs(ours), abs(theirs))
            self.largest = Difference(excess, abs(ours / size - theirs / size), found, plain)


def compare_outputs(plain: Sequence[Path], others: Sequence[Path], tolerance: float) -> tuple[Counts, list[Answers]]:
    counts, answers, keep_step = Counts(), [Answers() for _ in others], None
    for first, second, *lines in itertools.zip_longest(*map(lines_of, (*plain, *others))):
        is_steady = keep_step is not False and _wording(first) == _wording(second)
        if not is_steady and keep_step is None:
            # If the plain runs have more or fewer lines, those from here on cannot be paired.
            keep_step = len({sum(1 for _ in lines_of(path)) for path in plain}) == 1
        pairs = zip(first.numbers, second.numbers, strict=True) if first and is_steady else ()
        steady = [one.text == other.text for one, other in pairs]
        if first:
            _count(counts, first, steady)
        for found, line in zip(answers, lines, strict=True):
            if is_steady and _wording(line) != _wording(first):
                found.fail("it prints other text" if line else "its output ends early", line.start if line else None)
            elif line and first and is_steady:
                for number, of_plain, is_compared in zip(line.numbers, first.numbers, steady, strict=True):
                    if is_compared and number.text != of_plain.text:
                        found.note(number, of_plain.text, tolerance)
            new = _not_finite(line)
            if len(new) > max(len(_not_finite(first)), len(_not_finite(second))):
                found.fail(f"a new {new[0].text}", new[0])
    return counts, answers


def _count(counts: Counts, line: Line, steady: list[bool]) -> None:
    compared = list(itertools.compress(line.numbers, steady))
    counts.compared += len(compared)
    counts.varying += len(line.numbers) - len(compared)
    counts.timings += line.timings
    counts.whole += sum(number.text.lstrip("+-").isdigit() for number in compared)
    counts.under_floor += sum(0 < abs(_value(number.text)) < FLOOR for number in compared)


def _wording(line: Line | None) -> tuple[int, int] | None:
    return (line.wording, len(line.numbers)) if line else None


def _not_finite(line: Line | None) -> list[Printed]:
    return [number for number in line.numbers if number.text[-1].isalpha()] if line else []


def _value(text: str) -> float:
    return float(text.replace(",", "").removesuffix("j"))


def _last_digit(text: str) -> float:
    """Its unit. A whole number is taken for a count or an index, which rounding does not move by one."""
    digits, _, exponent = text.lower().partition("e")
    decimals = len(digits.partition(".")[2])
    return float(f"1e{int(exponent or 0) - decimals}") if decimals or exponent else 0
