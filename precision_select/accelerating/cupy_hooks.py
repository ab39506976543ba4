"""CuPy's products, replaced. Its `dot`, `cov` and the like are built on these, and `a @= b` is `a = a @ b`.

A tiny product takes CuPy some 20 microseconds, so one that was left before is left again after a single look-up. Both
kinds of replacement write that out, as one more call would be felt. It finds the sites at which such a product is left
(None stands for all), each with its row's kind once a recording has seen it.
"""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from ..arrays.cupy_arrays import cupy_library
from ..runtime.lookup import verdicts
from ..runtime.options import Keywords, resolve
from ..runtime.recorders import recorders, timed
from ..runtime.settings import snapshot, snapshot_if_set
from ..runtime.sites import calling_site
from . import cupy_products as products
from .consents import current_consent
from .installation import Hooks
from .leaving import Left, kind_left, remember
from .patches import Functions, StandIn, accepts

_HANDLERS: dict[str, Callable[..., Any]] = {
    "cupy:matmul": products.matmul,
    "cupy:linalg.matmul": products.matmul,
    "cupy:tensordot": products.tensordot,
    "cupy:inner": products.inner,
    "cupy:einsum": products.einsum,
}
_ARRAY, _FLOATS, _EINSUM = cupy.ndarray, products.FLOATS, products.einsum


def _operator(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def operator(a: Any, b: Any, /) -> Any:
        # With any other `b` CuPy declines, or calls its matmul.
        if not isinstance(b, _ARRAY) or ((dtype := a.dtype) not in _FLOATS and not recorders):
            return original(a, b)
        key = snapshot_if_set(), a.shape, b.shape, dtype, b.dtype, a.data.device_id
        if (sites := verdicts.get(key)) and not recorders and (None in sites or calling_site(2) in sites):
            return original(a, b)
        return _considered(original, products.matmul, key, (a, b), {})

    return operator


def _replacement(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    name, first, has_axes = handler.__name__, int(handler is _EINSUM), handler is products.tensordot

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        key, how = None, None
        if len(arguments) > first + 1 and type(a := arguments[first]) is type(b := arguments[first + 1]) is _ARRAY:
            if (dtype := a.dtype) not in _FLOATS and not recorders:
                return original(*arguments, **keywords)
            if has_axes:
                how = arguments[2] if len(arguments) > 2 else keywords.get("axes")
                how = how if type(how) is int else repr(how)
            elif first:
                how = arguments[0] if len(arguments) == 3 and type(arguments[0]) is str else False
            key = snapshot_if_set(), name, how, a.shape, b.shape, dtype, b.dtype, a.data.device_id
            if (sites := verdicts.get(key)) and not recorders and (None in sites or calling_site(2) in sites):
                return original(*arguments, **keywords)
        return _considered(original, handler, None if how is False else key, arguments, keywords)

    return functools.update_wrapper(replacement, original, updated=())


def _stand_in(original: Callable[..., Any], handler: Callable[..., Any], place: str) -> StandIn:
    """Of a class of its own, whose `__call__` then has no attribute to look up."""
    return type("Function", (StandIn,), {"__call__": staticmethod(_replacement(original, handler))})(original, place)


def _considered(
    original: Callable[..., Any], handler: Any, key: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    call = functools.partial(original, *arguments, **keywords)
    if current_consent() is None:
        return call()
    if recorders and (sites := verdicts.get(key)):
        site = calling_site(3)
        if kind := sites.get(None) or sites.get(site):
            return timed(site, cupy_library(), kind, call)
    left = handler(*arguments, **keywords) if accepts(handler, len(arguments), tuple(keywords)) else Left.NOW
    if type(left) is not Left:
        return left
    arrays, kind = [x for x in arguments[:2] if isinstance(x, _ARRAY)], None
    # CuPy's einsum calls its matmul, which is where a recording sees it.
    if recorders and arrays and handler is not _EINSUM:
        kind = kind_left(left, cupy.cuda.runtime.getDevice(), tuple([(x.shape, x.dtype) for x in arrays]))
    if key and left.lasts:
        site_or_all = calling_site(3) if resolve(snapshot(), Keywords()).needs_site else None
        remember(key, {**verdicts.get(key, {}), site_or_all: kind})
    return timed(None, cupy_library(), kind, call) if kind else call()


_functions = Functions("cupy", _HANDLERS, _stand_in)


def install() -> Hooks:
    patches = _functions.replaced()
    patches.put(_ARRAY, "__matmul__", _operator(_ARRAY.__matmul__))
    patches.put(_ARRAY, "dot", _replacement(_ARRAY.dot, products.dot))
    return patches.undo
