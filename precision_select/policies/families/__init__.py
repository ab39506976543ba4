"""The error and cost models of each family of precisions. Start with `base.py`, which says what a model answers."""

from ...precisions import TRAITS, Family, Precision
from ..problem import Decision, Problem
from .base import PrecisionModel
from .fp8 import Fp8Model
from .gemms import GemmModel, GuardedModel
from .residues import ResidueModel
from .tf32_parts import Tf32PartsModel

MODELS: dict[Family, type[PrecisionModel]] = {
    Family.PLAIN: GemmModel,
    Family.GUARDED: GuardedModel,
    Family.EIGHT_BITS: Fp8Model,
    Family.SPLIT: GuardedModel,
    Family.TF32_PARTS: Tf32PartsModel,
    Family.RESIDUES: ResidueModel,
}


def model_of(problem: Problem, precision: Precision) -> PrecisionModel:
    return MODELS[TRAITS[precision].family](problem, precision)


def moduli_of(decision: Decision) -> int | None:
    return decision._piece if MODELS[TRAITS[decision.precision].family].piece_counts_moduli else None
