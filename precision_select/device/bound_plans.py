"""A plan that is bound to a device: its kernels are compiled, and cuBLAS has chosen how to run its GEMMs."""

import struct

from ..arrays.base import Library
from ..caches import KIB, charge
from ..dtypes import I8
from .blas.int8 import divisible
from .blas.interface import BlasApi, FaultError, PreparedGemm, check_types
from .blas.tuning import tuning_for
from .enqueue import Enqueue, bind_launch, bind_triton_launch
from .launches import Launch
from .plans import Gate, Gemm, GemmShape, Plan
from .resources import DeviceResources
from .triton_launches import TritonLaunch
from .views import Addresses, round_up

_LEAST_ROUNDED_BYTES, _MOST_ROUNDED_BYTES = 2**20, 2**31
_BYTES_PER_STEP = KIB


class BoundPlan:
    def __init__(self, plan: Plan, device: DeviceResources, api: BlasApi | None = None) -> None:
        self.device = device
        charge(_BYTES_PER_STEP * len(plan.steps))
        with device.made_current():
            self._bind(plan, api)

    def _bind(self, plan: Plan, api: BlasApi | None) -> None:
        device, workspace = self.device, 0
        gemms: dict[GemmShape, PreparedGemm] = {}

        def bind_gemm(step: Gemm, offset: int = plan.scratch_bytes) -> Enqueue:
            nonlocal workspace
            assert api is not None
            if (gemm := gemms.get(step.shape)) is None:
                check_types(step.shape)
                if fault := device.cublas_fault(step.shape.input_dtype):
                    raise FaultError(fault)
                gemm = gemms[step.shape] = device.session(api).prepare(step.shape)
                workspace = max(workspace, gemm.workspace_bytes)
            return gemm.bind(step, offset)

        def bind_product(step: Gemm) -> Enqueue:
            nonlocal workspace
            if step.shape.input_dtype != I8:
                return bind_gemm(step)
            # Its parts may be bound later, and must then find their workspace.
            workspace = max(workspace, tuning_for(step.shape, device.capability).workspace_bytes)
            return divisible(step, bind_gemm)

        # cuBLAS loads and chooses while the kernels compile.
        with device.compiling(plan.kernels):
            products = iter([bind_product(step) for step in plan.steps if isinstance(step, Gemm)])
        self._steps = [next(products) if isinstance(step, Gemm) else bound_step(step, device) for step in plan.steps]
        # The workspace is part of each call's scratch memory, so no two streams ever share one.
        self._scratch_bytes = rounded_scratch(plan.scratch_bytes + workspace)

    def run(self, library: Library, addresses: Addresses, alpha: complex = 1) -> None:
        """As `enqueue`, whichever device is current."""
        with self.device.made_current():
            self.enqueue(library, addresses, alpha, 1)

    def enqueue(self, library: Library, addresses: Addresses, alpha: complex, beta: complex) -> None:
        """Put the steps on the library's current stream. The scratch memory is allocated here."""
        index, release = self.device.index, None
        stream = library.stream(index)
        if self._scratch_bytes:
            addresses["scratch"], _owner, release = library.scratch(self._scratch_bytes, index, stream)
        else:
            addresses["scratch"] = 0
        try:
            for step in self._steps:
                step(addresses, stream, alpha, beta)
        finally:
            if release:
                release()


def rounded_scratch(size: int) -> int:
    """Up to a power of two, or one and a half times one, so that a pool can serve many shapes from a few blocks."""
    return round_up(size, 1 << size.bit_length() - 2) if _LEAST_ROUNDED_BYTES < size < _MOST_ROUNDED_BYTES else size


def bound_step(step: Gate | Launch | TritonLaunch, device: DeviceResources) -> Enqueue:
    if isinstance(step, Gate):
        return _bound_gate(step, device)
    function, launch_kernel = device.function(step.kernel), device.cuda.driver.launchKernel
    if shared_bytes := step.shared_bytes if isinstance(step, Launch) else function.shared_bytes:
        device.allow_shared_bytes(function.handle, shared_bytes)
    if isinstance(step, Launch):
        return bind_launch(step, function.handle, launch_kernel)
    return bind_triton_launch(step, function.handle, shared_bytes, launch_kernel)


class DoubtedError(Exception):
    """The library's own arithmetic would now be faster than going on."""


def _bound_gate(gate: Gate, device: DeviceResources) -> Enqueue:

    def wait(addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
        device.cuda.runtime.streamSynchronize(stream)
        if struct.unpack_from("f", device.pinned_buffer()[1])[0] > gate.most_share:
            raise DoubtedError

    return wait
