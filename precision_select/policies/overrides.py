"""The text of an override, such as `bf16,*attn.*=f32,solver.*=1e-6,require=f32_accumulate`."""

import functools
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..caches import KIB, cached
from ..errors import BadValueError, must_be
from ..precisions import TRAITS, Precision, parse_precision
from .op_names import Op, Patterns, readings
from .requirements import Floor, parse_requirement, parse_tolerance, strongest

ACCURATE, AUTO, CLASS, FASTEST = "accurate", "auto", "class", "fastest"

RuleSource: TypeAlias = Literal["context", "env"]

_DECIMAL_COMMA = re.compile(r"(?:^|[=,;])\s*([+-]?\d+,\d+(?:[eE][+-]?\d+)?)\s*(?=$|[,;])")


@dataclass(frozen=True)
class Rule:
    source: RuleSource
    label: str  # where the user wrote it
    pattern: str | None  # None for the bare value
    value: Precision | str | float  # or ACCURATE, AUTO or CLASS, or a tolerance
    forced: bool = False

    @property
    def is_coarse(self) -> bool:
        return isinstance(self.value, Precision) and TRAITS[self.value].is_coarse

    @property
    def tolerance(self) -> float | None:
        return self.value if isinstance(self.value, float) else None

    def __str__(self) -> str:
        scope = f" for {self.pattern}" if self.pattern else ""
        return f"{self.label} {'forces' if self.forced else 'asks for'} {self.value}{scope}"


@dataclass(frozen=True)
class Override:
    rules: tuple[Rule, ...]
    floor: Floor | None  # under every product

    @functools.cached_property
    def names_sites(self) -> bool:
        return any(":" in (rule.pattern or "") for rule in self.rules)

    @functools.cached_property
    def plain_patterns(self) -> list[str]:
        """Those without a colon, which match no site."""
        return [pattern for pattern in self._last_places if pattern and ":" not in pattern]

    @functools.cached_property
    def without_coarse(self) -> "Override":
        return Override(tuple(rule for rule in self.rules if not rule.is_coarse), self.floor)

    @functools.cached_property
    def _last_places(self) -> dict[str | None, int]:
        return {rule.pattern: place for place, rule in enumerate(self.rules)}

    @functools.cached_property
    def _patterns(self) -> Patterns:
        return Patterns(filter(None, self._last_places))

    def rule_for(self, op: Op) -> Rule | None:
        """A pattern for the op itself beats one that it inherits, and either beats the bare value."""
        places = self._last_places
        for name in readings(op):
            if found := [places[pattern] for pattern in self._patterns.matching(name)]:
                return self.rules[max(found)]
        return self.rules[places[None]] if None in places else None


def unquote(text: str) -> str:
    """A setting without the spaces, line ends and quotes that env files leave around it."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


@cached(4 * KIB)
def parse_override(text: str, source: RuleSource, label: str) -> Override:
    if found := _DECIMAL_COMMA.search(unquote(text)):
        meant = found[1].replace(",", ".")
        raise BadValueError(f"{found[1]!r} in {label} has a decimal comma, but a comma ends an entry; write {meant}")
    entries = [_parse_entry(entry.strip(), source, label) for entry in re.split("[,;]", unquote(text)) if entry.strip()]
    rules = tuple(entry for entry in entries if isinstance(entry, Rule))
    if len({rule for rule in rules if rule.pattern is None}) > 1:
        raise BadValueError(must_be(label, "one bare value at most, beside PATTERN=VALUE entries", text))
    return Override(rules, strongest(*(entry for entry in entries if isinstance(entry, Floor))))


def _parse_entry(entry: str, source: RuleSource, label: str) -> Rule | Floor:
    pattern, equals, value = (part.strip() for part in entry.rpartition("="))
    if equals and (not pattern or re.search(r"[=\s'\"]", pattern)):
        raise BadValueError(must_be(f"an entry of {label}", "VALUE or PATTERN=VALUE", entry))
    if pattern.lower() == "require":
        return parse_requirement(value, f"require in {label}", label)
    number = _number(value)
    if pattern.lower() == "tolerance":
        if number is None:
            raise BadValueError(must_be(f"tolerance in {label}", "a number, such as 1e-4", value))
        pattern = ""
    rule = functools.partial(Rule, source, label, pattern or None)
    if number is not None:
        return rule(parse_tolerance(number, f"a tolerance in {label}"))
    if forced := re.fullmatch(r"force\s*:(.*)", value, re.IGNORECASE):
        return rule(parse_precision(forced[1], f"the value after force: in {label}"), True)
    if value.lower() in (ACCURATE, AUTO, CLASS):
        return rule(value.lower())
    also = ("a tolerance such as 1e-4", ACCURATE, AUTO, CLASS, "force:PRECISION")
    return rule(parse_precision(value, f"each value in {label}", also))


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
