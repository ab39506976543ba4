"""CuPy's products that a block catches. Its `dot`, `cov` and the like are built on these, and `a @= b` is `a = a @ b`.

Each takes only what its original would, so that errors stay CuPy's own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy

from ...arrays import is_deterministic
from ...arrays.cupy_arrays import cupy_library
from ...dtypes import BF16, SHORT_NAMES
from ...precisions import Precision
from ...runtime.einsum.calls import einsum_call
from ...runtime.einsum.contractions import plan_contraction
from ...runtime.einsum.equations import check_ellipsis, einsum_equation, tensordot_equation
from ...runtime.front_ends import multiply
from ...runtime.lookup import look_up, route_by_outline, route_by_shapes
from ...runtime.operands import Operands
from ...runtime.settings.options import Keywords, resolve
from ..catching import Caller, Operation
from ..gains import Outlook, verdict_on
from ..verdicts import INTEGERS, NO_GAIN, UNSUPPORTED, Native, PassedOn, Verdict
from .native import is_small_on_any_card, is_too_small, native_for, outlook_for, threshold_for

FLOATS = frozenset(SHORT_NAMES)

_NO_SUM = PassedOn("there is nothing to sum")
_PATHS = (False, True, "greedy", "optimal")


class _Contraction(NamedTuple):
    arrays: Sequence[Any]
    equation: str | None  # None for a sum over `axes`, as in tensordot
    axes: Any = None
    out: Any = None


def _matmul(a: Any, b: Any, /, *, out: Any = None) -> Operands:
    return Operands(a, b, None, None, out)


def _dot(a: Any, /, b: Any, out: Any = None) -> Operands | _Contraction | PassedOn:
    if out is not None and not (type(out) is cupy.ndarray and out.flags.c_contiguous):
        return UNSUPPORTED
    return Operands(a, b, None, None, out) if getattr(b, "ndim", 0) <= 2 else _Contraction((a, b), None, (-1, -2), out)


def _inner(a: Any, b: Any) -> _Contraction:
    return _Contraction((a, b), None, (-1, -1))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> _Contraction | PassedOn:
    return _Contraction((a, b), None, axes) if type(axes) in (int, tuple, list) else UNSUPPORTED


def _einsum(*operands: Any, optimize: Any = False) -> _Contraction | PassedOn:
    if type(optimize) not in (bool, str) or optimize not in _PATHS:
        return UNSUPPORTED
    try:
        equation, arrays = einsum_equation(operands)
    except ValueError:
        return UNSUPPORTED
    return _Contraction(arrays, equation)


def _decide(caller: Caller, call: Operands | _Contraction, may_be_batched: bool = False) -> Verdict:
    """`may_be_batched` says that CuPy would take its way for batches, which has other precisions, if it needs to."""
    arrays = call.arrays if isinstance(call, _Contraction) else (call.a, call.b)
    if refusal := _refusal(arrays):
        return refusal
    a, b = arrays[:2]
    is_batched = may_be_batched and (isinstance(call, _Contraction) or a.ndim > 2 or b.ndim > 2)
    native = native_for(a.dtype, b.dtype, is_batched)
    most_work = math.prod([x.size for x in arrays])
    if not caller.is_watched and is_small_on_any_card(
        caller.options, native, most_work // (a.shape[-1] if isinstance(call, Operands) else 1)
    ):
        return NO_GAIN
    keywords = Keywords(caller.op, baseline=caller.baseline())
    if native.precision is Precision.TF32_F32 and not caller.fast:
        keywords = keywords._replace(is_estimated=True)
    options = resolve(caller.settings, keywords)
    threshold = threshold_for(options, a.dtype, b.dtype, native, a.data.device_id, is_deterministic())
    if isinstance(call, _Contraction):
        is_small = most_work <= threshold.work
    else:
        is_small = is_too_small(threshold, a.shape, b.shape, is_batched)
    if is_small and not caller.is_watched:
        return NO_GAIN
    if not _is_ordinary(a, b, call.out, native, is_batched):
        return UNSUPPORTED
    if isinstance(call, Operands):
        route = route_by_outline(call, keywords, caller.settings)
        outlook = Outlook.NO_GAIN if is_small else outlook_for(route, native, threshold, is_batched)
        return verdict_on(functools.partial(_run_product, caller, keywords), [route], outlook, native)

    equation, shapes = call.equation or tensordot_equation(a.shape, b.shape, call.axes), tuple(x.shape for x in arrays)
    products = plan_contraction(equation, shapes).product_shapes
    check_ellipsis(equation, shapes)
    routes = [route_by_shapes(cupy_library(), (a, b), pair, options) for pair in products]
    if not routes:
        return _NO_SUM
    outlook = max(outlook_for(route, native, threshold, is_batched) for route in routes)
    return verdict_on(functools.partial(_run_contraction, caller, keywords, equation), routes, outlook, native)


def _refusal(arrays: Sequence[Any]) -> PassedOn | None:
    if any(type(array) is not cupy.ndarray for array in arrays):
        return UNSUPPORTED
    for array in arrays:
        if array.dtype not in FLOATS:
            return INTEGERS
        if not (array.size and array.ndim):
            return _NO_SUM
    return None if len(arrays) == 2 or (len(arrays) > 2 and len({x.dtype for x in arrays}) == 1) else UNSUPPORTED


def _is_ordinary(a: Any, b: Any, out: Any, native: Native, is_batched: bool) -> bool:
    """CuPy takes bfloat16 only in a single product with its like."""
    if (is_batched or a.dtype != b.dtype) and BF16 in (a.dtype, b.dtype):
        return False
    return out is None or (type(out) is cupy.ndarray and out.dtype == native.dtype)


def _is_on_current_device(array: Any) -> bool:
    """CuPy runs a product on the current device, where we would run it on the arrays' own."""
    return array.data.device_id == cupy.cuda.runtime.getDevice()


def _run_product(caller: Caller, keywords: Keywords, operands: Operands) -> Any:
    if not _is_on_current_device(operands.a):
        return UNSUPPORTED
    route, addresses, _ = look_up(operands, keywords, caller.settings)
    return route.run(operands, addresses, caller.op)


def _run_contraction(caller: Caller, keywords: Keywords, equation: str, call: _Contraction) -> Any:
    arrays, out, outline = call.arrays, call.out, cupy_library().outline
    if not _is_on_current_device(arrays[0]):
        return UNSUPPORTED
    names = tuple(map(str, range(len(arrays))))
    ours = einsum_call(
        equation,
        tuple(map(outline, arrays)),
        names,
        None if out is None else outline(out),
        resolve(caller.settings, keywords),
    )
    result = ours.run(arrays, out, keywords, multiply, in_order=True)
    # Wherever CuPy's result is C-ordered, a program may rely on that. With two operands ours then is too.
    return result if len(arrays) == 2 or result.flags.c_contiguous else result.copy()


_decide_batches = functools.partial(_decide, may_be_batched=True)

OPERATIONS = [
    Operation(["cupy:matmul", "cupy:linalg.matmul", "cupy:ndarray.__matmul__"], _matmul, _decide_batches),
    Operation(["cupy:ndarray.dot"], _dot, _decide),
    Operation(["cupy:inner"], _inner, _decide),
    Operation(["cupy:tensordot"], _tensordot, _decide),
    Operation(["cupy:einsum"], _einsum, _decide_batches, is_recorded=False),
]
