"""The products that kernels of ours compute, because cuBLAS would be several times slower."""

import itertools
import math
from dataclasses import replace

from ..dtypes import F32, is_complex, working_dtype
from ..precisions import FUSED_ROWS, TRAITS, Precision, is_tiny_batch
from . import launches
from .product import Product
from .staging import add_finish, without_hazards
from .steps import Plan
from .views import View

_LONGEST_FUSED_ROW = 2**29  # the kernels count its bytes in 32 bits


def can_fuse(product: Product, precision: Precision, piece: int | None) -> bool:
    return (
        product.b_is_quantized
        and product.b.T.runs_along_rows
        and math.prod(product.out.shape[:-1]) <= FUSED_ROWS.get(precision, 0)
        and product.a.columns <= min(piece or _LONGEST_FUSED_ROW, _LONGEST_FUSED_ROW)
        and not is_complex(product.a.dtype)
    )


def add_fused(plan: Plan, product: Product, precision: Precision) -> None:
    """A few rows times a quantized weight, which is read in its blocks."""
    x, tensor_cores = without_hazards(plan, product, "a").a, TRAITS[precision].tensor_cores
    if not x.allows_vectors() or (tensor_cores and x.dtype != precision.input_dtype):
        source, x = x, plan.reserve(precision.input_dtype, x.shape)
        plan.steps.append(launches.convert_rows(source, x))
    results = [view.dtype for view in (product.out, product.bias) if view]
    direct = not product.has_alpha and product.c is None and working_dtype(*results) == F32
    sums = product.out if direct else plan.reserve(F32, product.out.shape)
    for index in itertools.product(*map(range, x.shape[:-2])):
        tokens, weight, out = (_matrix_at(view, index) for view in (x, product.b, sums))
        bias = _matrix_at(product.bias, index) if product.bias and direct else None
        plan.steps.append(launches.fused_product(tokens, weight, out, bias, tensor_cores))
    if not direct:
        add_finish(plan, product, sums)


def are_tiny(product: Product, precision: Precision) -> bool:
    *batch, m, n = product.out.shape
    return (
        precision is Precision.F32_F32
        and product.a.dtype == product.b.dtype == F32
        and not product.b.format
        and is_tiny_batch(math.prod(batch), m, n, product.a.columns)
    )


def add_tiny(plan: Plan, product: Product) -> None:
    """A long batch of tiny matrices."""
    product = without_hazards(plan, product, "a", "b")
    direct = product.out.dtype == F32 and not (product.has_alpha or product.c or product.bias)
    sums = product.out if direct else plan.reserve(F32, product.out.shape)
    plan.steps.append(launches.tiny_products(product.a, product.b, sums))
    if not direct:
        add_finish(plan, product, sums)


def _matrix_at(view: View, index: tuple[int, ...]) -> View:
    offset = view.offset + sum(i * stride for i, stride in zip(index, view.strides, strict=False))
    return replace(view, shape=view.shape[-2:], strides=view.strides[-2:], offset=offset)
