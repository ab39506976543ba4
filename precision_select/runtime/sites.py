"""Where in the user's program a product was asked for."""

import sys

from ..policies.op_names import Site

# These parts of PyTorch stand between the program and us, or between our own frames.
_OF_PYTORCH = ("torch.autograd.", "torch.overrides", "torch.functional", "torch._ops", "torch._tensor", "torch.utils._")
BETWEEN = ((__package__ or "").partition(".")[0] + ".", *_OF_PYTORCH)


def calling_site() -> Site:
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(BETWEEN) and frame.f_back:
        frame = frame.f_back
    line = frame.f_lineno
    # Only before Python 3.12 do these have frames, and a site should have one name in every version.
    while frame.f_code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>") and frame.f_back:
        frame = frame.f_back
    return Site(f"{module}.{frame.f_code.co_name}:{line}")
