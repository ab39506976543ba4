"""`f16_f16`: GEMMs whose sums are in FP16 too, which a GeForce runs twice as fast."""

from dataclasses import dataclass

from ...precisions import Precision
from ...rounding import Array
from ..plain.method import Gemms
from .imitation import accumulate_in_f16
from .planner import F16SumsPlanner


@dataclass(frozen=True)
class F16Sums(Gemms):
    precisions, planner = (Precision.F16_F16,), F16SumsPlanner

    def _accumulate(self, a: Array, b: Array) -> Array:
        return accumulate_in_f16(a, b)
