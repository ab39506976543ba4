"""The back ends for a GPU, and the order in which they are asked."""

from collections.abc import Callable
from typing import NamedTuple

from ..errors import UnavailableError
from ..precisions import Precision
from .blas import cublas, cublaslt
from .blas.interface import BlasApi, RefusedError
from .bound_plans import BoundPlan
from .plans import Plan
from .resources import DeviceResources

BLAS_APIS = {api.name: api for api in (cublaslt.API, cublas.API)}


class Backend(NamedTuple):
    api: BlasApi | None = None  # None for our own kernels
    fuses: bool = False


# An API that has no kernel with a fused bias may well have one without.
_BLAS = [Backend(api, fuses) for api in BLAS_APIS.values() for fuses in dict.fromkeys((api.fuses, False))]
# By the names that `ps.override(backend=...)` takes.
BACKENDS = {
    name: [Backend(), *(x for x in _BLAS if name == "auto" or x.api is BLAS_APIS[name])]
    for name in ("auto", *BLAS_APIS)
}


def first_accepted(
    plan_on: Callable[[Backend], Plan | None], precision: Precision, name: str, device: DeviceResources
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
    raise UnavailableError(f"cannot run this {precision} product: {'; '.join(causes)}")
