"""Putting replacements where a program finds a library's functions, and the originals back."""

import functools
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType, ModuleType
from typing import Any, TypeAlias

_INHERITED = object()


@functools.cache
def owner_of(place: str) -> tuple[Any, str]:
    """The object that has the function at a place such as "torch:Tensor.mm", and the attribute's name."""
    owner, name = re.split(r"[:.](?=\w+$)", place)
    return pkgutil.resolve_name(owner), name


class Replacement:
    """It compares and hashes as the original does, so libraries find it in their tables of functions."""

    def __init__(self, original: Callable[..., Any], place: str) -> None:
        self._original, self._place = original, place
        functools.update_wrapper(self, original, updated=())

    __call__: Callable[..., Any]

    @classmethod
    def of(cls, original: Callable[..., Any], place: str, function: Callable[..., Any]) -> "Replacement":
        """Each gets a class of its own, whose `__call__` is the function. That saves a call in between."""
        return type(cls.__name__, (cls,), {"__call__": staticmethod(function)})(original, place)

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


# An owner, its namespace, a name in that, what was there, and what we put there. It is a plain tuple to save CPU time,
# as each entry into a block makes some eighty changes.
Change: TypeAlias = tuple[Any, Mapping[str, Any], str, Any, Any]


def _change(owner: Any, name: str, replacement: Any) -> Change:
    return owner, vars(owner), name, vars(owner).get(name, _INHERITED), replacement


class Patches:
    """Changes to other libraries. Each is noted before it is made, and undoing it twice does no harm."""

    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._undoers: list[Callable[[], object]] = []

    def put(self, owner: Any, name: str, replacement: Any) -> None:
        self.make([_change(owner, name, replacement)])

    def make(self, changes: Sequence[Change]) -> None:
        self._changes += changes
        for owner, _, name, _, replacement in changes:
            setattr(owner, name, replacement)

    def on_undo(self, undoer: Callable[[], object]) -> None:
        self._undoers.append(undoer)

    def undo(self) -> None:
        """A function that someone else has replaced in the meantime is left as they made it."""
        for owner, namespace, name, original, replacement in reversed(self._changes):
            if namespace.get(name) is replacement:
                delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)
        self._changes.clear()
        while self._undoers:
            self._undoers[-1]()
            self._undoers.pop()


class Replacements:
    """They go where a library keeps its functions, and where `from torch import mm` has put them."""

    def __init__(self, library: str, places: Iterable[str], replace: Callable[[Any, str], Any]) -> None:
        """`replace` takes an original and its place, and makes its replacement, or None to leave it alone."""
        self._places, self._replace = places, replace
        # An original always gets the same replacement, as a program may keep it from one block to the next.
        self.made: dict[Any, Any] = {}
        self._skipped = (f"{library}.", f"{(__package__ or '').partition('.')[0]}.")
        # What the last block changed, and those replacements by their originals' ids. The next can do the same.
        self._changes: list[Change] = []
        self._by_id: dict[int, Any] = {}
        self._is_repeatable = False
        # Reading thousands of modules takes tens of milliseconds, so each is read once.
        self._read: set[str] = set()
        self._count = 0
        self._found: dict[tuple[str, str], ModuleType] = {}

    def put(self, patches: Patches) -> None:
        for _, namespace, name, original, _ in self._changes:
            if namespace.get(name, _INHERITED) is not original:
                self._is_repeatable = False
        if not self._is_repeatable:
            self._look_at_places()
        patches.make(self._changes)
        self._replace_aliases(patches)

    def _look_at_places(self) -> None:
        changes, by_id, is_repeatable = [], {}, True
        for place in self._places:
            owner, name = owner_of(place)
            if (original := getattr(owner, name, None)) is None:  # this version of the library does not have it
                continue
            if (replacement := self.of(original, place)) is None:  # it may be free again next time
                is_repeatable = False
            else:
                by_id[id(original)] = replacement
                changes.append(_change(owner, name, replacement))
        self._changes, self._by_id, self._is_repeatable = changes, by_id, is_repeatable

    def of(self, original: Any, place: str) -> Any:
        if original not in self.made:
            self.made[original] = self._replace(original, place)
        return self.made[original]

    def _replace_aliases(self, patches: Patches) -> None:
        count, by_id = len(sys.modules), self._by_id
        unread = set() if count == self._count else sys.modules.keys() - self._read
        for name in (*unread, "__main__"):
            module = sys.modules.get(name)
            # A module of another class may be a lazy one, which would load itself when it is looked at.
            if type(module) is ModuleType and not f"{name}.".startswith(self._skipped):
                names = vars(module).copy()
                if not by_id.keys().isdisjoint(map(id, names.values())):
                    self._found.update({(name, alias): module for alias, value in names.items() if id(value) in by_id})
        self._read |= unread
        self._count = count
        for (_, alias), module in self._found.items():
            if (replacement := by_id.get(id(vars(module).get(alias)))) is not None:
                patches.put(module, alias, replacement)
