"""The one list of algorithms."""

from ..device.backends import Backend
from ..device.plans import MOST_SCRATCH_BYTES, MOST_SCRATCH_BYTES_IN_FP64, Plan, PlanBuilder
from ..device.resources import DeviceResources
from ..dtypes import F8, is_double
from ..precisions import Precision
from .f16_sums.method import LongF16Sums
from .fp8.method import Fp8
from .method import Method
from .parts import Planner, within
from .passes.staging import add_finish, without_hazards
from .plain.method import Gemms
from .product import Product, Target
from .residues.method import Residues
from .split.method import Fp16Parts, ShortSums

# A precision belongs to the first one that computes it.
ALGORITHMS: list[type[Method]] = [Gemms, LongF16Sums, Fp8, Fp16Parts, ShortSums, Residues]


def algorithm_for(precision: Precision) -> type[Method]:
    return next(algorithm for algorithm in ALGORITHMS if precision in algorithm.precisions)


def librarys_method(precision: Precision) -> Method:
    """One GEMM over all of K, as CuPy and PyTorch run it."""
    return algorithm_for(precision)(precision)


def stored_method(precision: Precision, number: int | None = None, certified: bool = False) -> Method:
    """See `Method.stored_number`."""
    return algorithm_for(precision).restored(precision, number, certified)


def plan_on(
    backend: Backend, method: Method, product: Product, device: DeviceResources, scales_lines: bool
) -> Plan | None:
    """None if that back end has no plan for it."""
    is_fp64 = any(is_double(x) for x in (method.traits.input_dtype, product.a.dtype, product.b.dtype))
    room = MOST_SCRATCH_BYTES_IN_FP64 if is_fp64 else MOST_SCRATCH_BYTES
    accumulator = method.traits.accumulate_dtype
    if api := backend.api:
        reads_fp8 = api.reads_fp8 and not device.cublas_fault(F8)
        target = Target(device.gpu, device.multiprocessors, backend.fuses, reads_fp8, scales_lines)
        return within(room, product, Planner(lambda part: method.cublas_plan(part, target), accumulator))
    if 0 not in (*product.out.shape, product.a.columns):
        target = Target(device.gpu, device.multiprocessors)
        return within(room, product, Planner(lambda part: method.kernel_plan(part, target), accumulator))
    plan = PlanBuilder()
    if 0 not in product.out.shape:
        add_finish(plan, without_hazards(plan, product, "c", "bias"))
    return plan.build()
