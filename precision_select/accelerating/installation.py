"""Hooks are in place while any block is open, for each library that the program has imported or comes to import."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType

from .import_notices import ImportNotices
from .patches import Patches

_lock = threading.RLock()
# A fork waits for it. The child would otherwise get half of the hooks, and a lock that nobody will release.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Installation:
    def __init__(self, installers: Mapping[str, Callable[[Patches], None]]) -> None:
        """`installers` are by the name of the module that they wait for."""
        self._installers = installers
        self._installed: dict[str, Patches] = {}
        self._imported: dict[str, ModuleType] = {}
        self._holders: set[contextlib.ExitStack] = set()
        self._finder = ImportNotices(installers, self._install)

    def hold(self, held: contextlib.ExitStack) -> None:
        """Keep the hooks in place until `held` is closed. That also undoes a `hold` that was interrupted."""
        held.callback(self._release, held)
        with _lock:
            self._holders.add(held)
            if self._finder not in sys.meta_path:
                sys.meta_path.insert(0, self._finder)
        for name in self._installers:
            if (module := sys.modules.get(name)) is not None:
                if self._imported.get(name) is not module:  # this waits for another thread that is still importing it
                    self._imported[name] = importlib.import_module(name)
                self._install(name)

    def _release(self, held: contextlib.ExitStack) -> None:
        try:
            self._let_go(held)
        except KeyboardInterrupt:
            self._let_go(held)
            raise

    def _let_go(self, held: contextlib.ExitStack) -> None:
        with _lock:
            self._holders.discard(held)
            if not self._holders:
                # It is a new list, as an import on another thread would skip a finder if this one got shorter.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
                for name in reversed(list(self._installed)):
                    self._uninstall(name)

    def _install(self, name: str) -> None:
        with _lock:
            if self._holders and name not in self._installed:
                try:
                    self._installers[name](self._installed.setdefault(name, Patches()))
                except BaseException:
                    self._uninstall(name)
                    raise

    def _uninstall(self, name: str) -> None:
        if name in self._installed:
            self._installed[name].undo()
            del self._installed[name]
