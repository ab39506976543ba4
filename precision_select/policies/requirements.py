"""Floors under the precision: those a call states and those built into operations."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real

from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..precisions import RANK, Precision

# Each requirement, with the least accurate precision that meets it.
REQUIREMENTS = {"f32_accumulate": Precision.BF16_F32, "f32": Precision.F32_F32, "f64": Precision.F64_F64}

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


@dataclass(frozen=True)
class Floor:
    least: Precision
    origin: str  # completes "... because "

    @property
    def requirement(self) -> str:
        return next(name for name, least in REQUIREMENTS.items() if least is self.least)

    def admits(self, precision: Precision) -> bool:
        return RANK[precision] >= RANK[self.least]


def matches(pattern: str, op: str | None) -> bool:
    """Whether a glob matches the op's name or one of its dotted suffixes, a final `.weight` aside."""
    parts = (op or "").removesuffix(".weight").split(".")
    glob = pattern.removesuffix(".weight")
    return any(fnmatchcase(".".join(parts[start:]), glob) for start in range(len(parts)))


def built_in_floor(op: str | None) -> Floor | None:
    for pattern, requirement in BUILT_IN.items():
        if matches(pattern, op):
            return Floor(REQUIREMENTS[requirement], f"the operation {pattern} needs {requirement}")
    return None


def parse_requirement(value: object) -> Floor:
    if not isinstance(value, str):
        raise BadTypeError(must_be("require", one_of(REQUIREMENTS), value))
    if (name := value.strip().lower()) not in REQUIREMENTS:
        raise BadValueError(must_be("require", one_of(REQUIREMENTS), value))
    return Floor(REQUIREMENTS[name], f"the call requires {name}")


def parse_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadTypeError(must_be("tolerance", "a number", value))
    if not 0 < float(value) < math.inf:
        raise BadValueError(must_be("tolerance", "positive and finite", value))
    return float(value)
