"""What the path of a caught call has to know of CuPy."""

from collections.abc import Hashable, Sequence
from types import FrameType, FunctionType
from typing import Any

import cupy
from opt_einsum.backends import dispatch

from ...arrays.cupy_arrays import cupy_library
from ...runtime.recording.recorders import recorders
from ..active_blocks import ActiveBlock
from ..catching import Catcher, Function, catching
from ..patches import Patches, Replacement
from ..verdicts import INTEGERS
from . import factorizations
from .products import FLOATS, OPERATIONS

_ARRAY = cupy.ndarray
_CONSTANTS = {int, float, str, bool, type(None)}


class _CupyCatcher(Catcher):
    @staticmethod
    def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        if len(arguments) == 2 and not keywords and type(a := arguments[0]) is type(b := arguments[1]) is _ARRAY:
            if (dtype := a.dtype) in FLOATS or recorders:  # most calls are of this kind, and need no loop
                return a.shape, dtype, a.data.device_id, b.shape, b.dtype
            return INTEGERS
        key: list[Any] = [*keywords] if keywords else []
        for value in (*arguments, *keywords.values()) if keywords else arguments:
            if (kind := type(value)) is _ARRAY:
                if (dtype := value.dtype) not in FLOATS and not recorders:
                    return INTEGERS
                key += value.shape, dtype, value.data.device_id
            elif kind in _CONSTANTS:
                key.append(value)
            elif kind in (tuple, list) and _are_axes(value):
                key.append(repr(value))
            else:
                return None
        return tuple(key)

    @staticmethod
    def layouts_of(arguments: Sequence[Any]) -> Hashable:
        arrays = [x for x in arguments if type(x) is _ARRAY]
        return arrays[0].data.ptr == arrays[-1].data.ptr, *[x.strides for x in arrays]

    def operands(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Sequence[Any], int | None]:
        return [x for x in arguments[:2] if isinstance(x, _ARRAY)], cupy.cuda.runtime.getDevice()

    def replacement(self, original: Function, place: str) -> Any:
        if _is_wrapper(original):  # we could only take its place, and not that of the function which it calls
            return None
        # A plain function becomes a method faster than a `Replacement` does.
        is_method = place.startswith("cupy:ndarray.")
        return catching(original, self._operations[place], self) if is_method else super().replacement(original, place)

    def diversion(
        self, original: Function, block: ActiveBlock, frame: FrameType, given: Sequence[Any]
    ) -> Function | None:
        """With anything but an array on its right, `@` either declines or calls `matmul`, which is caught too."""
        return original if original.__name__ == "__matmul__" and not isinstance(given[-1], _ARRAY) else None


def _is_wrapper(function: Function) -> bool:
    """Whether another library has put it there. `functools.wraps` copies `__module__`, so that does not tell."""
    if isinstance(function, Replacement):
        return False
    module = function.__globals__["__name__"] if type(function) is FunctionType else type(function).__module__
    return module.partition(".")[0] not in ("cupy", "cupyx", "builtins") and not module.startswith("_cython")


def _are_axes(value: Sequence[Any]) -> bool:
    return all(type(item) is int or (type(item) in (tuple, list) and _are_axes(item)) for item in value)


_catchers = {
    module: _CupyCatcher(module.partition(".")[0], cupy_library(), [*OPERATIONS * (module == "cupy"), *operations])
    for module, operations in factorizations.OPERATIONS.items()
}


def _clear_opt_einsum() -> None:
    """It keeps the functions that it has looked up, whether they were CuPy's or ours."""
    found = getattr(dispatch, "_cached_funcs", {})
    for name in ("einsum", "tensordot"):
        found.pop((name, "cupy"), None)


def install(patches: Patches, module: str) -> None:
    patches.on_undo(_clear_opt_einsum)
    _catchers[module].install(patches)
    _clear_opt_einsum()
