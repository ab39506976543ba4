"""`ps.tune`: which of a program's products may be lowered, found by running it."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from ...errors import BadTypeError, BadValueError, must_be
from ...hardware.catalogue import parse_gpu
from ...hardware.gpu import Gpu
from ...policies.op_names import Op
from ...policies.requirements import parse_tolerance
from . import results
from .candidates import OWN, Value, candidates, coarse_candidate, is_steered, policy_text
from .summary import Findings, Tuning
from .trials import Trial, run_trial

# For each site, the index of a value among its candidates. The fastest has 0, but for FP8.
Selection: TypeAlias = dict[Op, int]
_COARSE = -1

_DEFAULT_TOLERANCE = 1e-3
_LEAST_RUNS = 3
# Where there are too many sites to try one by one, they go in groups, each of which gets about this many runs.
_RUNS_FOR_EACH = 3
# Up to this many candidates are tried from the fastest on. Float64 can have a dozen, which are bisected first.
_FEW_CANDIDATES = 4
# The first run has a pattern for sites, as only then does compiled code name its products by them.
_FIRST_POLICY = f"{OWN},*:*={OWN}"


def tune(
    work: Callable[[], Any],
    tolerance: float | None = None,
    *,
    accept: Callable[[Any, Any], Any] | None = None,
    max_runs: int = 40,
    gpu: Gpu | str | None = None,
) -> Tuning:
    """Run `work()` repeatedly within `accelerate`, to find which lines of code can use a lower precision.

    The reference is a run with every product `accurate`. A result passes if its arrays are within `tolerance` of the
    reference's, and if `accept(result, reference)` is true, whichever you give. With neither, the tolerance is 1e-3.
    `gpu` imitates that card. The returned object prints as a table, and its `policy` can be passed to `override`.
    """
    from tqdm import tqdm

    if not callable(work):
        raise BadTypeError(must_be("work", "a function that takes no argument", work))
    if accept is not None and not callable(accept):
        raise BadTypeError(must_be("accept", "a function of the result and the reference", accept))
    if isinstance(max_runs, bool) or not isinstance(max_runs, Integral):
        raise BadTypeError(must_be("max_runs", "a whole number", max_runs))
    if max_runs < _LEAST_RUNS:
        raise BadValueError(must_be("max_runs", f"at least {_LEAST_RUNS}", max_runs))
    if tolerance is not None or accept is None:
        tolerance = parse_tolerance(_DEFAULT_TOLERANCE if tolerance is None else tolerance)
    card = None if gpu is None else parse_gpu(gpu, "gpu")
    # The bar shows on a terminal, and in a notebook, whose stream is none.
    hides = False if "ipykernel" in sys.modules else None
    with tqdm(total=max_runs, desc="tuning", unit="run", file=sys.stderr, disable=hides, leave=False) as bar:
        return _Search(work, tolerance, accept, int(max_runs), card, bar.update).finish()


@dataclass
class _Search:
    _work: Callable[[], Any]
    _tolerance: float | None
    _accept: Callable[[Any, Any], Any] | None
    _max_runs: int
    _gpu: Gpu | None
    _after_run: Callable[[], object]
    _runs: int = 0
    _distance: float | None = None

    def __post_init__(self) -> None:
        result, first = self._run(_FIRST_POLICY, measure=True)
        steered = {site: list(filter(is_steered, tallies)) for site, tallies in first.sites.items()}
        self._candidates = {site: candidates(tallies) for site, tallies in steered.items() if tallies}
        self._coarse = {site: coarse_candidate(steered[site], values[0]) for site, values in self._candidates.items()}
        own = {site: len(values) - 1 for site, values in self._candidates.items()}
        if self._tolerance is not None:
            results.require_measurable(result)
        self._reference = results.kept(result)
        result, self._before = self._run(self._policy(own), measure=False)
        if not self._passes(result):
            raise BadValueError(self._why_not_repeated())
        # What has passed, each with the run in which its errors were measured.
        self._passed: list[tuple[Selection, Trial]] = [(own, first)]

    def _why_not_repeated(self) -> str:
        found = "accept refused it"
        if self._tolerance is not None and self._distance is not None and self._distance > self._tolerance:
            found = f"it differed by {self._distance:.2g}, over tolerance={self._tolerance:g}"
        return (
            f"work does not repeat its own result well enough to pass: with nothing lowered, {found}; "
            "seed its random numbers within it, and let it start from the same state each time"
        )

    def _policy(self, selection: Selection) -> str:
        return policy_text(self._values(selection))

    def _values(self, selection: Selection) -> dict[Op, Value]:
        return {
            site: (index == _COARSE and self._coarse[site]) or self._candidates[site][index]
            for site, index in selection.items()
        }

    def _run(self, policy: str, measure: bool) -> tuple[Any, Trial]:
        self._runs += 1
        try:
            return run_trial(self._work, policy, self._gpu, measure)
        finally:
            self._after_run()

    def _passes(self, result: Any) -> bool:
        if self._tolerance is not None:
            self._distance = results.distance(result, self._reference)
            if self._distance > self._tolerance:
                return False
        return self._accept is None or bool(self._accept(result, self._reference))

    def _passing(self, selection: Selection, measure: bool) -> Trial | None:
        try:
            result, trial = self._run(self._policy(selection), measure)
        except Exception:  # such as a matrix that is no longer positive definite
            if selection is self._passed[0][0]:
                raise
            return None
        return trial if self._passes(result) else None

    def finish(self) -> Tuning:
        is_complete, was_confirmed = self._lower(self._groups(), 0), True
        bearing = [site for site, index in self._passed[-1][0].items() if index == 0 and self._coarse[site]]
        is_complete = is_complete and self._lower([bearing] if bearing else [], _COARSE)
        selection, measured, after, distance = *self._passed[0], self._before, None
        for passed, its_errors in reversed(self._passed):
            if self._runs < self._max_runs and (trial := self._passing(passed, measure=False)):
                selection, measured, after, distance = passed, its_errors, trial, self._distance
                break
            was_confirmed = was_confirmed and len(self._passed) == 1
        remarks = [] if was_confirmed else ["A faster policy passed once but not when it was run again."]
        remarks += [] if is_complete else [f"It stopped at max_runs={self._max_runs}, with more left to try."]
        findings = Findings(self._values(selection), self._before, after, measured, self._runs, distance)
        return Tuning(self._policy(selection), findings, remarks)

    def _lower(self, first_groups: Iterable[list[Op]], least: int) -> bool:
        """Whether it tried all that it meant to. The last run is kept for confirming."""
        groups, latest = deque(first_groups), self._passed[-1][1] if len(self._passed) > 1 else self._before
        while groups:
            group, current = groups.popleft(), self._passed[-1][0]
            lowest, highest = least, max(current[site] for site in group)
            while lowest < highest:
                if self._runs + 1 >= self._max_runs:
                    return False
                index = lowest if highest - lowest <= _FEW_CANDIDATES else (lowest + highest) // 2
                changed = [site for site in group if current[site] > index]
                trial = self._passing(selection := {**current, **dict.fromkeys(changed, index)}, measure=True)
                if trial and trial.time_us(changed) < latest.time_us(changed):
                    self._passed.append((selection, latest := trial))
                    highest = index
                else:
                    lowest, highest = (lowest, index) if trial and index > lowest else (index + 1, highest)
            # Some of a group may go further than all of it could.
            rest = [site for site in group if self._passed[-1][0][site] > least]
            if len(group) > 1:
                groups += filter(None, (rest[: len(rest) // 2], rest[len(rest) // 2 :]))
        return True

    def _groups(self) -> Iterator[list[Op]]:
        sites = [site for site in self._before.sites if len(self._candidates.get(site, ())) > 1]
        runs = self._max_runs - self._runs - 1
        is_enough = sum(min(len(self._candidates[site]) - 1, _FEW_CANDIDATES + 2) for site in sites) <= runs
        # Half of the runs are left for splitting the groups.
        size = 1 if is_enough else math.ceil(len(sites) / max(runs // (2 * _RUNS_FOR_EACH), 1))
        return (sites[start : start + size] for start in range(0, len(sites), size))
