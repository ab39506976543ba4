"""Where in the user's program a product was asked for."""

import sys

from ..policies.op_names import Site

# Autograd stands between our own frames where gradients are recorded.
_OWN = ((__package__ or "").partition(".")[0] + ".", "torch.autograd.")


def calling_site() -> Site:
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(_OWN) and frame.f_back:
        frame = frame.f_back
    line = frame.f_lineno
    # Only before Python 3.12 do these have frames, and a site should have one name in every version.
    while frame.f_code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>") and frame.f_back:
        frame = frame.f_back
    return Site(f"{module}.{frame.f_code.co_name}:{line}")
