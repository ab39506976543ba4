"""Putting replacements where a program finds a library's functions, and the originals back."""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from types import MethodType, ModuleType
from typing import Any

_INHERITED = object()


@functools.cache
def owner_of(place: str) -> tuple[Any, str]:
    """For a place such as "torch:Tensor.mm"."""
    owner, name = re.split(r"[:.](?=\w+$)", place)
    return pkgutil.resolve_name(owner), name


@functools.cache
def accepts(handler: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether it knows this way of calling. All others are the original's."""
    try:
        inspect.signature(handler).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


class StandIn:
    """It passes for the original in the tables that libraries keep, and outside a block it is no other."""

    def __init__(self, original: Callable[..., Any], place: str) -> None:
        self._original, self._place = original, place
        functools.update_wrapper(self, original, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._place,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(self._original, "__get__")
        return MethodType(self, instance) if binds else self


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


class Functions:
    """A library's functions: where it keeps them, and where modules have bound them, as `from torch import mm` does."""

    def __init__(self, library: str, handlers: Mapping[str, Any], stand_in: Callable[[Any, Any, str], StandIn]) -> None:
        """`handlers` are by place. `stand_in` takes an original, its handler and its place."""
        self._handlers, self._stand_in = handlers, stand_in
        # Always the same one for an original, as a program may keep it.
        self._stand_ins: dict[Any, StandIn] = {}
        self._skipped = (f"{library}.", f"{(__package__ or '').partition('.')[0]}.")
        # Reading thousands of modules takes tens of milliseconds, so each is read once.
        self._read: set[str] = set()
        self._count = 0
        self._found: dict[tuple[str, str], ModuleType] = {}

    def replaced(self) -> Patches:
        patches, replacements = Patches(), {}
        for place, handler in self._handlers.items():
            owner, name = owner_of(place)
            original = getattr(owner, name)
            if (replacement := self._stand_ins.get(original)) is None:
                replacement = self._stand_ins[original] = self._stand_in(original, handler, place)
            replacements[id(original)] = replacement
            patches.put(owner, name, replacement)
        self._replace_aliases(replacements, patches)
        return patches

    def _replace_aliases(self, replacements: Mapping[int, Any], patches: Patches) -> None:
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
