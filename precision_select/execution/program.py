"""A plan bound to a device: its kernels compiled, its GEMMs given to a driver."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..errors import UnavailableError
from ..libraries import Library
from ..precisions import Precision
from .drivers import DRIVERS
from .drivers.base import Driver, PreparedGemm, RefusedError
from .kernel_calls import kernel_call
from .planner import plan_product
from .product import Product
from .steps import Gemm, GemmShape, Plan

CACHED_PLANS = 1024


class _ThreadContext(threading.local):
    """A new thread has no CUDA context until it names a device, and a bare launch would not make one."""

    def __init__(self) -> None:
        self.is_set = False


_thread = _ThreadContext()


class Program:
    def __init__(self, plan: Plan, device: int, driver: Driver | None = None) -> None:
        import cupy

        self._runtime = cupy.cuda.runtime
        self._device = device
        gemms: dict[GemmShape, PreparedGemm] = {}
        self._calls = []
        with self._on_device():
            self._runtime.setDevice(device)
            for step in plan.steps:
                if isinstance(step, Gemm):
                    assert driver is not None
                    if step.shape not in gemms:
                        gemms[step.shape] = driver.prepare(step.shape, device)
                    self._calls.append(gemms[step.shape].call(step, plan.scratch_bytes))
                else:
                    self._calls.append(kernel_call(step, device))
        # The workspace is part of each call's scratch memory, so no two streams ever share one.
        self.scratch_bytes = plan.scratch_bytes + max((g.workspace_bytes for g in gemms.values()), default=0)

    def _on_device(self) -> AbstractContextManager[Any]:
        import cupy

        return cupy.cuda.Device(self._device)

    def run(self, library: Library, slots: list[int], alpha: complex = 1, beta: complex = 1) -> None:
        """Enqueue the steps on the library's current stream. `slots` has an entry to fill for the scratch."""
        if self._runtime.getDevice() != self._device:
            with self._on_device():
                return self.run(library, slots, alpha, beta)
        if not _thread.is_set:
            self._runtime.setDevice(self._device)
            _thread.is_set = True
        stream = library.stream(self._device)
        release: Callable[[], None] | None = None
        if self.scratch_bytes:
            slots[-1], _owner, release = library.scratch(self.scratch_bytes, self._device, stream)
        try:
            for call in self._calls:
                call(slots, stream, alpha, beta)
        finally:
            if release:
                release()


@functools.lru_cache(maxsize=CACHED_PLANS)
def product_program(product: Product, precision: Precision, piece: int | None, backend: str, device: int) -> Program:
    return first_accepted(functools.partial(plan_product, product, precision, piece), precision, backend, device)


def first_accepted(make_plan: Callable[[bool], Plan], precision: Precision, backend: str, device: int) -> Program:
    """A program on the first driver that accepts the plan. `make_plan` is told whether it may fuse."""
    refusals = {}
    for driver in DRIVERS.values() if backend == "auto" else [DRIVERS[backend]]:
        # A driver that has no kernel with a fused bias may well have one without.
        for fuses in dict.fromkeys((driver.fuses, False)):
            try:
                return Program(make_plan(fuses), device, driver)
            except RefusedError as refusal:
                refusals[driver.name] = f"the backend {driver.name} supports {driver.supports}, but {refusal}"
    raise UnavailableError(f"cannot run this {precision} product: {'; '.join(refusals.values())}")
