"""The products that kernels of ours compute, because cuBLAS would be several times slower."""

import itertools
import math

from ..cuda.conversions import convert_rows
from ..cuda.products import FUSED_TENSOR_CAPABILITY, fused_product, tiny_products
from ..cuda.views import View
from ..dtypes import F32, is_complex, working_dtype
from ..precisions import TRAITS, Method, Precision, is_tiny_batch
from .plan import Plan, PlanBuilder
from .product import Product
from .staging import add_finish, without_hazards

_LONGEST_FUSED_ROW = 2**29  # the kernels count its bytes in 32 bits


def direct_plan(product: Product, method: Method, capability: tuple[int, int]) -> Plan | None:
    """None if the product is one for cuBLAS."""
    plan = PlanBuilder()
    if 0 in product.out.shape:
        return plan.build()
    if product.a.columns == 0:
        add_finish(plan, without_hazards(plan, product, "c", "bias"))
    elif _can_fuse(product, method, capability):
        _add_fused(plan, without_hazards(plan, product, "c", "bias"), method.precision)
    elif _are_tiny(product, method.precision):
        _add_tiny(plan, without_hazards(plan, product, "c", "bias", "a", "b"))
    else:
        return None
    return plan.build()


def _can_fuse(product: Product, method: Method, capability: tuple[int, int]) -> bool:
    traits = TRAITS[method.precision]
    return (
        product.b_is_quantized
        and product.b.T.runs_along_rows
        and not product.a_is_encoded
        and math.prod(product.out.shape[:-1]) <= traits.fused_rows
        and product.a.columns <= min(method.piece or _LONGEST_FUSED_ROW, _LONGEST_FUSED_ROW)
        and not is_complex(product.a.dtype)
        and (capability >= FUSED_TENSOR_CAPABILITY or not traits.tensor_cores)
    )


def _add_fused(plan: PlanBuilder, product: Product, precision: Precision) -> None:
    """A few rows times a quantized weight, which is read in its blocks."""
    x, tensor_cores = without_hazards(plan, product, "a").a, TRAITS[precision].tensor_cores
    if not x.allows_vectors() or (tensor_cores and x.dtype != precision.input_dtype):
        source, x = x, plan.reserve(precision.input_dtype, x.shape)
        plan.steps.append(convert_rows(source, x))
    results = [view.dtype for view in (product.out, product.bias) if view]
    direct = not product.has_alpha and product.c is None and working_dtype(*results) == F32
    sums = product.out if direct else plan.reserve(F32, product.out.shape)
    for index in itertools.product(*map(range, x.shape[:-2])):
        tokens, weight, out = (_matrix_at(view, index) for view in (x, product.b, sums))
        bias = _matrix_at(product.bias, index) if product.bias and direct else None
        plan.steps.append(fused_product(tokens, weight, out, bias, tensor_cores))
    if not direct:
        add_finish(plan, product, sums)


def _are_tiny(product: Product, precision: Precision) -> bool:
    *batch, m, n = product.out.shape
    return (
        TRAITS[precision].has_tiny_kernel
        and product.a.dtype == product.b.dtype == F32
        and not (product.b.format or product.b.packing or product.a.folding or product.b.folding)
        and is_tiny_batch(math.prod(batch), m, n, product.a.columns)
    )


def _add_tiny(plan: PlanBuilder, product: Product) -> None:
    """A long batch of tiny matrices."""
    direct = product.out.dtype == F32 and not (product.has_alpha or product.c or product.bias)
    sums = product.out if direct else plan.reserve(F32, product.out.shape)
    plan.steps.append(tiny_products(product.a, product.b, sums))
    if not direct:
        add_finish(plan, product, sums)


def _matrix_at(view: View, index: tuple[int, ...]) -> View:
    offset = view.offset + sum(i * stride for i, stride in zip(index, view.strides, strict=False))
    return view._replace(shape=view.shape[-2:], strides=view.strides[-2:], offset=offset)
