"""As torch/guarded.py, for the names that products get: `naming`, and the `op` and `in_attention` of the caller."""

import sys
from typing import Any

from ..torch.callers import running_modules
from .consents import current_consent
from .torch_taking import Origin, origin_among


def __getattr__(name: str) -> Any:
    if name not in ("naming", *Origin._fields):
        raise AttributeError(name)
    consent = current_consent()
    if consent is None or not consent.paths:
        return ""
    return (
        consent.naming if name == "naming" else getattr(origin_among(running_modules(sys._getframe()), consent), name)
    )
