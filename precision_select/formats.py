"""GGUF's quantized formats, known here so that deciding needs no `gguf` package."""

import functools
from dataclasses import dataclass

import numpy as np

from .errors import BadTypeError, BadValueError, must_be, one_of, optional_import

WITH_CODEBOOKS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


@dataclass(frozen=True)
class Format:
    name: str
    block_values: int
    block_bytes: int

    def __str__(self) -> str:
        return self.name

    def row_bytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes

    def check_row(self, values: int, argument: str) -> None:
        if values % self.block_values:
            accepted = f"a multiple of {self.name}'s block size, {self.block_values}"
            raise BadValueError(must_be(f"K of {argument}", accepted, values))


FORMATS = {
    entry.name: entry
    for entry in (
        Format("q4_0", 32, 18),
        Format("q4_1", 32, 20),
        Format("q5_0", 32, 22),
        Format("q5_1", 32, 24),
        Format("q8_0", 32, 34),
        Format("q2_k", 256, 84),
        Format("q3_k", 256, 110),
        Format("q4_k", 256, 144),
        Format("q5_k", 256, 176),
        Format("q6_k", 256, 210),
        Format("iq4_nl", 32, 18),
        Format("iq4_xs", 256, 136),
        Format("mxfp4", 32, 17),
        Format("nvfp4", 64, 36),
        Format("iq1_s", 256, 50),
        Format("iq1_m", 256, 56),
        Format("iq2_xxs", 256, 66),
        Format("iq2_xs", 256, 74),
        Format("iq2_s", 256, 82),
        Format("iq3_xxs", 256, 98),
        Format("iq3_s", 256, 110),
        Format("tq1_0", 256, 54),
        Format("tq2_0", 256, 66),
    )
}


def find_format(value: object) -> Format | None:
    """The format of this name, or of this member of gguf's GGMLQuantizationType."""
    name = getattr(value, "name", value)
    return FORMATS.get(name.strip().lower()) if isinstance(name, str) else None


def parse_format(value: object, argument: str) -> Format:
    found = find_format(value)
    if found is None:
        error = BadValueError if isinstance(getattr(value, "name", value), str) else BadTypeError
        raise error(must_be(argument, one_of(FORMATS), value))
    return found


@functools.cache
def codebook_words(format: str) -> tuple[int, ...]:
    """As device/kernels/codebook_formats.cuh reads them."""
    decoder = getattr(optional_import("gguf", f"decoding {format}", "gguf").quants, format.upper())
    decoder.init_grid()
    levels = decoder.grid.reshape(decoder.grid_shape)
    # In the largest codebook two levels share a byte, so that the cache holds more of it.
    entries = 8 * (levels[:, :4] + 1) + 32 * (levels[:, 4:] + 1) if format.startswith("iq1") else levels + 64
    return tuple(entries.astype(np.uint8).view("<u4").ravel().tolist())
