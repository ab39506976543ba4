"""The control's calls: the library's own, with their values moved by about as much as rounding moves them.

An element's shake depends on its row and column alone. So a loop that repeats a product sees one slightly different
matrix, and can still converge. The pattern is symmetric, so a symmetric matrix stays so. No generator is drawn from.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ....accelerating.factorizing import SolverCall
from ....accelerating.measuring import flattened
from ....runtime.operands import Operands
from ..records import GOLDEN

# By a type's name, the size of a shake, and the magnitude under which a value can take it without overflowing.
_OPERANDS = {"float32": (2e-6, 1e38), "float64": (1e-15, 1e308)}
_COMPLEX = ("complex64", "complex128")
# By a 16-bit type's name, the bits of its significand.
_RESULTS, _OF_RESULT = {"float16": 11, "bfloat16": 8}, 3e-4
_LARGEST_WHOLE = 2**24  # above it every float32 is a whole number, and few of them are counts


def run_shaken(
    original: Callable[..., Any], call: Any, arguments: Sequence[Any], keywords: Any, library_of: Callable[[Any], Any]
) -> Any:
    """`call` is the same call as we describe it. `library_of` gives our module for an array's library, or None."""
    given = list(flattened((*arguments, *keywords.values())))
    pending = _factors(call, [x for x in given if library_of(x)])

    def shaken(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(shaken, value))
        if (place := next((place for place, x in enumerate(pending) if x is value), None)) is None:
            return value
        return shaken_operand(library_of(value), pending.pop(place))

    result = original(
        *map(shaken, arguments), **{name: x if name == "out" else shaken(x) for name, x in keywords.items()}
    )
    if (library := library_of(result)) and _name(result) in _RESULTS and not any(x is result for x in given):
        return shaken_result(library, result)
    return result


def _factors(call: Any, arrays: list[Any]) -> list[Any]:
    """Not what the call writes to, nor an added mask. A solver's right-hand sides may be overwritten."""
    if isinstance(call, Operands):
        return [call.a, call.b]
    if isinstance(call, SolverCall):
        return list(call.task.arrays[:1]) if call.task else []
    return [x for x in arrays if x is not getattr(call, "out", None) and x is not getattr(call, "attn_mask", None)]


def shaken_operand(library: Any, array: Any) -> Any:
    """Gradients pass through unchanged."""
    values = library.detached(array)
    if _name(array) in _COMPLEX:
        return array + (_shake(library, values.real) + 1j * _shake(library, values.imag))
    return array + _shake(library, values) if _name(array) in _OPERANDS else array


def _shake(library: Any, values: Any) -> Any:
    size, limit = _OPERANDS[_name(values)]
    shake = values * (_pattern(library, values, 1) * (math.sqrt(2) * size))
    return library.xp.where(_may_move(library, values, limit), shake, 0)


def shaken_result(library: Any, result: Any) -> Any:
    """The result is rounded already. So each value is first put somewhere in the interval that it was rounded from."""
    xp, values = library.xp, library.cast(library.detached(result), library.xp.float32)
    spacing = xp.exp2(xp.floor(xp.log2(abs(values))) + 1 - _RESULTS[_name(result)])
    unrounded = values + spacing * (xp.arcsin(_pattern(library, values, 2)) / math.pi)
    moved = library.cast(unrounded * (1 + _pattern(library, values, 1) * (math.sqrt(2) * _OF_RESULT)), result.dtype)
    change = library.cast(moved, xp.float32) - values
    return result + library.cast(
        xp.where(_may_move(library, values, 1e38) & xp.isfinite(change), change, 0), result.dtype
    )


def _may_move(library: Any, values: Any, limit: float) -> Any:
    size = abs(values)
    return ((values != library.xp.round(values)) | (size >= _LARGEST_WHOLE)) & (size < limit)


def _pattern(library: Any, like: Any, variant: int) -> Any:
    """Sines of unrelated angles, for the last two axes."""
    rows, columns = (1, 1, *like.shape)[-2:]
    down, across = (
        library.cast(10 + 90 * ((library.counting(size, like) * GOLDEN * variant + 0.3) % 1), like.dtype)
        for size in (rows, columns)
    )
    return library.xp.sin(down[:, None] * across).reshape(like.shape[-2:])


def _name(array: Any) -> str:
    return str(array.dtype).rpartition(".")[2]
