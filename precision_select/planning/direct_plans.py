"""The products that kernels of ours compute, because cuBLAS would be slower."""

import itertools
import math

from ..cuda.finishing import finish
from ..cuda.fused_tilings import SLICE_GROUP, tiling_for
from ..cuda.products import Epilogue, fused_product, tiny_products
from ..cuda.views import EXPONENT, View, round_up
from ..dtypes import F32, is_complex, is_double, working_dtype
from ..precisions import FUSED_TENSOR_CAPABILITY, TRAITS, Guard, Method, Precision, is_tiny_batch
from .plan import Plan, PlanBuilder
from .product import Product
from .split_plans import add_in_kernel, runs_in_kernel
from .staging import Conversion, StagedOperand, add_finish, guard_of, without_hazards

_LONGEST_FUSED_ROW = 2**27  # the kernels count its bytes in 31 bits


def direct_plan(product: Product, method: Method, capability: tuple[int, int], multiprocessors: int) -> Plan | None:
    """None if the product is one for cuBLAS."""
    plan = PlanBuilder()
    if 0 in product.out.shape:
        return plan.build()
    if product.a.columns == 0:
        add_finish(plan, without_hazards(plan, product, "c", "bias"))
    elif _can_fuse(product, method, capability):
        _add_fused(plan, without_hazards(plan, product, "c", "bias"), method.precision, capability)
    elif _are_tiny(product, method.precision):
        _add_tiny(plan, without_hazards(plan, product, "c", "bias", "a", "b"))
    elif TRAITS[method.precision].has_split_kernel and runs_in_kernel(product, method):
        add_in_kernel(plan, product, capability, multiprocessors)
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


def _add_fused(plan: PlanBuilder, product: Product, precision: Precision, capability: tuple[int, int]) -> None:
    """A few rows times a quantized weight, which is read in its blocks."""
    (x, exponents), tensor_cores = _fused_input(plan, product, precision), TRAITS[precision].tensor_cores
    # The kernels work in FP32, so they leave a double's range and precision to the last pass.
    late_exponents = exponents if is_double(product.a.dtype) else None
    batch = list(itertools.product(*map(range, x.shape[:-2])))
    tiling = tiling_for(x.first_matrix(), _matrix_at(product.b, batch[0]), tensor_cores, capability)
    results = [view.dtype for view in (product.out, product.bias) if view]
    direct = tiling.slices == 1 and not (product.c or late_exponents) and working_dtype(*results) == F32
    sums = [product.out] if direct else _members(slices := plan.reserve(F32, (tiling.slices, *product.out.shape)))
    for index in batch:
        tokens, weight, *outs = (_matrix_at(view, index) for view in (x, product.b, *sums))
        epilogue = Epilogue(
            bias=_matrix_at(product.bias, index) if product.bias and direct else None,
            has_alpha=product.has_alpha and direct,
            exponents=_matrix_at(exponents, index) if exponents and not late_exponents else None,
        )
        plan.steps.append(fused_product(tokens, weight, outs, epilogue, tiling, tensor_cores))
    if tiling.slices > 2 * SLICE_GROUP:
        count = tiling.slices // SLICE_GROUP
        groups = plan.reserve(F32, (count, *product.out.shape))
        plan.steps.append(finish(groups, [slices.cut(0, i * count, (i + 1) * count) for i in range(SLICE_GROUP)]))
        sums = _members(groups)
    if not direct:
        add_finish(plan, product, *sums, scales=(StagedOperand(x, late_exponents), StagedOperand(product.b.T)))


def _fused_input(plan: PlanBuilder, product: Product, precision: Precision) -> tuple[View, View | None]:
    """x as the kernel reads it, and its rows' exponents if it is scaled."""
    source = without_hazards(plan, product, "a").a
    if source.allows_vectors() and (source.dtype == precision.input_dtype or not TRAITS[precision].tensor_cores):
        return source, None
    x = plan.reserve(precision.input_dtype, source.shape, round_up(source.columns, 8))
    exponents = None if guard_of(source, precision) is Guard.NONE else plan.reserve(EXPONENT, (*x.shape[:-1], 1))
    Conversion(source, x, exponents, precision, "left").add_along_rows(plan)
    return x, exponents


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


def _members(stack: View) -> list[View]:
    first = stack._replace(shape=stack.shape[1:], strides=stack.strides[1:])
    return [first._replace(offset=stack.offset + i * stack.strides[0]) for i in range(stack.shape[0])]
