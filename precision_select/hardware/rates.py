"""How fast a card is: what the cost model reads and calibration measures."""

from dataclasses import dataclass

from ..precisions import TRAITS, Precision

# The penalty is a factor of 2 where it exists and 1 where not; this is halfway, as a ratio.
_PENALTY_THRESHOLD = 1.41


@dataclass(frozen=True)
class Rates:
    """Dense TFLOP/s of each precision (0 where the card lacks it), memory speed and launch cost.

    A field that is added needs a default, which stored calibrations that lack it then get.
    """

    f16_f16: float
    bf16_f32: float
    f16_f32: float
    tf32_f32: float
    f32_f32: float
    f64_f64: float
    bandwidth_gb_s: float
    launch_us: float = 7.5  # the host sets it; ours took from 6 to 9
    int8: float = 0
    f8_f32: float = 0

    def tflops(self, precision: Precision) -> float:
        """The rate of the GEMMs that this precision is made of."""
        return getattr(self, TRAITS[precision].rate)

    @property
    def has_slow_fp64(self) -> bool:
        return 8 * self.f64_f64 < self.f32_f32

    @property
    def f32_accumulate_penalty(self) -> bool:
        return self.f16_f16 > _PENALTY_THRESHOLD * self.f16_f32
