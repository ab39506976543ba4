"""The back ends for a GPU, and the order in which they are asked."""

from collections.abc import Callable
from typing import NamedTuple

from ..dtypes import F8
from ..errors import UnavailableError
from ..planning.direct_plans import direct_plan
from ..planning.families import cublas_plan
from ..planning.plan import Plan
from ..planning.product import Product
from ..precisions import Method
from . import cublas, cublaslt
from .blas import BlasApi, RefusedError
from .bound_plans import BoundPlan
from .resources import DeviceResources

BLAS_APIS = {api.name: api for api in (cublaslt.API, cublas.API)}


class Backend(NamedTuple):
    api: BlasApi | None = None  # None for our own kernels
    fuses: bool = False

    def plan(self, product: Product, method: Method, device: DeviceResources) -> Plan | None:
        if self.api:
            reads_fp8 = self.api.reads_fp8 and not device.cublas_fault(F8)
            return cublas_plan(product._replace(cublas_reads_fp8=reads_fp8), method, self.fuses)
        return direct_plan(product, method, device.capability, device.multiprocessors)


# An API that has no kernel with a fused bias may well have one without.
_BLAS = [Backend(api, fuses) for api in BLAS_APIS.values() for fuses in dict.fromkeys((api.fuses, False))]
# By the names that `ps.override(backend=...)` takes.
BACKENDS = {
    name: [Backend(), *(x for x in _BLAS if name == "auto" or x.api is BLAS_APIS[name])]
    for name in ("auto", *BLAS_APIS)
}


def first_accepted(
    plan_on: Callable[[Backend], Plan | None], method: Method, name: str, device: DeviceResources
) -> tuple[Plan, BoundPlan]:
    """The plan of the first back end that has one, and for whose GEMMs cuBLAS finds kernels on this device."""
    refusals = {}
    for backend in BACKENDS[name]:
        try:
            if plan := plan_on(backend):
                return plan, BoundPlan(plan, device, backend.api)
        except RefusedError as error:
            refusals[backend.api] = str(error)
    causes = (f"the backend {api.name} supports {api.supports}, but {why}" for api, why in refusals.items() if api)
    raise UnavailableError(f"cannot run this {method.precision} product: {'; '.join(causes)}")
