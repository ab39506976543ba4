"""Whether a way kept the program's answers, by its values beside those of the plain run and the control."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .pools import Move, Watched, distance, move_of, split_by_argument, takes_of
from .records import Sample

# Noise that moves so many times as far as in the control leaves a way in doubt, or fails it.
DOUBTFUL, FAILING = 3, 30
# The first operands may have come through sums whose order is not fixed.
_REPEATS_WITHIN = 1e-5


class Finding(NamedTuple):
    """Of one pool of values."""

    line: str
    move: Move
    control: Move | None  # if the values are noise

    @property
    def times_control(self) -> float:
        assert self.control is not None
        if math.isinf(self.move.absolute):  # not even a control that is as far off excuses that
            return FAILING if math.isinf(self.control.absolute) else math.inf
        return self.move.absolute / self.control.absolute


class Answers(NamedTuple):
    """Of one way."""

    within: bool | None
    doubt: str | None = None  # why `within` is None
    worst: Finding | None = None
    worst_noise: Finding | None = None
    compared: int = 0  # pools
    noise: int = 0


def judged(way: Watched, plain: Watched, control: Watched | None, tolerance: float) -> Answers:
    """`control` is None if it crashed. Then no value counts as noise."""
    if math.isinf(way.changed_at):
        return Answers(None, "it changed no call")
    findings = list(_findings(way, plain, control, tolerance))
    noise = [finding for finding in findings if finding.control]
    others = [finding for finding in findings if not finding.control and finding.move.has_finite]
    worst = max(others, key=lambda finding: finding.move.relative, default=None)
    worst_noise = max(noise, key=lambda finding: finding.times_control, default=None)
    times = worst_noise.times_control if worst_noise else 0
    skipped = [x.line for x in plain.pools if x not in way.pools and (control is None or x in control.pools)]
    doubt = None
    if (worst and worst.move.relative > tolerance) or times > FAILING:
        return Answers(False, None, worst, worst_noise, len(others), len(noise))
    if times > DOUBTFUL:
        doubt = f"noise moved over {DOUBTFUL} times as far as in the control"
    elif skipped:
        doubt = f"it never came to {skipped[0]}, where the plain run took a value"
    elif not others:
        doubt = f"{'only noise' if noise else 'no value'} left the GPU after a call that it changed"
    return Answers(None if doubt else True, doubt, worst, worst_noise, len(others), len(noise))


def _findings(way: Watched, plain: Watched, control: Watched | None, tolerance: float) -> Iterator[Finding]:
    callers = Counter(line for line, _ in {(taker.line, taker.caller) for taker in plain.pools})
    for taker, theirs in plain.pools.items():
        line = f"{taker.line} from {taker.caller}" if taker.caller and callers[taker.line] > 1 else taker.line
        pools = way.pools.get(taker), theirs, control.pools.get(taker) if control else None
        for ours, of_plain, shaken in split_by_argument(taker, pools):
            if ours and of_plain and any(take.time >= way.changed_at for take in takes_of(ours)):
                by_rounding = move_of(shaken, of_plain) if shaken else None
                is_noise = by_rounding is not None and by_rounding.relative > tolerance
                yield Finding(line, move_of(ours, of_plain), by_rounding if is_noise else None)


def repeats(runs: list[Watched]) -> bool | None:
    """Whether all runs gave their first caught call the same operands. None if none of them could see those."""
    *others, plain = (run.fingerprints for run in runs)
    if not (plain or any(others)):
        return None
    # Which worker gets which task may vary, but the first task is always some worker's first.
    return all(
        other.keys() == plain.keys()
        and all(any(itertools.starmap(_are_alike, itertools.product(other[key], plain[key]))) for key in plain)
        for other in others
    )


def _are_alike(one: list[Sample], other: list[Sample]) -> bool:
    if [x.shape for x in one] != [x.shape for x in other]:
        return False
    return all(
        distance([pair]).relative <= _REPEATS_WITHIN for pair in zip(one, other, strict=True) if pair[0].values.size
    )
