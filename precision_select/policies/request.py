"""Everything that a decision rests on."""

import functools
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from ..algorithms.method import Method
from ..algorithms.problem import Fp16Sums, Problem
from ..arrays.base import Library
from ..device.triton_compiler import triton_lack
from ..hardware.gpu import Gpu
from ..hardware.rates import Rates
from ..precisions import TRAITS, Precision
from .overrides import Rule
from .requirements import Floor, strongest
from .timings import Timings


class Baseline(StrEnum):
    """The mode that a block gives a caught product when no override applies."""

    CLASS = "class"  # a layer of the named model
    AUTOCAST = "autocast"  # the program has agreed to 16-bit inputs, but not to FP16 sums
    FAST = "fast"  # the class's choice too, and on a GeForce that lowers bfloat16 as well
    ACCURATE = "accurate"
    FP32 = "fp32"  # the program asks for FP32 in so many words, so not even a tolerance lowers it


@dataclass(frozen=True, eq=False, kw_only=True)
class Demands:
    """What a call, its op and the overrides ask of any product."""

    precision: Precision | None
    method: Method | None  # from an earlier decision
    shown_as: Precision | None  # the precision that that decision showed
    accurate: bool  # the call asks for it
    baseline: Baseline | None  # None for a call of our own
    require: Floor | None
    built_in: Floor | None  # the op's
    imposed: Floor | None  # by an override, on every product
    tolerance: float | None
    fastest: bool  # the tolerance alone decides
    check: bool  # the result will be measured, so `fastest` may start from typical errors
    skips_coarse: bool  # only a forced rule leads to FP8 for this op

    @functools.cached_property
    def demands(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Demands)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Situation(Demands):
    """The demands on one card, whatever the work is."""

    rule: Rule | None  # of the strongest override that has one for the op
    gpu: Gpu | None  # the card to decide for; None for the host
    real_gpu: Gpu | None  # the card that will run it
    measured: Rates | None
    timings: Timings | None  # None where the catalogue decides

    @property
    def stated_floor(self) -> Floor | None:
        """All but the operands' own. A forced rule removes the op's."""
        return strongest(self.require, self.imposed, self.unforced_built_in)

    @property
    def unforced_built_in(self) -> Floor | None:
        return None if self.rule and self.rule.forced else self.built_in

    def lack(self, precision: Precision) -> str | None:
        """Why it cannot run here, if it cannot. The host's imitation needs no Triton."""
        if (missing := self.cards_lack(precision)) or not (self.real_gpu and TRAITS[precision].needs_triton):
            return missing
        return triton_lack(self.real_gpu.compute_capability)

    def cards_lack(self, precision: Precision) -> str | None:
        return lack(self.gpu, precision) or lack(self.real_gpu, precision)


@dataclass(frozen=True, eq=False, kw_only=True)
class Request(Situation):
    """That, for one product."""

    problem: Problem
    prepared: Precision | None  # what the weight was converted for
    library: Library | None  # whose memory a new timing may use; None if only stored ones count
    names_backend: bool
    any_shape: bool  # the shape is not known yet, or must not matter
    is_preparing: bool  # the decision is for a weight that is yet to be prepared

    @property
    def fp16_sums(self) -> Fp16Sums:
        """A decision that is passed back names its method, and not only its precision."""
        is_named = not self.method and self.rule and self.rule.value is Precision.F16_F16
        if (
            is_named
            or self.names_backend
            or (self.precision is Precision.F16_F16 and (self.prepared or not self.method))
        ):
            return Fp16Sums.LONG
        if self.lack(Precision.SPLIT_TF32):  # that is the name of our other kernel with short sums
            return Fp16Sums.UNSAFE
        return Fp16Sums.EITHER if self.check and self.tolerance is not None else Fp16Sums.SHORT


def lack(gpu: Gpu | None, precision: Precision) -> str | None:
    """Why this card cannot run this precision, if it cannot."""
    if gpu is None:
        return None
    if gpu.compute_capability < (needed := TRAITS[precision].min_capability):
        has = ".".join(map(str, gpu.compute_capability))
        return f"{precision} needs compute capability {needed[0]}.{needed[1]}, and {gpu.name} has {has}"
    if TRAITS[precision].needs_tensor_cores and not gpu.tensor_cores:
        return f"{precision} needs tensor cores, and {gpu.name} has none"
    return None
