"""An einsum as steps on pairs of operands, most of them matrix products. opt_einsum parses it and finds the order."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...caches import KIB, cached
from ...errors import MismatchError, must_be
from ...specs import Shape


class UnaryStep(NamedTuple):
    """What is done to one operand before any product, in this order. Axes are numbered anew after each part."""

    diagonals: tuple[tuple[int, int], ...]  # each pair of axes becomes one, at the end
    single: Shape  # axes of size 1, which are dropped, and so broadcast
    summed: Shape  # axes that nothing else has


class PairStep(NamedTuple):
    """(batch, rows, inner) by (batch, inner, columns), each a string of labels. With no `inner` nothing is summed."""

    left: int  # among the operands, followed by the results of the steps
    right: int
    batch: str
    rows: str
    inner: str
    columns: str


@dataclass(frozen=True, eq=False)
class Contraction:
    written: tuple[str, ...]  # the labels of each operand's axes
    unary_steps: tuple[UnaryStep, ...]
    terms: tuple[str, ...]  # the labels of each operand after its unary step
    steps: tuple[PairStep, ...]
    result: str
    sizes: dict[str, int]

    def size_of(self, labels: str) -> int:
        return math.prod(self.sizes[label] for label in labels)

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.result)

    @property
    def may_cancel_products(self) -> bool:
        """Whether a step follows a product, and so could cancel its values and leave its errors."""
        return any(step.inner for step in self.steps[:-1])

    @property
    def product_shapes(self) -> Iterator[tuple[Shape, Shape]]:
        for step in self.steps:
            if step.inner:
                batch, m, k, n = map(self.size_of, (step.batch, step.rows, step.inner, step.columns))
                yield ((batch, m, k), (batch, k, n)) if step.batch else ((m, k), (k, n))


@cached(4 * KIB)
def plan_contraction(equation: str, shapes: tuple[Shape, ...]) -> Contraction:
    from opt_einsum.parser import parse_einsum_input

    count = equation.partition("->")[0].count(",") + 1
    if count != len(shapes):
        raise MismatchError(
            must_be("the number of arrays", f"{count}, as the subscripts {equation!r} say", len(shapes))
        )
    try:
        inputs, result, _ = parse_einsum_input((equation, *shapes), shapes=True)
    except ValueError as error:
        raise MismatchError(f"the subscripts {equation!r} do not fit shapes {list(shapes)}: {error}") from None
    written = inputs.split(",")
    sizes = _sizes(equation, written, shapes)
    owned = [{label for label, size in zip(*x, strict=True) if size != 1} for x in zip(written, shapes, strict=True)]
    uses = Counter(label for labels in (*owned, result) for label in labels)
    reduced = [_after_unary_step(term, own, uses) for term, own in zip(written, owned, strict=True)]
    terms = tuple(term for _, term in reduced)
    unary_steps = tuple(unary for unary, _ in reduced)
    return Contraction(tuple(written), unary_steps, terms, _steps(terms, result, sizes), result, sizes)


def _sizes(equation: str, terms: list[str], shapes: tuple[Shape, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for place, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        name = f"the shape of operand {place} in {equation!r}"
        if len(term) != len(shape):
            raise MismatchError(must_be(name, f"of {len(term)} axes", shape))
        for label, size in zip(term, shape, strict=True):
            if size != shape[term.index(label)]:
                raise MismatchError(must_be(name, f"the same at each {label!r}", shape))
            if size != 1 and sizes.get(label, 1) not in (1, size):
                axis = term.index(label)
                raise MismatchError(must_be(name, f"{sizes[label]} or 1 at axis {axis}, as an earlier one's", shape))
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    return sizes


def _after_unary_step(term: str, owned: set[str], uses: Counter[str]) -> tuple[UnaryStep, str]:
    diagonals = []
    while repeated := next((label for label in term if term.count(label) > 1), None):
        first = term.index(repeated)
        diagonals.append((first, term.index(repeated, first + 1)))
        term = term.replace(repeated, "", 2) + repeated
    single = tuple(axis for axis, label in enumerate(term) if label not in owned)
    term = "".join(label for label in term if label in owned)
    summed = tuple(axis for axis, label in enumerate(term) if uses[label] == 1)
    return UnaryStep(tuple(diagonals), single, summed), "".join(label for label in term if uses[label] > 1)


def _steps(terms: tuple[str, ...], result: str, sizes: dict[str, int]) -> tuple[PairStep, ...]:
    known, waiting, steps = list(terms), list(range(len(terms))), []
    for places in _order(terms, result, sizes):
        left, *others = [waiting.pop(place) for place in sorted(places, reverse=True)][::-1]
        while others:
            right = others.pop(0)
            needed = set(result).union(*(known[other] for other in (*waiting, *others)))
            a, b = known[left], known[right]
            batch, inner = ("".join(x for x in a if x in b and (x in needed) is kept) for kept in (True, False))
            rows, columns = ("".join(x for x in own if x not in other) for own, other in ((a, b), (b, a)))
            steps.append(PairStep(left, right, batch, rows, inner, columns))
            left = len(known)
            known.append(batch + rows + columns)
        waiting.append(left)
    return tuple(steps)


def _order(terms: tuple[str, ...], result: str, sizes: dict[str, int]) -> list[tuple[int, ...]]:
    from opt_einsum import contract_path

    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    equation = f"{','.join(terms)}->{''.join(label for label in result if sizes[label] != 1)}"
    return contract_path(equation, *([sizes[label] or 1 for label in term] for term in terms), shapes=True)[0]
