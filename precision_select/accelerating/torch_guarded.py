"""As torch/guarded.py, for the names that products get: `naming`, and the `op` and `in_attention` of the caller."""

import sys
from typing import Any

from ..torch.callers import innermost
from .consents import NOWHERE, Origin, current_consent


def __getattr__(name: str) -> Any:
    if name not in ("naming", *Origin._fields):
        raise AttributeError(name)
    consent = current_consent()
    if consent is None or not consent.origins:
        return ""
    return consent.naming if name == "naming" else getattr(innermost(sys._getframe(), consent.origins) or NOWHERE, name)
