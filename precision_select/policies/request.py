"""Everything that a decision rests on."""

from enum import StrEnum
from typing import NamedTuple

from ..hardware.gpu import Gpu
from ..hardware.rates import Rates
from ..precisions import Precision
from .defaults import lack
from .overrides import Rule
from .problem import Problem
from .requirements import Floor


class Baseline(StrEnum):
    """What a block gives a caught product where no override speaks. Each value says why."""

    CLASS = "class"  # a layer of the named model
    AUTOCAST = "autocast"  # the program has agreed to 16-bit inputs, but not to FP16 sums
    FAST = "fast"  # the class's choice too, and on a GeForce that lowers bfloat16 as well
    ACCURATE = "accurate"
    FP32 = "fp32"  # the program asks for FP32 in so many words, so not even a tolerance lowers it


class Request(NamedTuple):
    problem: Problem
    precision: Precision | None = None
    piece: int | None = None  # from an earlier decision
    certified: bool = False  # from that decision too
    accurate: bool = False  # the call asks for it
    baseline: Baseline | None = None  # None for a call of our own
    require: Floor | None = None
    built_in: Floor | None = None  # the op's
    imposed: Floor | None = None  # by an override, on every product
    tolerance: float | None = None
    fastest: bool = False  # the tolerance alone decides
    checked: bool = False  # the result will be measured, so `fastest` may start from typical errors
    prepared: Precision | None = None  # what the weight was converted for
    rule: Rule | None = None  # of the strongest override that has one for the op
    gpu: Gpu | None = None  # the card to decide for; None for the host
    real_gpu: Gpu | None = None  # the card that will run it
    measured: Rates | None = None
    any_shape: bool = False  # the shape is not known yet, or must not matter
    is_preparing: bool = False  # the decision is for a weight that is yet to be prepared
    skips_coarse: bool = False  # no tolerance leads to FP8 for this op

    @property
    def unforced_built_in(self) -> Floor | None:
        return None if self.rule and self.rule.forced else self.built_in

    def lack(self, precision: Precision) -> str | None:
        return lack(self.gpu, precision) or lack(self.real_gpu, precision)
