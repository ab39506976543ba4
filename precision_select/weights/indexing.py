"""Checking the index in `w[rows]`."""

import math
from typing import Any

import numpy as np

from ..arrays import library_of
from ..arrays.base import NUMPY
from ..errors import BadIndexError, BadTypeError, must_be


def checked_index(rows: Any, count: int, device: int | None) -> Any:
    """An integer array, on the host or on `device`, that picks among `count` rows."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count))
    library = library_of(rows)
    rows_device = library.signature(rows).device if library else None
    if rows_device not in (None, device):
        raise BadTypeError(f"rows must be on the host or where the weight is; got an array on GPU {rows_device}")
    index = (library or NUMPY).to_numpy(rows) if rows_device is None else rows
    if isinstance(rows, tuple) or (math.prod(index.shape) and "int" not in str(index.dtype)):
        raise BadTypeError(must_be("rows", "an integer, a slice or an array of integers", rows))
    if rows_device is not None:  # checking the range would make the host wait for the GPU
        return index
    if index.size and not -count <= index.min() <= index.max() < count:
        worst = index.max() if index.max() >= count else index.min()
        raise BadIndexError(must_be("each index", f"from {-count} to {count - 1}", int(worst)))
    return np.asarray(index.astype(np.int64) % max(count, 1))
