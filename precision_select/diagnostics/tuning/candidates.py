"""What each site of a program could be lowered to, and the override that says so."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...dtypes import BF16, F16, is_double
from ...errors import BadValueError
from ...policies.families import model_of
from ...policies.op_names import Op, Patterns, readings
from ...policies.overrides import Rule
from ...policies.problem import Decision
from ...precisions import TRAITS, Precision, native_precision
from ...runtime.recording.recorders import RecordedCall, Tally
from ...runtime.requests import chooser_for

# The rule for every product that a policy does not name. Float64 and complex operands keep their own under it.
OWN = Precision.F32_F32
_TOLERANCES = [10.0**-digits for digits in range(14, 1, -1)]
# A candidate must be estimated this much faster than the site is, and this much more accurate than the one before it.
_LEAST_GAIN, _LEAST_STEP = 1.1, 1.5


class _Candidate(NamedTuple):
    time_us: float
    error: float
    value: Precision | float


def is_steered(tally: Tally) -> bool:
    """Whether a policy can change this product, which has run under OWN. The call itself may prevent that."""
    call = tally.call
    rule = call.options and not call.is_fixed and call.options.code_rule
    return bool(tally.name and rule and rule.value is OWN)


def own_value(tallies: Sequence[Tally]) -> Precision:
    """Operands that have 16 bits already are multiplied as they are."""
    types = {name for tally in tallies for name in tally.call.dtypes}
    return next((native_precision(dtype) for dtype in (F16, BF16) if types == {dtype.name}), OWN)


def candidates(tallies: Sequence[Tally]) -> list[Precision | float]:
    """The values worth a try, fastest first, and last the site's own."""
    own, calls = own_value(tallies), [tally.call for tally in tallies]
    if not all(call.decision and call.decision.gpu for call in calls):
        return [own]
    values: Sequence[Precision | float] = [
        p for p, traits in TRAITS.items() if traits.tensor_cores and not is_double(traits.accumulate_dtype)
    ]
    if any(call.problem and call.problem.own_precision for call in calls):
        values = _TOLERANCES
    elif any(call.is_attention for call in calls):
        values = [Precision.BF16_F32, Precision.F16_F32]
    start, kept = _candidate(tallies, own), list[_Candidate]()
    # Where several tolerances lead to the same method, the tightest comes first, and is the one that is kept.
    for one in sorted(
        filter(None, (_candidate(tallies, value) for value in values)), key=lambda one: (one.time_us, one.error)
    ):
        is_finer = not kept or _LEAST_STEP * one.error < kept[-1].error
        if start and is_finer and _LEAST_GAIN * one.time_us < start.time_us:
            kept.append(one)
    return [*(one.value for one in kept), own]


def _candidate(tallies: Sequence[Tally], value: Precision | float) -> _Candidate | None:
    """None for a precision that the card lacks, or a tolerance that nothing reaches."""
    time_us = error = 0.0
    for tally in tallies:
        call = tally.call
        assert call.problem and call.options
        options = dataclasses.replace(call.options, code_rule=Rule("context", "ps.tune", None, value))
        chooser = chooser_for(call.problem, call.device, options)
        try:
            decision, warning = chooser.decide()
        except BadValueError:
            return None
        is_lifted = isinstance(value, Precision) and value is not OWN and decision.precision is not value
        if warning or is_lifted:
            return None
        time_us += tally.calls * estimated_us(call, decision)
        error = max(error, model_of(call.problem, decision.precision).typical_error(decision._piece))
    return _Candidate(time_us, error, value)


def estimated_us(call: RecordedCall, decision: Decision) -> float:
    """For one call, by the cost model."""
    assert call.problem and call.options
    return chooser_for(call.problem, call.device, call.options).estimates.time_us(decision._method, call.problem.m)


def policy_text(values: Mapping[Op, Precision | float]) -> str:
    """A pattern also matches longer names and gradients, so those are named after it where they differ."""
    lowered = Patterns(_pattern(op) for op, value in values.items() if value is not OWN)

    def entries() -> Iterator[str]:
        yield "f32"
        for op in sorted(values, key=lambda op: str(op).count(".")):
            if values[op] is not OWN or any(any(lowered.matching(name)) for name in readings(op)):
                yield f"{_pattern(op)}={values[op]:{'' if isinstance(values[op], Precision) else '.0e'}}"

    return ",".join(entries())


def _pattern(op: Op) -> str:
    """A pattern for the op that an override can hold, whatever characters its name has."""
    pattern = "".join(char if char.isprintable() else "?" for char in glob.escape(str(op)))
    pattern = re.sub(r"""[\s,;=#'"]""", "?", pattern)
    return f"[{pattern[0]}]{pattern[1:]}" if pattern.lower() in ("require", "tolerance") else pattern
