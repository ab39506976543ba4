"""The arguments of NumPy's einsum and tensordot, as equations."""

import operator
import re
import string
from collections.abc import Sequence
from typing import Any

from ...errors import BadIndexError, BadTypeError, BadValueError, MismatchError, must_be
from ...specs import Shape

# In the order of NumPy's sublists, which is also that of an implicit result.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = r"[a-zA-Z ]*(?:\.\.\.[a-zA-Z ]*)?"
_SUBSCRIPTS = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


def einsum_equation(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The equation and the arrays, from either form of NumPy's arguments."""
    if len(arguments) < 2:
        raise BadValueError(must_be("the arguments", "subscripts and arrays, or arrays and sublists", arguments))
    if isinstance(arguments[0], str):
        if not _SUBSCRIPTS.fullmatch(arguments[0]):
            raise BadValueError(must_be("the subscripts", "letters, as in 'ij,...jk->...ik'", arguments[0]))
        return arguments[0], arguments[1:]
    paired = len(arguments) // 2 * 2
    inputs = ",".join(map(_term, arguments[1:paired:2]))
    return "->".join([inputs, *map(_term, arguments[paired:])]), arguments[:paired:2]


def _term(sublist: Any) -> str:
    accepted = f"a list of integers from 0 to {len(_LETTERS) - 1}, with at most one Ellipsis"
    try:
        labels = [label if label is ... else operator.index(label) for label in sublist]
    except TypeError:
        raise BadTypeError(must_be("a sublist", accepted, sublist)) from None
    if labels.count(...) > 1 or any(label is not ... and label not in range(len(_LETTERS)) for label in labels):
        raise BadValueError(must_be("a sublist", accepted, sublist))
    return "".join("..." if label is ... else _LETTERS[label] for label in labels)


def check_ellipsis(equation: str, shapes: Sequence[Shape]) -> None:
    """NumPy does not sum over the axes of an ellipsis, though PyTorch and opt_einsum do."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if arrow and "..." not in result:
        for term, shape in zip(inputs.split(","), shapes, strict=True):
            if "..." in term and len(shape) > len(term) - len("..."):
                raise MismatchError(must_be("the result's subscripts", "with '...', as an operand's are", result))


def tensordot_equation(a: Shape, b: Shape, axes: Any) -> str:
    of_a, of_b = _summed_axes(axes)
    if len(of_a) != len(of_b):
        raise MismatchError(must_be("axes", "as many of a as of b", axes))
    for name, shape, summed in (("a", a, of_a), ("b", b, of_b)):
        if not all(-len(shape) <= axis < len(shape) for axis in summed):
            raise BadIndexError(must_be("axes", f"among those of {name}, which has {len(shape)}", axes))
        if len({axis % len(shape) for axis in summed}) < len(summed):
            raise MismatchError(must_be("axes", f"different ones of {name}", axes))
    if [a[axis] for axis in of_a] != [b[axis] for axis in of_b]:
        raise MismatchError(f"axes {of_a} of a and {of_b} of b must have the same sizes; got shapes {a} and {b}")
    # Two arrays may have more axes than there are letters.
    labels = [chr(0x100 + axis) for axis in range(len(a) + len(b))]
    left, right = labels[: len(a)], labels[len(a) :]
    for mine, theirs in zip(of_a, of_b, strict=True):
        right[theirs] = left[mine]
    return f"{''.join(left)},{''.join(right)}"  # the implicit result has the other labels, in order


def _summed_axes(axes: Any) -> list[list[int]]:
    try:
        if _is_single(axes):
            return [list(range(-operator.index(axes), 0)), list(range(axes))]
        of_a, of_b = axes
        return [list(map(operator.index, [own] if _is_single(own) else own)) for own in (of_a, of_b)]
    except (TypeError, ValueError) as error:
        kind = BadTypeError if isinstance(error, TypeError) else MismatchError
        raise kind(must_be("axes", "a number, or a pair of axes or of lists of axes", axes)) from None


def _is_single(value: Any) -> bool:
    return not hasattr(value, "__iter__") or getattr(value, "ndim", None) == 0
