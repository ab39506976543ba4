"""GGUF's quantized formats, known here so that deciding needs no `gguf` package."""

from dataclasses import dataclass

from .errors import BadTypeError, BadValueError, must_be, one_of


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
