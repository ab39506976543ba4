"""Floors under the precision: those a call states and those built into operations."""

import math
from numbers import Real
from typing import NamedTuple

from ..algorithms.problem import Problem
from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..precisions import BY_ACCURACY, TRAITS, Precision
from .op_names import Op, matches, readings

# From weakest to strongest. `Traits.provides` says which of them a precision meets.
REQUIREMENTS = ("f32_accumulate", "f32", "f64")

# A pattern that starts with ^ is a whole name, as the same word inside a model names an ordinary layer.
_HEADS = (
    *("lm_head", "logits", "output", "lm_head.*", "lm_heads.*", "*_head", "embed_out", "predictions.decoder"),
    *("head.decoder", "pred_layer.proj", "vocab_projector", "lm_loss", "logits_dense"),
    *("^head", "^decoder", "^proj_out", "^output_projection"),
)
_ROUTERS = (
    *("router", "router.*", "*_router.*", "mlp.gate", "mlp.gate.*", "*moe.gate", "*moe.gate.*"),
    *("mixer.gate", "feed_forward.gate", "ffn.gate", "ffn_gate_inp"),
)
BUILT_IN = {
    **dict.fromkeys(("attention_scores", "attention_values", "gradient", *_HEADS), "f32_accumulate"),
    **dict.fromkeys((*_ROUTERS, "dft"), "f32"),
}


class Floor(NamedTuple):
    """The least accuracy that a product may have, and who asks for it."""

    requirement: str
    origin: str  # the words that follow "because" in a decision's reason

    def admits(self, precision: Precision) -> bool:
        return self.requirement in TRAITS[precision].provides

    @property
    def least(self) -> Precision:
        return next(filter(self.admits, BY_ACCURACY))

    @property
    def needs_fp32_inputs(self) -> bool:
        return not TRAITS[self.least].tensor_cores


def strongest(*floors: Floor | None) -> Floor | None:
    return max(filter(None, floors), key=lambda floor: REQUIREMENTS.index(floor.requirement), default=None)


def operand_floor(problem: Problem) -> Floor | None:
    own = problem.own_precision
    return Floor(TRAITS[own].provides[-1], "float64 and complex operands keep their own precision") if own else None


def built_in_floor(op: Op, component: str | None = None) -> Floor | None:
    """A pipeline's `component` is no part of the name here, which is read as in that model alone."""
    if component and isinstance(op, str):
        op = op.removeprefix(component).removeprefix(".")
    names = [name for name in readings(op) if isinstance(name, str)]
    return strongest(
        *(
            Floor(requirement, f"the operation {pattern.lstrip('^')} needs {requirement}")
            for name in names
            for pattern, requirement in BUILT_IN.items()
            if (name == pattern[1:] if pattern.startswith("^") else matches(pattern, name))
        )
    )


def parse_requirement(value: object, argument: str = "require", who: str = "the call") -> Floor:
    if not isinstance(value, str):
        raise BadTypeError(must_be(argument, one_of(REQUIREMENTS), value))
    if (name := value.strip().lower()) not in REQUIREMENTS:
        raise BadValueError(must_be(argument, one_of(REQUIREMENTS), value))
    return Floor(name, f"{who} requires {name}")


def parse_tolerance(value: object, argument: str = "tolerance") -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadTypeError(must_be(argument, "a number", value))
    if not 0 < float(value) < math.inf:
        raise BadValueError(must_be(argument, "positive and finite", value))
    return float(value)
