"""CuPy's products, replaced. Its `dot`, `cov` and the like are built on these, and `a @= b` is `a = a @ b`."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from ..arrays.cupy_arrays import cupy_library
from ..runtime.recorders import recorders
from . import cupy_products as products
from .consents import current_consent
from .installation import Hooks
from .leaving import Left, passed_on
from .patches import Functions, StandIn, accepts

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cupy:matmul": products.matmul,
    "cupy:linalg.matmul": products.matmul,
    "cupy:tensordot": products.tensordot,
    "cupy:inner": products.inner,
    "cupy:einsum": products.einsum,
}
_FLOATS, _NOW = products.FLOATS, Left.NOW


def _pass_on(left: Left, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    call = functools.partial(original, *arguments, **keywords)
    arrays = [x for x in arguments[:2] if isinstance(x, cupy.ndarray)]
    if left is products.SEEN_LATER or not arrays or current_consent() is None:
        return call()
    described = tuple([(x.shape, x.dtype) for x in arrays])
    return passed_on(left, None, cupy_library(), cupy.cuda.runtime.getDevice(), described, call)


class _Function(StandIn):
    def __init__(self, original: Callable[..., Any], handler: Callable[..., Any], place: str) -> None:
        super().__init__(original, place)
        self._handler = handler

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if current_consent() is None:
            return self._original(*arguments, **keywords)
        if (len(arguments) == 2 and not keywords) or accepts(self._handler, len(arguments), tuple(keywords)):
            if type(result := self._handler(*arguments, **keywords)) is not Left:
                return result
        else:
            result = products.SEEN_LATER if self._handler is products.einsum else _NOW
        if recorders:
            return _pass_on(result, self._original, *arguments, **keywords)
        return self._original(*arguments, **keywords)


def _operator(original: Callable[..., Any]) -> Callable[..., Any]:
    matmul = products.matmul

    @functools.wraps(original)
    def operator(a: Any, b: Any, /) -> Any:
        result = matmul(a, b) if a.dtype in _FLOATS and current_consent() else _NOW
        if type(result) is not Left:
            return result
        # With any other `b` CuPy declines, or calls its matmul.
        return _pass_on(result, original, a, b) if recorders and isinstance(b, cupy.ndarray) else original(a, b)

    return operator


def _method(original: Callable[..., Any]) -> Callable[..., Any]:
    dot = products.dot

    @functools.wraps(original)
    def method(a: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = _NOW
        if a.dtype in _FLOATS and current_consent():
            is_known = accepts(dot, 1 + len(arguments), tuple(keywords)) if keywords else 0 < len(arguments) < 3
            if is_known and type(result := dot(a, *arguments, **keywords)) is not Left:
                return result
        return (
            _pass_on(result, original, a, *arguments, **keywords) if recorders else original(a, *arguments, **keywords)
        )

    return method


_functions = Functions("cupy", _FUNCTIONS, _Function)


def install() -> Hooks:
    patches = _functions.replaced()
    patches.put(cupy.ndarray, "__matmul__", _operator(cupy.ndarray.__matmul__))
    patches.put(cupy.ndarray, "dot", _method(cupy.ndarray.dot))
    return patches.undo
