"""The oldest array libraries that we work with. An older one may be imported: only using it with us is an error."""

import functools
import re
import sys

from .errors import UnavailableError

_OLDEST = {"torch": ("PyTorch", (2, 6)), "cupy": ("CuPy", (13, 0))}


def version_of(library: str) -> tuple[int, ...]:
    """The major and minor version of a library that has been imported. Empty if it does not say."""
    return parse_version(str(getattr(sys.modules.get(library), "__version__", "")))


@functools.cache
def parse_version(version: str) -> tuple[int, ...]:
    """Its major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def lack_of(library: str) -> str | None:
    """Why the imported library is too old, if it is."""
    (name, oldest), version = _OLDEST[library], version_of(library)
    if not version or version >= oldest:
        return None
    return f"precision_select needs {name} {oldest[0]}.{oldest[1]} or later; got {sys.modules[library].__version__}"


def require_version(library: str) -> None:
    if lack := lack_of(library):
        raise UnavailableError(lack)
