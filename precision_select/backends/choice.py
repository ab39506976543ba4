"""The back ends for a GPU, and the order in which they are asked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..errors import UnavailableError
from ..planning.direct_plans import direct_plan
from ..planning.gemm_plans import gemm_plan
from ..planning.modular_plans import modular_plan
from ..planning.plan import Plan, Refusal
from ..planning.product import Product
from ..precisions import TRAITS, Method
from . import cublas, cublaslt
from .blas import Driver, RefusedError
from .program import Program
from .resources import DeviceResources

DRIVERS = {driver.name: driver for driver in (cublaslt.DRIVER, cublas.DRIVER)}


class Backend(Protocol):
    @property
    def driver(self) -> Driver | None:
        """What runs the GEMMs of its plans."""

    def plan(self, product: Product, method: Method, capability: tuple[int, int]) -> Plan | Refusal: ...


class OwnKernels:
    driver = None

    def plan(self, product: Product, method: Method, capability: tuple[int, int]) -> Plan | Refusal:
        return direct_plan(product, method, capability) or Refusal("no kernel of ours takes it")


@dataclass(frozen=True, eq=False)
class Blas:
    driver: Driver
    fuses: bool

    def plan(self, product: Product, method: Method, capability: tuple[int, int]) -> Plan | Refusal:
        if TRAITS[method.precision].is_modular:
            assert method.piece is not None
            plan = modular_plan(product, method.piece)
        else:
            plan = gemm_plan(product, method, self.fuses)
        return self.driver.refusal(plan) or plan


_OWN = OwnKernels()
# A driver that has no kernel with a fused bias may well have one without.
_BLAS = [Blas(driver, fuses) for driver in DRIVERS.values() for fuses in dict.fromkeys((driver.fuses, False))]
# By the names that `ps.override(backend=...)` takes.
BACKENDS: dict[str, list[Backend]] = {
    name: [_OWN, *(blas for blas in _BLAS if name in ("auto", blas.driver.name))] for name in ("auto", *DRIVERS)
}


def first_accepted(
    plan_on: Callable[[Backend], Plan | Refusal], method: Method, name: str, device: DeviceResources
) -> tuple[Backend, Program]:
    """A program from the first back end that has a plan, and whose driver finds kernels for it on this device."""
    refusals = {}
    for backend in BACKENDS[name]:
        answer = plan_on(backend)
        if isinstance(answer, Plan):
            try:
                return backend, Program(answer, device, backend.driver)
            except RefusedError as error:
                answer = Refusal(str(error))
        if backend.driver:
            refusals[backend.driver] = answer.because
    causes = (f"the backend {d.name} supports {d.supports}, but {because}" for d, because in refusals.items())
    raise UnavailableError(f"cannot run this {method.precision} product: {'; '.join(causes)}")
