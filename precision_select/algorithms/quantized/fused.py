"""A few rows times a quantized weight. A kernel of ours reads the blocks, where cuBLAS would need their values."""

import itertools
import math

from ...device.plans import Plan, PlanBuilder
from ...device.views import EXPONENT, View, round_up
from ...dtypes import F32, is_complex, is_double, working_dtype
from ...precisions import FUSED_TENSOR_CAPABILITY, TRAITS, Guard, Precision
from ..passes.finishing import finish
from ..passes.staging import Conversion, StagedOperand, add_finish, guard_of, without_hazards
from ..product import Product
from .launches import Epilogue, fused_product
from .tilings import SLICE_GROUP, tiling_for

_LONGEST_FUSED_ROW = 2**27  # the kernels count its bytes in 31 bits


def fused_plan(product: Product, precision: Precision, piece: int | None, capability: tuple[int, int]) -> Plan | None:
    """None for a product that the fused kernels do not take."""
    traits = TRAITS[precision]
    if not (
        product.b_is_quantized
        and product.b.T.runs_along_rows
        and not product.a_is_encoded
        and math.prod(product.out.shape[:-1]) <= traits.fused_rows
        and product.a.columns <= min(piece or _LONGEST_FUSED_ROW, _LONGEST_FUSED_ROW)
        and not is_complex(product.a.dtype)
        and (capability >= FUSED_TENSOR_CAPABILITY or not traits.tensor_cores)
    ):
        return None
    plan = PlanBuilder()
    _add_fused(plan, without_hazards(plan, product, "c", "bias"), precision, capability)
    return plan.build()


def _add_fused(plan: PlanBuilder, product: Product, precision: Precision, capability: tuple[int, int]) -> None:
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


def _matrix_at(view: View, index: tuple[int, ...]) -> View:
    offset = view.offset + sum(i * stride for i, stride in zip(index, view.strides, strict=False))
    return view._replace(shape=view.shape[-2:], strides=view.strides[-2:], offset=offset)


def _members(stack: View) -> list[View]:
    first = stack._replace(shape=stack.shape[1:], strides=stack.strides[1:])
    return [first._replace(offset=stack.offset + i * stack.strides[0]) for i in range(stack.shape[0])]
