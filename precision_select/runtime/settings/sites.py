"""Where in the user's program a product was asked for."""

import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from ...caches import KIB, Cache
from ...installed_code import is_installed
from ...policies.op_names import Site

# A site is never in these modules, whose frames lie between the program and us.
_OF_PYTORCH = ("autograd.", "nn.", "overrides", "functional", "_ops", "_tensor", "utils._")
_OF_OTHERS = ("cupy.", "cupyx.", "opt_einsum.")
BETWEEN = ((__package__ or "").partition(".")[0] + ".", *(f"torch.{part}" for part in _OF_PYTORCH), *_OF_OTHERS)


class _Place(NamedTuple):
    site: Site | None  # None in code that only passes a product on
    is_installed: bool
    code: CodeType  # it is kept alive, so that no other code gets its id


# The keys are a code's id and an instruction in it. Hashing the code would take longer than a tiny product may.
_places = Cache(KIB // 2)


def calling_site(depth: int = 1) -> Site:
    """`depth` is the number of calling frames that are known to be ours, and need no look."""
    frame, found = sys._getframe(depth), None
    while True:
        place = _places[id(frame.f_code), frame.f_lasti] or _new_place(frame)
        if place.site and not place.is_installed:
            return place.site if found is None else Site(found.name, place.site.name)
        found = found or place.site
        if frame.f_back is None:
            return found or _site_of(frame)
        frame = frame.f_back


def site_among(lines: Iterable[tuple[str, str]]) -> Site:
    """The same for lines that a compiler is tracing, innermost first: each one's name and file."""
    named = list(lines)
    own = [(name, file) for name, file in named if not name.startswith(BETWEEN)] or named[-1:]
    caller = next((name for name, file in own if not is_installed(file)), None)
    return Site(own[0][0], None if caller == own[0][0] else caller)


def _new_place(frame: FrameType) -> _Place:
    code, is_between = frame.f_code, frame.f_globals.get("__name__", "").startswith(BETWEEN)
    place = _Place(None if is_between else _site_of(frame), is_installed(code.co_filename), code)
    _places[id(code), frame.f_lasti] = place
    return place


def _site_of(frame: FrameType) -> Site:
    module, line = frame.f_globals.get("__name__", ""), frame.f_lineno
    # Only before Python 3.12 do these have frames, and a site should have one name in every version.
    while frame.f_code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>") and frame.f_back:
        frame = frame.f_back
    # A spawned worker runs the script under another name.
    return Site(f"{'__main__' if module == '__mp_main__' else module}.{frame.f_code.co_name}:{line}")
