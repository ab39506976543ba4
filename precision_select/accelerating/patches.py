"""Putting replacements where a program finds a library's functions, and the originals back."""

import functools
import pkgutil
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_INHERITED = object()


@functools.cache
def owner_of(place: str) -> tuple[Any, str]:
    """For a place such as "torch:Tensor.mm"."""
    owner, name = re.split(r"[:.](?=\w+$)", place)
    return pkgutil.resolve_name(owner), name


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def put(self, owner: Any, name: str, replacement: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        """What someone else has replaced since stays theirs."""
        while self._made:
            owner, name, original, replacement = self._made.pop()
            if vars(owner).get(name) is not replacement:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class Aliases:
    """Where modules have bound a library's functions to names of their own, as `from torch import matmul` does."""

    def __init__(self, library: str) -> None:
        self._skipped = (f"{library}.", f"{(__package__ or '').partition('.')[0]}.")
        # Reading thousands of modules takes tens of milliseconds, so each is read once.
        self._read: set[str] = set()
        self._count = 0
        self._found: dict[tuple[str, str], ModuleType] = {}

    def replace(self, replacements: Mapping[int, Any], patches: Patches) -> None:
        """`replacements` are by their originals' ids."""
        unread = set() if len(sys.modules) == self._count else sys.modules.keys() - self._read
        self._count = len(sys.modules)
        self._read |= unread
        for name in (*unread, "__main__"):
            module = sys.modules.get(name)
            # A module of another class may be a lazy one, which would load itself when it is looked at.
            if type(module) is ModuleType and not f"{name}.".startswith(self._skipped):
                names = list(vars(module).items())
                self._found.update({(name, alias): module for alias, value in names if id(value) in replacements})
        for (_, alias), module in self._found.items():
            if (replacement := replacements.get(id(vars(module).get(alias)))) is not None:
                patches.put(module, alias, replacement)
