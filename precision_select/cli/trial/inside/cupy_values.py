"""Values leave CuPy through `ndarray.get`: also for `float`, `item`, `tolist`, printing, saving and pickling."""

import functools
import sys
from typing import Any

import cupy

from ....accelerating.patches import Patches
from ..records import Sample, sampled_places
from .watcher import SMALL, Watcher, sample_on_host

xp = cupy


def is_watched(array: Any, watcher: Watcher) -> bool:
    return True


def sample(array: Any, count: int) -> Sample | None:
    """It gathers on the GPU, so that no large array is copied."""
    if not array.size or cupy.cuda.get_current_stream().is_capturing():
        return None
    with array.device:
        values = array.take(cupy.asarray(sampled_places(array.size, count))).get()
    return Sample(array.shape, values.astype("f") if values.dtype.kind == "V" else values)


def detached(array: Any) -> Any:
    return array


def counting(size: int, like: Any) -> Any:
    return cupy.arange(size, dtype=cupy.float64)


def cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype, copy=False)


def install(patches: Patches, module: str, watcher: Watcher) -> None:
    get, truth = cupy.ndarray.get, cupy.ndarray.__bool__

    @functools.wraps(get)
    def watched_get(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = get(self, *arguments, **keywords)
        if stream := _unsettled_on(*arguments, **keywords):
            watcher.take(sys._getframe(1), result, functools.partial(_when_copied, stream), False)
        else:
            watcher.take(sys._getframe(1), result, sample_on_host, result.size <= SMALL, is_method=False)
        return result

    patches.put(cupy.ndarray, "get", watched_get)
    # The test of an `if` or a `while` is no answer. From this frame of ours, its `get` does not count.
    patches.put(cupy.ndarray, "__bool__", lambda self: truth(self))


def _unsettled_on(
    stream: Any = None, order: Any = "C", out: Any = None, blocking: Any = True, *_: Any, **__: Any
) -> Any:
    """The copy's stream, if its result may yet change. It takes what `get` does, which CuPy itself passes by position.

    With `out` the memory is the program's, and with `blocking=False` the copy is still under way.
    """
    return None if out is None and blocking else stream or cupy.cuda.get_current_stream()


def _when_copied(stream: Any, result: Any, count: int) -> Sample | None:
    if stream.is_capturing():
        return None
    stream.synchronize()
    return sample_on_host(result, count)
