"""What `ps.tune` found."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...policies.op_names import Op
from ...text import duration, printable, table
from .candidates import Value
from .trials import Trial, is_imitated


class Findings(NamedTuple):
    values: Mapping[Op, Value]  # of each site in the policy
    before: Trial
    after: Trial
    measured: Trial  # a run of the same policy as `after`, in which errors were measured
    runs: int
    distance: float | None  # of the result from the reference


class Tuning:
    """What `tune` returns. Its `policy` is for `ps.override`, for PRECISION_SELECT, or to be saved as a file."""

    def __init__(self, policy: str, findings: Findings, remarks: list[str]) -> None:
        lines = [*_lines(findings), *remarks, f"Policy: {policy}"]
        self.policy, self._text = policy, "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return self._text


def _lines(findings: Findings) -> Iterator[str]:
    values, before, after, measured, runs, distance = findings
    if not before.sites:
        yield "No product came through precision_select. NumPy's own never do: call ps.matmul on its arrays."
        return
    cards = {
        tally.call.decision.gpu.name for tally in before.tallies if tally.call.decision and tally.call.decision.gpu
    }
    if not cards:
        yield 'The products ran on the host, where no precision is faster. To imitate a card, pass gpu="RTX 4090".'
        return
    is_estimated = any(map(is_imitated, before.tallies))
    how = ", by imitation; the times are estimates" if is_estimated else ""
    yield f"Tuned in {runs} runs for {', '.join(sorted(cards))}{how}"
    times = [f"{name} (estimate)" if is_estimated else name for name in ("time", "before")]
    rows = (_cells(site, values.get(site), before, after, measured) for site in {**before.sites, **after.sites})
    yield from table([["op or site", "calls", "precision", "error", *times], *rows])
    yield _gain("Products, estimated" if is_estimated else "Products", *(x.time_us(x.sites) for x in (before, after)))
    if not is_estimated:
        yield _gain("The whole", before.wall_us, after.wall_us)
    if distance is not None:
        yield f"The result is within {distance:.1e} of the reference."


def _cells(site: Op, value: Value | None, before: Trial, after: Trial, measured: Trial) -> list[object]:
    tallies = after.sites.get(site, [])
    precisions = "/".join(dict.fromkeys(tally.call.decision.precision for tally in tallies if tally.call.decision))
    errors = [tally.error for tally in measured.sites.get(site, ()) if tally.error is not None]
    return [
        site,
        sum(tally.calls for tally in tallies),
        f"{precisions}, for {value:.0e}" if isinstance(value, float) else precisions,
        f"{max(errors):.1e}" if errors else "its own",
        *(duration(trial.time_us([site])) for trial in (after, before)),
    ]


def _gain(what: str, before_us: float, after_us: float) -> str:
    gain = f", {before_us / after_us:.2f} times as fast" if after_us else ""
    return f"{what}: {duration(after_us)} against {duration(before_us)}{gain}"
