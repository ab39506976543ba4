"""The codebooks of GGUF's smallest formats, read from the `gguf` package."""

import functools

import numpy as np

from .errors import optional_import

WITH_CODEBOOKS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


@functools.cache
def codebook_words(format: str) -> tuple[int, ...]:
    """As cuda/kernels/codebook_formats.cuh reads them."""
    decoder = getattr(optional_import("gguf", f"decoding {format}", "gguf").quants, format.upper())
    decoder.init_grid()
    levels = decoder.grid.reshape(decoder.grid_shape)
    # In the largest codebook two levels share a byte, so that the cache holds more of it.
    entries = 8 * (levels[:, :4] + 1) + 32 * (levels[:, 4:] + 1) if format.startswith("iq1") else levels + 64
    return tuple(entries.astype(np.uint8).view("<u4").ravel().tolist())
