"""The planner of each family of precisions."""

from collections.abc import Callable

from ..precisions import TRAITS, Family, Method
from .fp8_plans import fp8_plan
from .gemm_plans import gemm_plan
from .plan import Plan
from .product import Product
from .residue_plans import residue_plan
from .split_plans import split_plan

PLANNERS: dict[Family, Callable[[Product, Method, bool], Plan]] = {
    Family.PLAIN: gemm_plan,
    Family.GUARDED: gemm_plan,
    Family.EIGHT_BITS: fp8_plan,
    Family.SPLIT: gemm_plan,
    Family.TF32_PARTS: split_plan,
    Family.RESIDUES: residue_plan,
}


def cublas_plan(product: Product, method: Method, cublas_fuses: bool) -> Plan:
    """For a product with no empty dimension. With `cublas_fuses`, cuBLAS takes a bias, and a `c` that is not `out`."""
    return PLANNERS[TRAITS[method.precision].family](product, method, cublas_fuses)
