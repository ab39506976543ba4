"""One run of a function that is being tuned, under one policy."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...accelerating.blocks import accelerate
from ...device.resources import resources_of
from ...hardware.devices import inventory
from ...hardware.gpu import Gpu
from ...policies.op_names import Op, Site
from ...runtime.recording.recorders import Tally
from ...runtime.settings.snapshots import override
from ..record import Recording
from .candidates import estimated_us


class Trial(NamedTuple):
    sites: dict[Op, list[Tally]]  # of the products that were decided, the costliest site first
    wall_us: float

    @property
    def tallies(self) -> list[Tally]:
        return [tally for tallies in self.sites.values() for tally in tallies]

    def time_us(self, sites: Iterable[Op]) -> float:
        return sum(time_of(tally) for site in sites for tally in self.sites.get(site, ()))


def run_trial(work: Callable[[], Any], policy: str, gpu: Gpu | None, measure: bool) -> tuple[Any, Trial]:
    """The result of the work, and what was recorded."""
    with accelerate(), override(policy, gpu), Recording(measure) as recording:
        start = time.perf_counter()
        result = work()
        tallies = recording._tallies()
        for index in {tally.call.device for tally in tallies} - {None}:
            with resources_of(index).made_current():
                resources_of(index).cuda.runtime.deviceSynchronize()
        wall_us = 1e6 * (time.perf_counter() - start)
    sites: dict[Op, list[Tally]] = {}
    for tally in tallies:
        if tally.call.problem or tally.call.attention:
            # A policy names the site itself, whoever has called it.
            sites.setdefault(Site(tally.name.name) if isinstance(tally.name, Site) else tally.name, []).append(tally)
    return result, Trial(dict(sorted(sites.items(), key=lambda site: -sum(map(time_of, site[1])))), wall_us)


def is_imitated(tally: Tally) -> bool:
    """Whether it was decided for another card than ran it, so that its own time says nothing."""
    card, device = tally.call.decision and tally.call.decision.gpu, tally.call.device
    return card is not None and (device is None or card != inventory().devices[device].gpu)


def time_of(tally: Tally) -> float:
    call = tally.call
    if (call.problem or call.attention) and call.decision and is_imitated(tally):
        return tally.calls * estimated_us(call, call.decision)
    return tally.time_us or 0.0
