"""Bringing operands into the form that cuBLAS reads (converted, scaled, padded, split), and its sums back."""

from typing import Any, Literal, NamedTuple, TypeAlias

from ..cuda.balancing import Balance, Role, survey_levels
from ..cuda.conversions import Parts, convert_guarded_columns, convert_guarded_rows, convert_rows
from ..cuda.finishing import finish
from ..cuda.views import EXPONENT, View, round_up
from ..dtypes import DType
from ..precisions import TRAITS, Guard, Precision
from ..specs import Shape
from .plan import PlanBuilder
from .product import Product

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

    def add(self, plan: PlanBuilder, role: Role | None = None) -> None:
        if self.source.runs_along_rows:
            return self.add_along_rows(plan, role)
        source, (target, parts), guard = self.source.T, self._first_part(), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(convert_rows(source, target.T))
        else:
            plan.steps += convert_guarded_columns(source, target.T, guard, self.exponents.T, parts, plan.reserve, role)

    def add_along_rows(self, plan: PlanBuilder, role: Role | None = None) -> None:
        source, (target, parts), guard = self.source, self._first_part(), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(convert_rows(source, target))
        else:
            plan.steps += convert_guarded_rows(source, target, guard, self.exponents, parts, plan.reserve, role)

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
    memory: PlanBuilder, source: View, batch: Shape, precision: Precision, dtype: DType, rows: int, k: int, side: Side
) -> Staged:
    """Room for a copy of an operand, padded with zeros to `rows` by `k`. It keeps its orientation."""
    length = k * TRAITS[precision].parts
    values = memory.reserve_like(source, dtype, rows, length, pad=True)
    exponents = None
    if guard_of(source, precision) is not Guard.NONE:
        exponents = memory.reserve(EXPONENT, (*source.shape[:-1], 1))
    conversion = Conversion(source, values, exponents, precision, side)
    exponents = exponents and exponents.broadcast((*batch, source.rows, 1))
    return Staged(values.broadcast((*batch, rows, length)), exponents, conversion)


def add_conversion(plan: PlanBuilder, staged: Staged, balance: Balance | None, is_done: bool = False) -> None:
    """`is_done`: by an earlier product. It is then repeated only if that one has balanced it against its own `b`."""
    if staged.conversion and (balance or not is_done):
        is_b = staged.conversion.side == "right"
        staged.conversion.add(plan, balance and Role(balance, is_b, redoes=False, restores=is_done))


def reserve_balance(plan: PlanBuilder, a: View, b: View, precision: Precision) -> Balance | None:
    """For two arrays of one batch shape, if both will be scaled."""
    if Guard.NONE in (guard_of(a, precision), guard_of(b, precision)) or (k := a.columns) == 1:
        return None
    # A matrix that several of the other operand's share can be shifted only one way.
    own = tuple(map(min, a.without_repeats().shape[:-2], b.without_repeats().shape[:-2]))
    batch = a.shape[:-2]
    of_a, of_b = (plan.reserve(EXPONENT, (*own, 1, k), round_up(k, 8)).broadcast((*batch, 1, k)) for _ in (a, b))
    return Balance(
        of_a, of_b, plan.reserve(EXPONENT, (1, 4)).broadcast((*batch, 1, 4)), TRAITS[precision].full_exponent
    )


def add_balancing(plan: PlanBuilder, a: Staged, b: Staged, balance: Balance) -> None:
    """Find out whether scaling lost a column or row of K, and if so convert both operands again."""
    assert a.conversion and b.conversion and a.exponents and b.exponents
    left, right = (
        x.source.broadcast((*a.values.shape[:-2], *x.source.shape[-2:])) for x in (a.conversion, b.conversion)
    )
    plan.steps.append(survey_levels(left, right, a.exponents, b.exponents, balance))
    a.conversion.add(plan, Role(balance, is_b=False, redoes=True))
    b.conversion.add(plan, Role(balance, is_b=True, redoes=True))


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
