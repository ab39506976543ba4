"""Bringing operands into the form that cuBLAS reads (converted, scaled, padded, split), and its sums back."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ...device.plans import PlanBuilder
from ...device.views import EXPONENT, View, round_up
from ...dtypes import DType, is_complex
from ...precisions import TRAITS, Guard, Precision
from ...specs import Shape
from ..product import Product
from . import conversions
from .balancing import Balance, BalancingPass, survey_levels
from .centring import TAIL_LENGTH, Centres, find_centres
from .conversions import Embedding, Parts, TargetLayout
from .finishing import finish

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
    is_embedded: bool = False  # `values` has reals for complex numbers
    centres: Centres | None = None

    def add(self, plan: PlanBuilder, balancing: BalancingPass | None = None) -> None:
        if self.source.runs_along_rows:
            return self.add_along_rows(plan, balancing)
        source, (target, layout), guard = self.source.T, self._target(False), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(conversions.convert_rows(source, target.T, layout=layout))
        else:
            plan.steps += conversions.convert_guarded_columns(
                source, target.T, guard, self.exponents.T, layout, plan.reserve, balancing
            )

    def add_along_rows(self, plan: PlanBuilder, balancing: BalancingPass | None = None) -> None:
        source, (target, layout), guard = self.source, self._target(True), guard_of(self.source, self.precision)
        if self.exponents is None:
            plan.steps.append(conversions.convert_rows(source, target, layout=layout))
        else:
            plan.steps += conversions.convert_guarded_rows(
                source, target, guard, self.exponents, layout, plan.reserve, balancing
            )

    def _target(self, along_rows: bool) -> tuple[View, TargetLayout]:
        """The first part, with a row and a column for each of the source's."""
        count = TRAITS[self.precision].parts
        first = self.values.resized(self.values.rows, self.values.columns // count)
        parts = part_offsets(first.columns * first.strides[-1], self.side) if count > 1 else None
        if self.centres:
            pair = self.centres.factors, self.centres.direction
            return first, TargetLayout(parts, centring=pair if along_rows else pair[::-1])
        if not self.is_embedded:
            return first, TargetLayout(parts)
        (*batch, row_step, k_step), rows_each = first.strides, 2 if self.side == "right" else 1
        form, twin = ("ROWS", row_step) if self.source.runs_along_rows else ("COLUMNS", k_step)
        first = first.resized(first.rows // rows_each, first.columns // 2)
        first = first._replace(strides=(*batch, rows_each * row_step, 2 * k_step))
        return first, TargetLayout(parts, Embedding(f"{self.side.upper()}_{form}", twin))


class StagedOperand(NamedTuple):
    """An operand with K along its rows (so `b` is transposed), and a column of its rows' exponents."""

    values: View
    exponents: View | None = None
    conversion: Conversion | None = None
    terms: View | None = None  # of its centred lines, as a row, if they are yet to be added


def part_offsets(part_bytes: int, side: Side) -> Parts:
    return Parts(*(place * part_bytes for place in _PART_ORDER[side]))


def guard_of(view: View, precision: Precision) -> Guard:
    return TRAITS[precision].guard_for(None if view.format else view.dtype)


def stage(
    plan: PlanBuilder, source: View, batch: Shape, precision: Precision, dtype: DType, rows: int, k: int, side: Side
) -> StagedOperand:
    """Room for a copy of an operand, padded with zeros to `rows` by `k`. It keeps its orientation.

    With a complex `dtype` that cuBLAS lacks in this precision, the copy is the real matrix that stands for it.
    """
    traits = TRAITS[precision]
    length, is_embedded = k * traits.parts, is_complex(dtype) and traits.embeds_complex
    if is_embedded:
        rows_each = 2 if side == "right" else 1
        values = plan.reserve_like(
            source, traits.input_dtype, rows_each * round_up(rows, 8), 2 * round_up(length, 8), True
        )
        values = values.resized(rows := rows_each * rows, length := 2 * length)
    else:
        values = plan.reserve_like(source, dtype, rows, length, pad=True)
    is_scaled = guard_of(source, precision) is not Guard.NONE
    exponents = plan.reserve(EXPONENT, (*source.shape[:-1], 1)) if is_scaled else None
    conversion = Conversion(source, values, exponents, precision, side, is_embedded)
    exponents = exponents and exponents.broadcast((*batch, source.rows, 1))
    return StagedOperand(values.broadcast((*batch, rows, length)), exponents, conversion)


def add_conversion(plan: PlanBuilder, staged: StagedOperand, balance: Balance | None) -> None:
    if staged.conversion:
        staged.conversion.add(
            plan, balance and BalancingPass(balance, is_b=staged.conversion.side == "right", redoes=False)
        )


def add_conversions(
    plan: PlanBuilder, a: StagedOperand, b: StagedOperand, in_order: Sequence[StagedOperand], balance: Balance | None
) -> None:
    """Convert those of the two that are `in_order`, and then balance both."""
    for staged in in_order:
        add_conversion(plan, staged, balance)
    if balance:
        _add_balancing(plan, a, b, balance)


def add_centring(
    plan: PlanBuilder, product: Product, a: StagedOperand, b: StagedOperand, has_tails: bool
) -> tuple[StagedOperand, StagedOperand]:
    """Both operands, now to be converted as rests. With `has_tails`, their last columns get the terms."""
    assert a.conversion is not None
    k = a.values.columns - TAIL_LENGTH * has_tails
    tails = (a.values.cut(-1, k, k + TAIL_LENGTH), b.values.cut(-1, k, k + TAIL_LENGTH)) if has_tails else None
    other, traits = None if product.is_gram else product.b.T, TRAITS[a.conversion.precision]
    steps, of_a, of_b = find_centres(product.a, other, traits, tails, plan.reserve)
    plan.steps += steps

    def centred(staged: StagedOperand, centres: Centres) -> StagedOperand:
        if conversion := staged.conversion:
            conversion = conversion._replace(values=conversion.values.cut(-1, 0, k), centres=centres)
        return staged._replace(conversion=conversion, terms=centres.terms)

    return centred(a, of_a), centred(b, of_b)


def reserve_balance(plan: PlanBuilder, a: View, b: View, precision: Precision) -> Balance | None:
    """Room for balancing two arrays of one batch shape. None unless both will be scaled."""
    if Guard.NONE in (guard_of(a, precision), guard_of(b, precision)) or (k := a.columns) == 1:
        return None
    # A matrix that several of the other operand's share can be shifted only one way.
    own = tuple(map(min, a.without_repeats().shape[:-2], b.without_repeats().shape[:-2]))
    batch = a.shape[:-2]
    of_a, of_b = (plan.reserve(EXPONENT, (*own, 1, k), round_up(k, 8)).broadcast((*batch, 1, k)) for _ in (a, b))
    missing, traits = plan.reserve(EXPONENT, (1, 4)).broadcast((*batch, 1, 4)), TRAITS[precision]
    return Balance(of_a, of_b, missing, traits.full_exponent, traits.further_shift)


def _add_balancing(plan: PlanBuilder, a: StagedOperand, b: StagedOperand, balance: Balance) -> None:
    """Find out whether scaling lost a column or row of K, and if so convert both operands again."""
    assert a.conversion and b.conversion and a.exponents and b.exponents
    left, right = (
        x.source.broadcast((*a.values.shape[:-2], *x.source.shape[-2:])) for x in (a.conversion, b.conversion)
    )
    plan.steps.append(survey_levels(left, right, a.exponents, b.exponents, balance))
    a.conversion.add(plan, BalancingPass(balance, is_b=False, redoes=True))
    b.conversion.add(plan, BalancingPass(balance, is_b=True, redoes=True))


def without_hazards(plan: PlanBuilder, product: Product, *inputs: str) -> Product:
    """The product, reading from a copy of each named input that `out` overlaps."""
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
    plan: PlanBuilder, product: Product, *sums: View, carry: View | None = None, scales: Sequence[StagedOperand] = ()
) -> None:
    """The last pass: add the sums, crop them, undo scaling and centring, and apply alpha, c and the bias."""
    out = product.out
    row_exponents, column_exponents = (staged.exponents for staged in scales) if scales else (None, None)
    row_terms, column_terms = (staged.terms for staged in scales) if scales else (None, None)
    step = finish(
        out,
        [view.resized(out.rows, out.columns) for view in sums],
        carry=carry,
        row_exponents=row_exponents,
        column_exponents=column_exponents and column_exponents.T,
        row_terms=row_terms and row_terms.resized(1, out.rows).T,
        column_terms=column_terms and column_terms.resized(1, out.columns),
        alpha=product.has_alpha,
        c=product.c,
        bias=product.bias,
    )
    plan.steps.append(step)
