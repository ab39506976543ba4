"""The text of an override, such as `bf16,*attn.*=f32`."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from ..errors import BadValueError, must_be
from ..precisions import Precision, parse_precision
from .requirements import matches

AUTO, CLASS = "auto", "class"


@dataclass(frozen=True)
class Rule:
    source: Literal["context", "env"]
    label: str  # where the user wrote it
    pattern: str | None  # None for the bare value
    value: Precision | str  # or AUTO, or CLASS
    forced: bool = False

    def __str__(self) -> str:
        scope = f" for {self.pattern}" if self.pattern else ""
        return f"{self.label} {'forces' if self.forced else 'asks for'} {self.value}{scope}"


@dataclass(frozen=True)
class Override:
    rules: tuple[Rule, ...]

    def rule_for(self, op: str | None) -> Rule | None:
        matching = [rule for rule in self.rules if rule.pattern is not None and matches(rule.pattern, op)]
        candidates = matching or [rule for rule in self.rules if rule.pattern is None]
        return candidates[-1] if candidates else None


def unquote(text: str) -> str:
    """A setting without the spaces, line ends and quotes that env files leave around it."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


@functools.lru_cache(maxsize=256)
def parse_override(text: str, source: Literal["context", "env"], label: str) -> Override:
    entries = [entry.strip() for entry in re.split("[,;]", unquote(text))]
    rules = tuple(_parse_rule(entry, source, label) for entry in entries if entry)
    if len({rule for rule in rules if rule.pattern is None}) > 1:
        raise BadValueError(must_be(label, "one bare value at most, beside PATTERN=VALUE entries", text))
    return Override(rules)


def _parse_rule(entry: str, source: Literal["context", "env"], label: str) -> Rule:
    pattern, equals, value = (part.strip() for part in entry.rpartition("="))
    if equals and (not pattern or re.search(r"[=\s'\"]", pattern)):
        raise BadValueError(must_be(f"an entry of {label}", "VALUE or PATTERN=VALUE", entry))
    if forced := re.fullmatch(r"force\s*:(.*)", value, re.IGNORECASE):
        return Rule(
            source, label, pattern or None, parse_precision(forced[1], f"the value after force: in {label}"), True
        )
    if value.lower() in (AUTO, CLASS):
        return Rule(source, label, pattern or None, value.lower())
    also = (AUTO, CLASS, "force:PRECISION")
    return Rule(source, label, pattern or None, parse_precision(value, f"each value in {label}", also))
