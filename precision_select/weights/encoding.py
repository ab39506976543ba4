"""How a weight's values are stored."""

from dataclasses import dataclass

from ..dtypes import DType
from ..formats import Format
from ..precisions import Precision


@dataclass(frozen=True)
class Encoding:
    type: DType | Format  # what it counts as in decisions and promotion
    blocks: Format | None = None  # set if the array holds this format's bytes, not values
    prepared: Precision | None = None
    piece: int | None = None  # the `stored_number` of the method that it was prepared for
    scaled: bool = False  # each row has an exponent
    transposed: bool = False
    sketched: bool = False  # it keeps its original's products with the probes, to measure a tolerance against
    thawed: bool = False  # a prepared weight's values, for whatever precision a call decides on
    has_factor: bool = False  # which multiplies what is stored, and joins a product's alpha

    @property
    def is_in_bytes(self) -> bool:
        """Whether a GPU holds it as FP8, for which not every library has a type."""
        return self.prepared is not None and self.prepared.input_dtype.itemsize == 1

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.type, Format)
