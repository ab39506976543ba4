"""Bringing operands into the form that cuBLAS reads (converted, scaled, padded, split), and its sums back."""

from typing import Any, Literal, NamedTuple, TypeAlias

from ..cuda.conversions import Parts, convert_columns, convert_rows
from ..cuda.finishing import finish
from ..cuda.views import EXPONENT, View
from ..dtypes import DType
from ..precisions import TRAITS, Guard, Precision
from .plan import PlanBuilder
from .product import Product

Side: TypeAlias = Literal["left", "right"]

# Each part's place along K. With the small cross terms first, the tensor cores' truncation reaches only the
# product of the high parts.
_PART_ORDER = {"left": Parts(high=2, finite_high=1, low=0), "right": Parts(high=2, finite_high=0, low=1)}


class Staged(NamedTuple):
    """An operand with K along its rows (so `b` is transposed), and a column of its rows' exponents."""

    values: View
    exponents: View | None = None


def part_offsets(part_bytes: int, side: Side) -> Parts:
    return Parts(*(place * part_bytes for place in _PART_ORDER[side]))


def guard_of(view: View, precision: Precision) -> Guard:
    return TRAITS[precision].guard_for(None if view.format else view.dtype)


def stage(
    plan: PlanBuilder, operand: View, precision: Precision, dtype: DType, rows: int, k: int, side: Side
) -> Staged:
    """A copy of an operand in scratch memory, padded with zeros to `rows` by `k`. It keeps its orientation."""
    source = operand.without_repeats()
    length = k * TRAITS[precision].parts
    values = plan.reserve_like(source, dtype, rows, length, pad=True)
    exponents = None
    if guard_of(source, precision) is not Guard.NONE:
        exponents = plan.reserve(EXPONENT, (*source.shape[:-1], 1))
    convert = convert_along_rows if source.runs_along_rows else _convert_along_columns
    convert(plan, source, Staged(values, exponents), precision, side)
    batch = operand.shape[:-2]
    return Staged(values.broadcast((*batch, rows, length)), exponents and exponents.broadcast((*batch, source.rows, 1)))


def convert_along_rows(plan: PlanBuilder, source: View, staged: Staged, precision: Precision, side: Side) -> None:
    target, parts = _first_part(staged.values, precision, side)
    plan.steps.append(convert_rows(source, target, guard_of(source, precision), staged.exponents, parts))


def _convert_along_columns(plan: PlanBuilder, source: View, staged: Staged, precision: Precision, side: Side) -> None:
    target, parts = _first_part(staged.values, precision, side)
    if staged.exponents is None:
        plan.steps.append(convert_rows(source.T, target.T))
    else:
        guard = guard_of(source, precision)
        plan.steps += convert_columns(source.T, target.T, guard, staged.exponents.T, parts, plan.reserve)


def _first_part(values: View, precision: Precision, side: Side) -> tuple[View, Parts | None]:
    parts = TRAITS[precision].parts
    if parts == 1:
        return values, None
    first = values.resized(values.rows, values.columns // parts)
    return first, part_offsets(first.columns * first.strides[-1], side)


def without_hazards(plan: PlanBuilder, product: Product, *inputs: str) -> Product:
    """With copies of those of the named inputs that `out` overlaps."""
    views = {name: getattr(product, name) for name in inputs}
    copies: dict[str, Any] = {
        name: _copy(plan, view) for name, view in views.items() if view and view.slot in product.overlapped
    }
    return product._replace(**copies)


def _copy(plan: PlanBuilder, view: View) -> View:
    """An exact copy in scratch memory, without what broadcasting repeats."""
    shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
    source = view._replace(shape=shape)
    target = plan.reserve_like(source, view.dtype, source.rows, source.columns, pad=False)
    plan.steps.append(finish(target, [source]))
    return target.broadcast(view.shape)


def add_finish(
    plan: PlanBuilder,
    product: Product,
    *sums: View,
    carry: View | None = None,
    scales: tuple[Staged, Staged] | None = None,
) -> None:
    """The last pass: add the sums, crop them, undo the scales, and apply alpha, c and the bias."""
    out = product.out
    row_exponents, column_exponents = (staged.exponents for staged in scales) if scales else (None, None)
    step = finish(
        out,
        [view.resized(out.rows, out.columns) for view in sums],
        carry=carry,
        row_exponents=row_exponents,
        column_exponents=column_exponents and column_exponents.T,
        alpha=product.has_alpha,
        c=product.c,
        bias=product.bias,
    )
    plan.steps.append(step)
