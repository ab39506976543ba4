"""The array libraries: how each describes an array, and where its results and temporaries come from.

Start with `base.py`, the interface that CuPy's and PyTorch's modules fill in.
"""

import functools
import sys
from typing import Any

import numpy as np

from ..errors import BadTypeError
from ..versions import require_version
from .base import NUMPY, Library
from .cupy_arrays import cupy_library


def library_of(array: object) -> Library | None:
    return _library_of_type(type(array))  # type: ignore[arg-type]


@functools.cache
def _library_of_type(kind: type) -> Library | None:
    """Told from the type's name, so that no library is imported to ask."""
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if "cupy.ndarray" in names:
        return cupy_library()
    if "torch.Tensor" in names:
        require_version("torch")
        from .torch_tensors import TORCH

        return TORCH
    # A mask would be dropped without a word.
    return NUMPY if issubclass(kind, np.ndarray | np.generic) and "numpy.MaskedArray" not in names else None


def require_library(array: Any, argument: str, also: str = "") -> Library:
    library = library_of(array)
    if library is None:
        raise BadTypeError(f"{argument} must be a NumPy, CuPy or PyTorch array{also}; got {type(array).__name__}")
    return library


def is_deterministic() -> bool:
    """Whether the program has called `torch.use_deterministic_algorithms(True)`."""
    is_enabled = getattr(sys.modules.get("torch"), "are_deterministic_algorithms_enabled", None)
    return is_enabled is not None and is_enabled()
