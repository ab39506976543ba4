"""Learning that a module has been imported. `trial` loads this file before the package, so it imports none of that."""

import _thread
import importlib.util
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportNotices:
    """A finder for `sys.meta_path`. Once one of these modules has been run, `announce` gets its name."""

    def __init__(self, names: Container[str], announce: Callable[[str], None]) -> None:
        self._names, self._announce = names, announce
        self._sought: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        search = _thread.get_ident(), name
        if name not in self._names or search in self._sought:
            return None
        self._sought.add(search)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought.remove(search)
        if spec and spec.loader:
            spec.loader = _Announcing(spec.loader, lambda: self._announce(name))  # type: ignore[assignment]
        return spec


class _Announcing:
    """A loader that says when its module has been run."""

    def __init__(self, loader: Any, announce: Callable[[], None]) -> None:
        self._loader, self._announce = loader, announce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._announce()
