"""The order in which a step of a contraction takes its labels, chosen so that arrays need not be moved."""

from typing import NamedTuple

from ...caches import KIB, cached
from ...specs import MOST_FOLDED_ELEMENTS, Shape, merged_axes
from .contractions import Contraction, PairStep


class LabelledStrides(NamedTuple):
    """An array's labels, and a stride for each."""

    labels: str
    strides: Shape

    def outermost_first(self, labels: str) -> str:
        return "".join(sorted(labels, key=lambda label: -abs(self.strides[self.labels.index(label)])))


class AsMatrices(NamedTuple):
    """How an array becomes a matrix, or a batch of them."""

    order: Shape  # of its axes
    groups: tuple[slice, ...]  # of the axes in that order, each of which becomes one
    is_view: bool  # `reshape` needs no copy
    folding_order: Shape | None  # given if `reshape` would copy and the array can be `Folded` instead


class Arrangement(NamedTuple):
    step: PairStep  # perhaps with its operands swapped
    a: AsMatrices
    b: AsMatrices
    out: AsMatrices | None  # if the product can write there


@cached(2 * KIB)
def arrange(
    contraction: Contraction, step: PairStep, a: LabelledStrides, b: LabelledStrides, wanted: LabelledStrides | None
) -> Arrangement:
    """`wanted` is the order in memory that the result should have. Without one, it follows the operands'."""
    rows, columns = (wanted or a).outermost_first(step.rows), (wanted or b).outermost_first(step.columns)
    if wanted and rows and columns and wanted.outermost_first(rows[0] + columns[-1])[0] == columns[-1]:
        step, rows, columns, a, b = step._replace(left=step.right, right=step.left), columns, rows, b, a
    larger = max(a, b, key=lambda layout: contraction.size_of(layout.labels))
    batch, inner = (wanted or larger).outermost_first(step.batch), larger.outermost_first(step.inner)
    out = wanted and _matrices(contraction, wanted, batch, rows, columns)
    return Arrangement(
        step._replace(batch=batch, rows=rows, inner=inner, columns=columns),
        _matrices(contraction, a, batch, rows, inner),
        _matrices(contraction, b, batch, inner, columns),
        out if out and out.is_view else None,
    )


def _matrices(contraction: Contraction, layout: LabelledStrides, batch: str, rows: str, columns: str) -> AsMatrices:
    def axes(labels: str) -> Shape:
        return tuple(map(layout.labels.index, labels))

    def merges(labels: str) -> bool:
        sizes = tuple(contraction.sizes[label] for label in labels)
        return len(merged_axes(sizes, tuple(layout.strides[axis] for axis in axes(labels))).sizes) <= 1

    split = len(batch + rows)
    groups = (slice(len(batch)), slice(len(batch), split), slice(split, None))[not batch :]
    is_view, folding_order = all(map(merges, (batch, rows, columns))), None
    if not is_view and 0 < contraction.size_of(layout.labels) <= MOST_FOLDED_ELEMENTS:
        # Neighbouring threads should read neighbouring values.
        runs_down = layout.outermost_first(rows + columns)[-1:] in rows
        folding_order = axes(batch + (columns + rows if runs_down else rows + columns))
    return AsMatrices(axes(batch + rows + columns), groups, is_view, folding_order)
