"""A plan bound to a device: its kernels compiled, its GEMMs given to a driver."""

from ..arrays.base import Library
from ..cuda.enqueue import Enqueue, bind_launch
from ..cuda.views import round_up
from ..planning.plan import Gemm, GemmShape, Plan
from .blas import Driver, PreparedGemm
from .resources import DeviceResources

# Large scratch memory comes in whole units, so that the pool can serve a slightly larger shape from the same block.
_SCRATCH_UNIT = 2**20


class Program:
    def __init__(self, plan: Plan, device: DeviceResources, driver: Driver | None = None) -> None:
        self.device, self.kept = device, plan.kept
        with device.made_current():
            self._bind(plan, driver)

    def _bind(self, plan: Plan, driver: Driver | None) -> None:
        device, workspace = self.device, 0
        gemms: dict[GemmShape, PreparedGemm] = {}
        self._steps: list[Enqueue] = []
        for step in plan.steps:
            if isinstance(step, Gemm):
                assert driver is not None
                if (gemm := gemms.get(step.shape)) is None:
                    gemm = gemms[step.shape] = device.session(driver).prepare(step.shape)
                    workspace = max(workspace, gemm.workspace_bytes)
                self._steps.append(gemm.bind(step, plan.scratch_bytes))
            else:
                function = device.function(step.kernel)
                if step.shared_bytes:
                    device.allow_shared_bytes(function, step.shared_bytes)
                self._steps.append(bind_launch(step, function, device.cuda.driver.launchKernel))
        # The workspace is part of each call's scratch memory, so no two streams ever share one.
        size = plan.scratch_bytes + workspace
        self._scratch_bytes = round_up(size, _SCRATCH_UNIT) if size > _SCRATCH_UNIT else size

    def run(self, library: Library, slots: list[int], alpha: complex = 1) -> None:
        """`enqueue`, whichever device is current."""
        with self.device.made_current():
            self.enqueue(library, slots, alpha, 1)

    def enqueue(self, library: Library, slots: list[int], alpha: complex, beta: complex) -> None:
        """Put the steps on the library's current stream. `slots` has an entry to fill for the scratch."""
        index, release = self.device.index, None
        stream = library.stream(index)
        if self._scratch_bytes:
            slots[-1], _owner, release = library.scratch(self._scratch_bytes, index, stream)
        try:
            for step in self._steps:
                step(slots, stream, alpha, beta)
        finally:
            if release:
                release()
