"""Kernel source text, and its compilation through CuPy, which also caches the result on disk."""

import functools
import re
import threading
from importlib import resources
from typing import Any

from .steps import Kernel

OPTIONS = ("-std=c++17",)

_lock = threading.Lock()
# Never unloaded: a captured graph may launch a kernel long after its plan is gone.
_functions: dict[tuple[Kernel, int], Any] = {}


@functools.cache
def read_file(name: str) -> str:
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")


def source_of(kernel: Kernel) -> str:
    """One text with the macros and includes in it, so that CuPy's cache notices any change."""
    included = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), read_file(name))

    return "".join(f"#define {macro} {value}\n" for macro, value in kernel.macros) + expand(kernel.file)


def function_address(kernel: Kernel, device: int) -> int:
    """The CUfunction of a kernel on the current device, which must be `device`."""
    import cupy

    with _lock:
        if (kernel, device) not in _functions:
            _functions[kernel, device] = cupy.RawKernel(source_of(kernel), kernel.entry, OPTIONS).kernel
        return _functions[kernel, device].ptr
