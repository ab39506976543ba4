"""What it takes to measure a result that is made of several products: random vectors, and products in FP64."""

from typing import Any

import numpy as np

from ..arrays.base import Library
from ..dtypes import F64, parse_dtype, working_dtype
from .lookup import multiply_quietly
from .operands import Operands
from .settings.options import Keywords
from .settings.snapshots import snapshot, without_rules


def random_vectors(library: Library, device: int | None, length: int, count: int, seed: int = 0) -> Any:
    """As columns, in float64. They are drawn on the host, so the program's own random numbers stay as they would be."""
    return library.from_numpy(np.random.default_rng(seed).standard_normal((length, count)), device)


def product_in_fp64(a: Any, b: Any) -> Any:
    wide = working_dtype(*(parse_dtype(x.dtype, "the dtype") for x in (a, b)), F64)
    return multiply_quietly(Operands(a, b), Keywords(precision="f64", out_dtype=wide), without_rules(snapshot()))
