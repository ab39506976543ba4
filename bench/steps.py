"""The time of each step of a plan, apart from the others."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import cupy

from precision_select.device.bound_plans import bound_step
from precision_select.device.plans import Gate, Plan
from precision_select.device.resources import resources_of
from precision_select.runtime.recording.observers import observing

from .harness import race


def without_wgmma() -> contextlib.AbstractContextManager[Any]:
    """Triton kernels that are first loaded within it use `mma.sync`, as on a GeForce."""
    return mock.patch.dict(os.environ, DISABLE_MMA_V3="1")


def plan_of(product: Callable[[], object]) -> Plan:
    observed: list[Any] = []
    with observing(observed.append):
        product()
    return observed[-1].plan


def step_times(plan: Plan, **arrays: Any) -> dict[str, float]:
    """In microseconds, by each step's number and name. The plan must have no GEMM. `arrays` go by their slots."""
    device, scratch = resources_of(cupy.cuda.Device().id), cupy.empty(plan.scratch_bytes, "B")
    addresses = {slot: array.data.ptr for slot, array in {**arrays, "scratch": scratch}.items()}
    addresses["totals"] = device.pinned_buffer()[0]
    steps = {
        f"{place} {step.kernel.entry}": functools.partial(bound_step(step, device), addresses, 0, 1, 1)
        for place, step in enumerate(plan.steps, 1)
        if not isinstance(step, Gate)
    }
    for step in steps.values():
        step()
    return {name: race({name: step}, rounds=5)[name] for name, step in steps.items()}
