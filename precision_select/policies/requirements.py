"""Floors under the precision: those a call states and those built into operations."""

import math
from fnmatch import fnmatchcase
from numbers import Real
from typing import NamedTuple

from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..precisions import BY_ACCURACY, TRAITS, Precision
from .problem import Problem

# From weakest to strongest. `Traits.provides` says which of them a precision meets.
REQUIREMENTS = ("f32_accumulate", "f32", "f64")

BUILT_IN = {
    "attention_scores": "f32_accumulate",
    "attention_values": "f32_accumulate",
    "gradient": "f32_accumulate",
    "logits": "f32_accumulate",
    "lm_head": "f32_accumulate",
    "output": "f32_accumulate",
    "router": "f32",
    "mlp.gate": "f32",
    "ffn_gate_inp": "f32",
    "dft": "f32",
}


class Floor(NamedTuple):
    requirement: str
    origin: str  # completes "... because "

    def admits(self, precision: Precision) -> bool:
        return self.requirement in TRAITS[precision].provides

    @property
    def least(self) -> Precision:
        return next(filter(self.admits, BY_ACCURACY))


def strongest(*floors: Floor | None) -> Floor | None:
    return max(filter(None, floors), key=lambda floor: REQUIREMENTS.index(floor.requirement), default=None)


def operand_floor(problem: Problem) -> Floor | None:
    own = problem.own_precision
    return Floor(TRAITS[own].provides[-1], "float64 and complex operands keep their own precision") if own else None


def matches(pattern: str, op: str | None) -> bool:
    """Whether a glob matches the op's name or one of its dotted suffixes, a final `.weight` aside."""
    parts = (op or "").removesuffix(".weight").split(".")
    glob = pattern.removesuffix(".weight")
    return any(fnmatchcase(".".join(parts[start:]), glob) for start in range(len(parts)))


def built_in_floor(op: str | None) -> Floor | None:
    for pattern, requirement in BUILT_IN.items():
        if matches(pattern, op):
            return Floor(requirement, f"the operation {pattern} needs {requirement}")
    return None


def parse_requirement(value: object) -> Floor:
    if not isinstance(value, str):
        raise BadTypeError(must_be("require", one_of(REQUIREMENTS), value))
    if (name := value.strip().lower()) not in REQUIREMENTS:
        raise BadValueError(must_be("require", one_of(REQUIREMENTS), value))
    return Floor(name, f"the call requires {name}")


def parse_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadTypeError(must_be("tolerance", "a number", value))
    if not 0 < float(value) < math.inf:
        raise BadValueError(must_be("tolerance", "positive and finite", value))
    return float(value)
