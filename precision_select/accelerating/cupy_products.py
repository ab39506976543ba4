"""CuPy's products in our terms. Each takes only what its original would, so that errors stay CuPy's own.

A handler has its original's arguments, and answers with the result or with `Left`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from ..arrays.cupy_arrays import cupy_library
from ..dtypes import BF16, SHORT_NAMES
from ..errors import BadIndexError, BadTypeError, MismatchError
from ..planning.contractions import plan_contraction
from ..planning.equations import check_ellipsis, einsum_equation, tensordot_equation
from ..precisions import is_tiny_batch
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
from .leaving import INTEGERS, NO_GAIN, Left, left_in, remember

FLOATS = frozenset(SHORT_NAMES)

_INTEGERS, _TOO_SMALL, _NO_SUM = (Left(cause, lasts=True) for cause in (INTEGERS, NO_GAIN, "there is nothing to sum"))
_REFUSALS = BadTypeError, MismatchError, BadIndexError
_PATHS = (False, True, "greedy", "optimal")


def matmul(a: Any, b: Any, /, *, out: Any = None) -> Any:
    return _refusal((a, b)) or _product(a, b, out, a.ndim > 2 or b.ndim > 2)


def dot(a: Any, /, b: Any, out: Any = None) -> Any:
    if out is not None and not (type(out) is cupy.ndarray and out.flags.c_contiguous):
        return Left.NOW
    return _refusal((a, b)) or (_product(a, b, out, False) if b.ndim <= 2 else _summed_over(a, b, (-1, -2), out))


def inner(a: Any, b: Any) -> Any:
    return _refusal((a, b)) or _summed_over(a, b, (-1, -1))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return _refusal((a, b)) or (_summed_over(a, b, axes) if type(axes) in (int, tuple, list) else Left.NOW)


def einsum(*operands: Any, optimize: Any = False) -> Any:
    if type(optimize) not in (bool, str) or optimize not in _PATHS:
        return Left.NOW
    try:
        equation, arrays = einsum_equation(operands)
    except (TypeError, ValueError):
        return Left.NOW
    if left := _refusal(arrays):
        return left
    if len(arrays) != 2 and (len(arrays) < 2 or len({x.dtype for x in arrays}) > 1):
        return Left.NOW
    result = _contracted(arrays, equation, lambda: equation, None, is_batched=True)
    # Wherever CuPy's result is C-ordered, a program may rely on that. With two operands ours then is too.
    return result if type(result) is Left or len(arrays) == 2 or result.flags.c_contiguous else result.copy()


def _refusal(arrays: Sequence[Any]) -> Left | None:
    for array in arrays:
        if type(array) is not cupy.ndarray:
            return Left.NOW
    for array in arrays:
        if array.dtype not in FLOATS:
            return _INTEGERS
        if not (array.size and array.ndim):
            return _NO_SUM
    return None


def _stance(settings: Snapshot, a: Any, b: Any) -> Stance:
    key: tuple[Any, ...] = settings, None, a.dtype, b.dtype, a.data.device_id
    stance = verdicts.get(key) or _new_stance(key)
    if stance.options.needs_site:
        key = settings, calling_site(4), *key[2:]
        return verdicts.get(key) or _new_stance(key)
    return stance


def _new_stance(key: tuple[Any, ...]) -> Stance:
    remember(key, stance := stance_on(*key))
    return stance


def _is_watched(stance: Stance) -> bool:
    """Whether somebody wants the decision even for what is plainly left."""
    return bool(recorders) or stance.options.prints or is_observed()


def _product(a: Any, b: Any, out: Any, is_batched: bool) -> Any:
    stance = _stance(settings := snapshot(), a, b)
    key, operands = (stance, a.shape, b.shape, is_batched), (a, b, None, None, out, 1.0, 1.0)
    is_known = verdicts.get(key) is True
    is_small = not is_known and _is_plainly_left(stance, a.shape, b.shape, is_batched)
    if is_small and not _is_watched(stance):
        return _TOO_SMALL
    if not _is_ordinary(stance, (a, b), out, is_batched):
        return Left.NOW
    try:
        prospect, slots, keywords = look_up(operands, False, stance.keywords, settings)
    except _REFUSALS:
        return Left.NOW
    if not is_known:
        if is_small or not takes(stance, prospect, is_batched):
            return _left(stance, prospect, is_batched)
        remember(key, True)
    return prospect.route.run(operands, slots, keywords)


def _is_plainly_left(stance: Stance, a: Shape, b: Shape, is_batched: bool) -> bool:
    """Without a decision, which a program whose shapes never repeat could not afford."""
    m, k, n = (a[-2] if len(a) > 1 else 1), a[-1], (b[-1] if len(b) > 1 else 1)
    batch = max(math.prod(a[:-2]), math.prod(b[:-2]))
    if stance.is_by_gain and is_batched and is_tiny_batch(batch, m, n, k):
        return False
    is_vector = not is_batched and 1 in (batch * m, n)
    return batch * m * n * k <= stance.least_work[is_batched] or (is_vector and stance.is_by_gain)


def _left(stance: Stance, prospect: Prospect, is_batched: bool) -> Left:
    left = left_in(stance.native[is_batched], prospect, stance.keywords.op)
    assert left.decision is not None
    observe(left.op, left.decision, None, stance.options.prints)
    return left


def _is_ordinary(stance: Stance, arrays: Sequence[Any], out: Any, is_batched: bool) -> bool:
    """CuPy runs on the current device, and takes bfloat16 only in a single product with its like."""
    a, b = arrays[0], arrays[1]
    if a.data.device_id != cupy.cuda.runtime.getDevice():
        return False
    if (is_batched or a.dtype != b.dtype) and BF16 in (a.dtype, b.dtype):
        return False
    return out is None or (type(out) is cupy.ndarray and out.dtype == stance.dtype)


def _summed_over(a: Any, b: Any, axes: Any, out: Any = None) -> Any:
    return _contracted((a, b), axes, lambda: tensordot_equation(a.shape, b.shape, axes), out, is_batched=False)


def _contracted(arrays: Sequence[Any], how: Any, equation_of: Callable[[], str], out: Any, is_batched: bool) -> Any:
    stance, library = _stance(snapshot(), arrays[0], arrays[1]), cupy_library()
    if math.prod([x.size for x in arrays]) <= stance.least_work[is_batched] and not _is_watched(stance):
        return _TOO_SMALL
    if not _is_ordinary(stance, arrays, out, is_batched):
        return Left.NOW
    key = stance, repr(how), tuple([x.shape for x in arrays]), is_batched
    try:
        if (verdict := verdicts.get(key)) is None:
            remember(key, verdict := _verdict(stance, equation_of(), arrays, is_batched))
        if type(verdict) is Left:
            return verdict
        outlines, names = tuple(map(library.outline, arrays)), tuple(map(str, range(len(arrays))))
        call = contracting(verdict, outlines, names, None if out is None else library.outline(out), stance.options)
    except _REFUSALS:
        return Left.NOW
    return call.run(arrays, out, stance.keywords, multiply, in_order=True)


def _verdict(stance: Stance, equation: str, arrays: Sequence[Any], is_batched: bool) -> str | Left:
    """The equation, if any of its products is ours."""
    shapes, device = tuple(x.shape for x in arrays), arrays[0].data.device_id
    contraction, prospect = plan_contraction(equation, shapes), None
    check_ellipsis(equation, shapes)
    for pair in contraction.product_shapes:
        a, b = (
            (cupy_library(), shape, dense_strides(shape, x.dtype.itemsize), x.dtype, 0, device, False)
            for shape, x in zip(pair, arrays, strict=False)
        )
        prospect = prospect_for(a, b, None, None, None, False, None, stance.options)
        if takes(stance, prospect, is_batched):
            return equation
    return _left(stance, prospect, is_batched) if prospect else _NO_SUM
