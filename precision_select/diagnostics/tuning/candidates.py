"""What each site of a program could be lowered to, and the override that says so."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...dtypes import is_double
from ...errors import BadValueError
from ...policies.attention import choose_for_attention
from ...policies.decisions import Decision
from ...policies.estimates import rates_in
from ...policies.op_names import Op, Patterns, readings
from ...policies.overrides import ACCURATE, Rule
from ...precisions import TRAITS, Precision
from ...runtime.recording.recorders import RecordedCall, Tally
from ...runtime.requests import chooser_for, situation_of
from ...runtime.settings.options import Options

# The rule for every product that a policy does not name.
OWN = ACCURATE
Value: TypeAlias = str | float  # that, a precision or a tolerance
_TOLERANCES = [10.0**-digits for digits in range(14, 1, -1)]
# A candidate must be estimated this much faster than the site is, and this much more accurate than the one before it.
_LEAST_GAIN, _LEAST_STEP = 1.1, 1.5


class _Candidate(NamedTuple):
    time_us: float
    error: float
    value: Value


def is_steered(tally: Tally) -> bool:
    """Whether a policy can change this product, which has run under OWN. The call itself may prevent that."""
    call = tally.call
    rule = call.options and not call.is_fixed and call.options.code_rule
    return bool(tally.name and rule and rule.value == OWN)


def candidates(tallies: Sequence[Tally]) -> list[Value]:
    """The values worth a try, fastest first, and last the site's own."""
    calls = [tally.call for tally in tallies]
    if not all(call.decision and call.decision.gpu for call in calls):
        return [OWN]
    values: Sequence[Value] = [
        p
        for p, traits in TRAITS.items()
        if not (traits.bounds_elements or traits.is_coarse or is_double(traits.accumulate_dtype))
    ]
    if any(call.problem and call.problem.own_precision for call in calls):
        values = _TOLERANCES
    elif any(call.attention for call in calls):
        values = [Precision.BF16_F32]
    start, kept = _candidate(tallies, OWN), list[_Candidate]()
    # Where several tolerances lead to the same method, the tightest comes first, and is the one that is kept.
    for one in sorted(
        filter(None, (_candidate(tallies, value) for value in values)), key=lambda one: (one.time_us, one.error)
    ):
        is_finer = not kept or _LEAST_STEP * one.error < kept[-1].error
        if start and is_finer and _LEAST_GAIN * one.time_us < start.time_us:
            kept.append(one)
    return [*(one.value for one in kept), OWN]


def coarse_candidate(tallies: Sequence[Tally], fastest: Value) -> Value | None:
    """FP8, if it should beat the fastest of the site's other values. Few sites bear it, so it is tried last."""
    if not all(x.call.decision and x.call.decision.gpu and not x.call.attention for x in tallies):
        return None
    own, other = (_candidate(tallies, value) for value in (Precision.F8_F32, fastest))
    return own.value if own and other and _LEAST_GAIN * own.time_us < other.time_us else None


def _candidate(tallies: Sequence[Tally], value: Value) -> _Candidate | None:
    """None for a precision that the card lacks, or a tolerance that nothing reaches."""
    time_us = error = 0.0
    for tally in tallies:
        call = tally.call
        assert call.options
        options = dataclasses.replace(call.options, code_rule=Rule("context", "ps.tune", None, value))
        try:
            decision, warning, own_error = _decided(call, options)
        except BadValueError:
            return None
        is_lifted = isinstance(value, Precision) and decision.precision is not value
        if warning or is_lifted:
            return None
        time_us += tally.calls * estimated_us(call, decision)
        error = max(error, own_error)
    return _Candidate(time_us, error, value)


def _decided(call: RecordedCall, options: Options) -> tuple[Decision, str | None, float]:
    """With any warning, and the typical error."""
    if call.problem:
        decision, warning = chooser_for(call.problem, call.device, options).decide()
        return decision, warning, decision._method.typical_error(call.problem)
    situation = situation_of(options, call.device)
    decision = choose_for_attention(situation, is_decoding=False).decision(situation)
    return decision, None, decision.expected_error


def estimated_us(call: RecordedCall, decision: Decision) -> float:
    """For one call, by the cost model."""
    assert call.options
    if call.attention:
        return call.attention.time_us(decision.precision, rates_in(situation_of(call.options, call.device)))
    assert call.problem
    return chooser_for(call.problem, call.device, call.options).estimates.time_us(decision._method, call.problem.m)


def policy_text(values: Mapping[Op, Value]) -> str:
    """A pattern also matches longer names and gradients, so those are named after it where they differ."""
    lowered = Patterns(_pattern(op) for op, value in values.items() if value != OWN)

    def entries() -> Iterator[str]:
        yield OWN
        for op in sorted(values, key=lambda op: str(op).count(".")):
            if values[op] != OWN or any(any(lowered.matching(name)) for name in readings(op)):
                yield f"{_pattern(op)}={values[op]:{'' if isinstance(values[op], str) else '.0e'}}"

    return ",".join(entries())


def _pattern(op: Op) -> str:
    """A pattern for the op that an override can hold, whatever characters its name has."""
    pattern = "".join(char if char.isprintable() else "?" for char in glob.escape(str(op)))
    pattern = re.sub(r"""[\s,;=#'"]""", "?", pattern)
    return f"[{pattern[0]}]{pattern[1:]}" if pattern.lower() in ("require", "tolerance") else pattern
