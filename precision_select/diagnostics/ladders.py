"""What each site of a program could be lowered to, and the override that says so."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..errors import BadValueError
from ..policies.accuracy import typical_error
from ..policies.op_names import Op, matches, readings
from ..policies.overrides import Rule
from ..policies.problem import Decision
from ..precisions import TRAITS, Precision
from ..runtime.recorders import Basis, Tally
from ..runtime.requests import chooser_for

# The rule for every product that a policy does not name. Float64 and complex operands keep their own under it.
OWN = Precision.F32_F32
_TOLERANCES = [10.0**-digits for digits in range(14, 1, -1)]
# A rung must be estimated this much faster than the site is, and this much more accurate than the one before.
_LEAST_GAIN, _LEAST_STEP = 1.1, 1.5


class _Rung(NamedTuple):
    time_us: float
    error: float
    value: Precision | float


def is_steered(tally: Tally) -> bool:
    """For a product that ran under OWN: whether an override of ours has a say in it."""
    basis = tally.kind.basis
    rule = basis and not basis.is_fixed and basis.options.code_rule
    return bool(tally.name and rule and rule.value is OWN)


def own_value(tallies: Sequence[Tally]) -> Precision:
    """Operands that have 16 bits already are multiplied as they are."""
    types = {name for tally in tallies for name in tally.kind.dtypes}
    plain = (p for p, traits in TRAITS.items() if traits.provides and traits.parts == 1)
    return next((p for p in plain if p.input_dtype.itemsize == 2 and types == {p.input_dtype.name}), OWN)


def ladder(tallies: Sequence[Tally]) -> list[Precision | float]:
    """The values worth a try, fastest first, and last the site's own."""
    own, bases = own_value(tallies), [basis for tally in tallies if (basis := tally.kind.basis)]
    if not all(tally.kind.decision and tally.kind.decision.gpu for tally in tallies):
        return [own]
    values: Sequence[Precision | float] = [
        p for p, traits in TRAITS.items() if traits.tensor_cores and not traits.is_modular
    ]
    if any(basis.problem.own_precision for basis in bases):
        values = _TOLERANCES
    elif any(basis.is_attention for basis in bases):
        values = [Precision.BF16_F32, Precision.F16_F32]
    start, kept = _rung(tallies, own), list[_Rung]()
    # Of numbers that lead to the same, the tightest comes first, and stays.
    for rung in sorted(filter(None, (_rung(tallies, value) for value in values)), key=lambda rung: rung[:2]):
        is_finer = not kept or _LEAST_STEP * rung.error < kept[-1].error
        if start and is_finer and _LEAST_GAIN * rung.time_us < start.time_us:
            kept.append(rung)
    return [*(rung.value for rung in kept), own]


def _rung(tallies: Sequence[Tally], value: Precision | float) -> _Rung | None:
    """None where the card lacks it, or nothing reaches it."""
    time_us = error = 0.0
    for tally in tallies:
        basis = tally.kind.basis
        assert basis is not None
        options = dataclasses.replace(basis.options, code_rule=Rule("context", "ps.tune", None, value))
        chooser = chooser_for(basis.problem, tally.kind.device, options)
        try:
            decision, warning = chooser.decide(basis.rows)
        except BadValueError:
            return None
        is_lifted = isinstance(value, Precision) and value is not OWN and decision.precision is not value
        if warning or is_lifted:
            return None
        time_us += tally.calls * estimated_us(basis, tally.kind.device, decision)
        error = max(error, typical_error(basis.problem, *decision._method))
    return _Rung(time_us, error, value)


def estimated_us(basis: Basis, device: int | None, decision: Decision) -> float:
    """For one call, by the cost model."""
    return chooser_for(basis.problem, device, basis.options).estimates.time_us(*decision._method, basis.rows)


def policy_text(values: Mapping[Op, Precision | float]) -> str:
    """A pattern also matches longer names and gradients, so those are named after it where they differ."""
    lowered = [_pattern(op) for op, value in values.items() if value is not OWN]

    def entries() -> Iterator[str]:
        yield "f32"
        for op in sorted(values, key=lambda op: str(op).count(".")):
            if values[op] is not OWN or any(matches(one, name) for name in readings(op) for one in lowered):
                yield f"{_pattern(op)}={values[op]:{'' if isinstance(values[op], Precision) else '.0e'}}"

    return ",".join(entries())


def _pattern(op: Op) -> str:
    """One that an override can hold, whatever is in the name."""
    pattern = "".join(char if char.isprintable() else "?" for char in glob.escape(str(op)))
    pattern = re.sub(r"""[\s,;=#'"]""", "?", pattern)
    return f"[{pattern[0]}]{pattern[1:]}" if pattern.lower() in ("require", "tolerance") else pattern
