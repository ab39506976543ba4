"""An einsum as steps on pairs of operands, each a batched matrix product. opt_einsum parses it and finds the order."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..specs import Shape


class Step(NamedTuple):
    """Each field but `places` is a string of labels, one for each axis."""

    places: tuple[int, ...]  # of the operands that it takes out of the list; its result goes to the end
    terms: tuple[str, ...]
    result: str
    # The product is (batch, rows, inner) by (batch, inner, columns). An operand's other labels are summed over first.
    batch: str = ""
    rows: str = ""
    inner: str = ""
    columns: str = ""

    @property
    def equation(self) -> str:
        return f"{','.join(self.terms)}->{self.result}"

    def shapes(self, sizes: Mapping[str, Any]) -> tuple[Shape, Shape]:
        groups = (self.batch, self.rows, self.inner, self.columns)
        batch, m, k, n = (math.prod(sizes[label] for label in group) for group in groups)
        return ((batch, m, k), (batch, k, n)) if self.batch else ((m, k), (k, n))


class Contraction(NamedTuple):
    steps: tuple[Step, ...]
    sizes: Mapping[str, int]


@functools.lru_cache(maxsize=1024)
def plan_contraction(equation: str, shapes: tuple[Shape, ...]) -> Contraction:
    """A ValueError where the equation does not fit the shapes."""
    import opt_einsum

    _, found = opt_einsum.contract_path(equation, *shapes, shapes=True)
    sizes, steps = found.size_dict, []
    # An operand whose axis has size 1 where another's is longer is broadcast, and so does not really have that label.
    terms = zip(found.input_subscripts.split(","), shapes, strict=True)
    owned = [{label for label, size in zip(*term, strict=True) if size == sizes[label]} for term in terms]
    for places, _, text, *_ in found.contraction_list:
        inputs, _, result = text.partition("->")
        labels = [owned.pop(place) for place in places][::-1]
        step = Step(tuple(places[::-1]), tuple(inputs.split(",")[::-1]), result)
        steps.append(_as_product(step, *labels) if len(places) == 2 else step)
        owned.append(set(result) & set().union(*labels))
    return Contraction(tuple(steps), sizes)


def _as_product(step: Step, left: set[str], right: set[str]) -> Step:
    def among(labels: set[str]) -> str:
        return "".join(label for label in step.result if label in labels)

    inner = "".join(dict.fromkeys(label for label in step.terms[0] if label in (left & right) - set(step.result)))
    rows, columns = among(left - right), among(right - left)
    if rows and columns and step.result.index(columns[-1]) < step.result.index(rows[0]):  # it saves a transposition
        step, rows, columns = Step(step.places[::-1], step.terms[::-1], step.result), columns, rows
    return step._replace(batch=among(left & right), rows=rows, inner=inner, columns=columns)
