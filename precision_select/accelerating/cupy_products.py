"""CuPy's products in our terms. Each takes only what its original would, so that errors stay CuPy's own.

A handler has its original's arguments, and answers with the result or with `Left`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cupy

from ..arrays.cupy_arrays import cupy_library
from ..dtypes import BF16, SHORT_NAMES
from ..errors import BadIndexError, BadTypeError, MismatchError
from ..planning.contractions import plan_contraction
from ..planning.equations import check_ellipsis, einsum_equation, tensordot_equation
from ..runtime.contracting import contracting
from ..runtime.front_ends import multiply
from ..runtime.lookup import look_up, prospect_for, verdicts
from ..runtime.observers import is_observed, observe
from ..runtime.recorders import recorders
from ..runtime.route_building import Prospect
from ..runtime.settings import Snapshot, snapshot
from ..runtime.sites import calling_site
from ..specs import Shape, dense_strides
from .cupy_taking import Stance, stance_on, takes
from .leaving import NO_GAIN, Left, left_in, remember

FLOATS = frozenset(SHORT_NAMES)
# CuPy's einsum calls its matmul, which is where a recording sees it.
SEEN_LATER = Left()

_ARRAY, _NOW = cupy.ndarray, Left.NOW
_TOO_SMALL, _EMPTY = Left(NO_GAIN), Left("there is nothing to sum")
_REFUSALS = BadTypeError, MismatchError, BadIndexError
_TINY_BATCH = 1024
_PATHS = (False, True, "greedy", "optimal")


def _stance(settings: Snapshot, a: Any, b: Any) -> Stance:
    key: tuple[Any, ...] = settings, None, a.dtype, b.dtype, a.data.device_id
    stance = verdicts.get(key) or _new_stance(key)
    if stance.options.needs_site:
        key = settings, calling_site(3), *key[2:]
        return verdicts.get(key) or _new_stance(key)
    return stance


def _new_stance(key: tuple[Any, ...]) -> Stance:
    remember(key, stance := stance_on(*key))
    return stance


def matmul(a: Any, b: Any, /, *, out: Any = None, _is_dot: bool = False) -> Any:
    """A tiny product takes CuPy some 15 microseconds, so leaving one must take about one."""
    if not (type(a) is type(b) is _ARRAY and a.dtype in FLOATS and b.dtype in FLOATS):
        return _NOW
    a_shape, b_shape, a_size, b_size = a.shape, b.shape, a.size, b.size
    if not (a_shape and b_shape and a_size and b_size):
        return _EMPTY
    stance, k = _stance(settings := snapshot(), a, b), a_shape[-1]
    if is_batched := not _is_dot and (len(a_shape) > 2 or len(b_shape) > 2):
        m, n = a_shape[-2] if len(a_shape) > 1 else 1, b_shape[-1] if len(b_shape) > 1 else 1
        is_long = stance.is_by_gain and max(a_size // m, b_size // n) >= _TINY_BATCH * k
        is_left = not is_long and max(a_size * n, b_size * m) <= stance.least_work[True]
    else:
        is_left = a_size * b_size <= stance.least_work[False] * k or (stance.is_by_gain and k in (a_size, b_size))
    if is_left and not (recorders or stance.options.prints or is_observed()):
        return _TOO_SMALL
    key, operands = (stance, a_shape, b_shape, is_batched), (a, b, None, None, out, 1.0, 1.0)
    if type(verdict := verdicts.get(key)) is Left:
        return _reported(verdict, stance)
    if not _is_ordinary(stance, (a, b), out, is_batched) or (
        _is_dot and out is not None and not out.flags.c_contiguous
    ):
        return _NOW
    try:
        prospect, slots, keywords = look_up(operands, False, stance.keywords, settings)
    except _REFUSALS:
        return _NOW
    if verdict is None:
        remember(
            key, verdict := (not is_left and takes(stance, prospect, is_batched)) or _left(stance, prospect, is_batched)
        )
    return prospect.route.run(operands, slots, keywords) if verdict is True else _reported(verdict, stance)


def _left(stance: Stance, prospect: Prospect, is_batched: bool) -> Left:
    return left_in(stance.native[is_batched], prospect, stance.keywords.op)


def _reported(left: Left, stance: Stance) -> Left:
    if left.decision:
        observe(left.op, left.decision, None, stance.options.prints)
    return left


def _is_ordinary(stance: Stance, arrays: Sequence[Any], out: Any, is_batched: bool) -> bool:
    """CuPy runs on the current device, and takes bfloat16 only in a single product with its like."""
    if arrays[0].data.device_id != cupy.cuda.runtime.getDevice():
        return False
    if BF16 in (dtypes := {x.dtype for x in arrays}) and (is_batched or len(dtypes) > 1):
        return False
    return out is None or (type(out) is _ARRAY and out.dtype == stance.dtype)


def dot(self: Any, b: Any, out: Any = None) -> Any:
    if type(b) is not _ARRAY or b.ndim <= 2:
        return matmul(self, b, out=out, _is_dot=True)
    is_refused = out is not None and not (type(out) is _ARRAY and out.flags.c_contiguous)
    return _NOW if is_refused else _summed_over(self, b, (-1, -2), out)


def inner(a: Any, b: Any) -> Any:
    return _summed_over(a, b, (-1, -1), None)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return _summed_over(a, b, axes, None) if type(axes) in (int, tuple, list) else _NOW


def _summed_over(a: Any, b: Any, axes: Any, out: Any) -> Any:
    if not (type(a) is type(b) is _ARRAY and a.dtype in FLOATS and b.dtype in FLOATS):
        return _NOW
    return _contracted((a, b), axes, lambda: tensordot_equation(a.shape, b.shape, axes), out, False)


def einsum(*operands: Any, optimize: Any = False) -> Any:
    if len(operands) < 3 or type(optimize) not in (bool, str) or optimize not in _PATHS:
        return SEEN_LATER
    try:
        equation, arrays = einsum_equation(operands)
    except (TypeError, ValueError):
        return SEEN_LATER
    if len(arrays) < 2 or not all(type(x) is _ARRAY and x.dtype in FLOATS for x in arrays):
        return SEEN_LATER
    if len(arrays) > 2 and len({x.dtype for x in arrays}) > 1:
        return SEEN_LATER
    result = _contracted(arrays, equation, lambda: equation, None, True)
    if type(result) is Left:
        return SEEN_LATER
    # Wherever CuPy's result is C-ordered, a program may rely on that. With two operands ours then is too.
    return result if len(arrays) == 2 or result.flags.c_contiguous else result.copy()


def _contracted(arrays: Sequence[Any], how: Any, equation_of: Callable[[], str], out: Any, is_batched: bool) -> Any:
    stance, work = _stance(snapshot(), arrays[0], arrays[1]), 1
    for array in arrays:
        work *= array.size
    if not work:
        return _EMPTY
    if work <= stance.least_work[is_batched] and not (recorders or stance.options.prints or is_observed()):
        return _TOO_SMALL
    shapes = tuple([x.shape for x in arrays])
    key = stance, repr(how), shapes, is_batched
    if (verdict := verdicts.get(key)) is None:
        try:
            remember(key, verdict := _verdict(stance, equation_of(), arrays, shapes, is_batched))
        except _REFUSALS:
            return _NOW
    if type(verdict) is Left:
        return verdict if is_batched else _reported(verdict, stance)
    if not _is_ordinary(stance, arrays, out, is_batched):
        return _NOW
    library = cupy_library()
    outlines, names = tuple(map(library.outline, arrays)), tuple(map(str, range(len(arrays))))
    try:
        call = contracting(verdict, outlines, names, None if out is None else library.outline(out), stance.options)
    except _REFUSALS:
        return _NOW
    return call.run(arrays, out, stance.keywords, multiply, in_order=True)


def _verdict(stance: Stance, equation: str, arrays: Sequence[Any], shapes: tuple[Shape, ...], is_batched: bool) -> Any:
    """The equation if any of its products is ours, and otherwise `Left`."""
    contraction = plan_contraction(equation, shapes)
    check_ellipsis(equation, shapes)
    left, library, device = _EMPTY, cupy_library(), arrays[0].data.device_id
    for pair in contraction.product_shapes:
        a, b = (
            (library, shape, dense_strides(shape, x.dtype.itemsize), x.dtype, 0, device, False)
            for shape, x in zip(pair, arrays, strict=False)
        )
        prospect = prospect_for(a, b, None, None, None, False, None, stance.options)
        if takes(stance, prospect, is_batched):
            return equation
        left = _left(stance, prospect, is_batched)
    return left
