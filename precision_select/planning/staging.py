"""Bringing operands into the form that cuBLAS reads (converted, scaled, padded, split), and its sums back."""

from typing import Any, Literal, NamedTuple, TypeAlias

from ..cuda.balancing import Balance, clear, survey_levels
from ..cuda.conversions import Parts, convert_guarded_columns, convert_guarded_rows, convert_rows
from ..cuda.finishing import finish
from ..cuda.views import EXPONENT, View, round_up
from ..dtypes import DType
from ..precisions import TRAITS, Guard, Precision
from .plan import PlanBuilder
from .product import Product
from .unpacking import unpacked

Side: TypeAlias = Literal["left", "right"]

# Each part's place along K. With the small cross terms first, the tensor cores' truncation reaches only the
# product of the high parts.
_PART_ORDER = {"left": Parts(high=2, finite_high=1, low=0), "right": Parts(high=2, finite_high=0, low=1)}


class Conversion(NamedTuple):
    """Views with K along their rows, and without what broadcasting repeats."""

    source: View
    values: View
    exponents: View | None
    precision: Precision
    side: Side

    def add(self, plan: PlanBuilder, balance: Balance | None = None) -> None:
        if self.source.runs_along_rows:
            return self.add_along_rows(plan, balance)
        source, (target, parts), guard = self.source.T, self._first_part(), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(convert_rows(source, target.T))
        else:
            plan.steps += convert_guarded_columns(
                source, target.T, guard, self.exponents.T, parts, plan.reserve, balance, self.side == "right"
            )

    def add_along_rows(self, plan: PlanBuilder, balance: Balance | None = None) -> None:
        source, (target, parts), guard = self.source, self._first_part(), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(convert_rows(source, target))
        else:
            plan.steps += convert_guarded_rows(
                source, target, guard, self.exponents, parts, plan.reserve, balance, self.side == "right"
            )

    def _first_part(self) -> tuple[View, Parts | None]:
        parts = TRAITS[self.precision].parts
        if parts == 1:
            return self.values, None
        first = self.values.resized(self.values.rows, self.values.columns // parts)
        return first, part_offsets(first.columns * first.strides[-1], self.side)


class Staged(NamedTuple):
    """An operand with K along its rows (so `b` is transposed), and a column of its rows' exponents."""

    values: View
    exponents: View | None = None
    conversion: Conversion | None = None


def part_offsets(part_bytes: int, side: Side) -> Parts:
    return Parts(*(place * part_bytes for place in _PART_ORDER[side]))


def guard_of(view: View, precision: Precision) -> Guard:
    return TRAITS[precision].guard_for(None if view.format else view.dtype)


def stage(
    plan: PlanBuilder, operand: View, precision: Precision, dtype: DType, rows: int, k: int, side: Side
) -> Staged:
    """A copy of an operand in scratch memory, padded with zeros to `rows` by `k`. It keeps its orientation."""
    source = operand.without_repeats()
    source = unpacked(plan, source) if source.packing else source
    length = k * TRAITS[precision].parts
    values = plan.reserve_like(source, dtype, rows, length, pad=True)
    exponents = None
    if guard_of(source, precision) is not Guard.NONE:
        exponents = plan.reserve(EXPONENT, (*source.shape[:-1], 1))
    conversion = Conversion(source, values, exponents, precision, side)
    conversion.add(plan)
    batch = operand.shape[:-2]
    exponents = exponents and exponents.broadcast((*batch, source.rows, 1))
    return Staged(values.broadcast((*batch, rows, length)), exponents, conversion)


def add_balancing(plan: PlanBuilder, a: Staged, b: Staged) -> None:
    """Where both were scaled: find out whether that lost a column or row of K, and if so convert them again."""
    if not (a.conversion and b.conversion and a.exponents and b.exponents) or (k := a.conversion.source.columns) == 1:
        return
    batch, sources = a.values.shape[:-2], (a.conversion.source, b.conversion.source)
    # A matrix that several of the other operand's share can be shifted only one way.
    own = tuple(min(pair) for pair in zip(*(source.shape[:-2] for source in sources), strict=True))
    start = plan.scratch_in_use
    missing = plan.reserve(EXPONENT, (1, 4)).broadcast((*batch, 1, 4))
    of_a, of_b = (plan.reserve(EXPONENT, (*own, 1, k), round_up(k, 8)).broadcast((*batch, 1, k)) for _ in sources)
    left, right = (source.broadcast((*batch, *source.shape[-2:])) for source in sources)
    balance, full_exponent = Balance(of_a, of_b, missing), TRAITS[a.conversion.precision].full_exponent
    plan.steps.append(clear(missing, plan.scratch_in_use - start))
    plan.steps.append(survey_levels(left, right, a.exponents, b.exponents, balance, full_exponent))
    a.conversion.add(plan, balance)
    b.conversion.add(plan, balance)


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
