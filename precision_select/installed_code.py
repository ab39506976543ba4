"""Telling installed code from the user's own. `run` loads this file before the package, so it imports none of that."""

import functools
import sysconfig
from pathlib import PurePath


@functools.cache
def is_installed(file: str) -> bool:
    path, own = PurePath(file), (sysconfig.get_path(name) for name in ("stdlib", "scripts"))
    is_in_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_package or file.startswith("<frozen ") or any(map(path.is_relative_to, own))
