"""The names of operations, and which patterns cover them."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

GRADIENT = "gradient"

# What PEFT's adapters, activation checkpointing, FSDP and torch.compile put into a module's path.
_WRAPPERS = re.compile(
    r"^base_model\.model(?=\.)|"
    r"(^|\.)(base_layer|modules_to_save\.[^.]+|original_module|_(checkpoint|fsdp)_wrapped_module|_orig_mod)(?=\.|$)"
)


class Site(NamedTuple):
    """The line of the program that asks for a product. It serves as the name of one that has no op."""

    name: str  # module.function:line
    caller: str | None = None  # if that lies in an installed package: the nearest line of the user's own program
    path: str | None = None  # of the running module, where `run` has found one

    def __str__(self) -> str:
        return self.name


Op: TypeAlias = str | Site | None


def gradient_of(op: Op) -> Op:
    if isinstance(op, Site):
        return Site(f"{op.name}.{GRADIENT}", *(part and f"{part}.{GRADIENT}" for part in op[1:]))
    return f"{op.removesuffix('.weight')}.{GRADIENT}" if op else GRADIENT


def is_gradient_or_attention(op: Op) -> bool:
    return str(op or "").rpartition(".")[2] in (GRADIENT, "attention", "attention_scores", "attention_values")


def readings(op: Op) -> list[Op]:
    """The op, and then those whose rules and floors it inherits: itself unwrapped, and what it is the gradient of."""
    if isinstance(op, Site):
        sites = [site for name in filter(None, (op.name, op.caller)) for site in (Site(name), *_as_imported(name))]
        # Patterns without a colon still see what they would with no site: the path, or an empty name.
        if not op.name.endswith(f".{GRADIENT}"):
            return [*sites, *(readings(op.path) if op.path else [None])]
        forward = Site._make(part and part.removesuffix(f".{GRADIENT}") for part in op)
        return [*sites, op.path or GRADIENT, *readings(forward)]
    name = (op or "").removesuffix(".weight")
    stem, _, last = name.rpartition(".")
    inherited: list[Op] = readings(stem) if stem and last == GRADIENT else []
    return [*dict.fromkeys([name, _WRAPPERS.sub("", name).lstrip("."), *inherited])]


def _as_imported(site: str) -> list[Site]:
    """A script's sites also have the names that they would in a module, so one policy serves both."""
    module, _, place = site.partition(".")
    main = sys.modules.get("__main__") if module == "__main__" else None
    # Python deletes `__file__` when the script's last line has run, before its threads and exit handlers end.
    script = getattr(main, "__file__", None) or getattr(getattr(main, "__loader__", None), "path", None)
    return [Site(".".join([*PurePath(script).with_suffix("").parts, place]))] if script else []


def matches(pattern: str, op: Op) -> bool:
    """Whether a glob matches the op's name or one of its dotted suffixes."""
    if isinstance(op, Site) and ":" not in pattern:
        return False
    parts = str(op or "").split(".")
    glob = pattern.removesuffix(".weight")
    return any(fnmatchcase(".".join(parts[start:]), glob) for start in range(len(parts)))


def spelling_for(pattern: str, site: Site) -> str | None:
    """For a pattern without a colon that names the module or package of a site: one that would match the site."""
    names = [name for name in (site.name, site.caller) if name and name.partition(".")[0] == pattern.partition(".")[0]]
    spellings = (f"{pattern}{end}" for end in (":*", ".*:*"))
    return next((spelling for spelling in spellings if any(fnmatchcase(name, spelling) for name in names)), None)


class Patterns:
    """Many patterns, filed so that a name is tried against few. `tune` may write one for each op of a model."""

    def __init__(self, patterns: Iterable[str]) -> None:
        literals = {pattern: _literal_parts(pattern) for pattern in patterns}
        counts = Counter(part for parts in literals.values() for part in parts)
        self._by_part: dict[str | None, list[str]] = {}
        for pattern, parts in literals.items():
            self._by_part.setdefault(min(parts, key=counts.__getitem__, default=None), []).append(pattern)

    def matching(self, op: Op) -> Iterator[str]:
        for part in {None, *str(op or "").split(".")}:
            yield from (pattern for pattern in self._by_part.get(part, ()) if matches(pattern, op))


def _literal_parts(pattern: str) -> list[str]:
    """Dotted parts that every matching name has. Brackets may hold a dot, so they and what follows do not count."""
    parts = re.sub(r"\[.*", "*", pattern.removesuffix(".weight")).split(".")
    return [part for part in parts if "*" not in part and "?" not in part]
