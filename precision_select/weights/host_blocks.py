"""Dequantizing on the host, through the `gguf` package."""

from typing import Any

import numpy as np

from ..errors import optional_import
from ..formats import Format


def dequantize_on_host(blocks: Any, format: Format) -> Any:
    """float32 values, for an array whose last axis holds whole blocks."""
    gguf = optional_import("gguf", f"dequantizing {format} on the host", "gguf")
    shape = (*blocks.shape[:-1], blocks.shape[-1] // format.block_bytes * format.block_values)
    if blocks.size == 0:
        return np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):
        return gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[format.name.upper()])
