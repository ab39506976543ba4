"""Weights whose overall factor is a tensor beside them, as NVFP4's is."""

import math
from dataclasses import replace

from .header import Unreadable
from .shards import Entries
from .tensors import TensorEntry


def _scale_names(entries: Entries) -> dict[str, str]:
    """For each such weight, the name of that tensor."""
    found = {}
    for name, entry in entries.items():
        if isinstance(entry, TensorEntry) and entry.is_weight:
            # Models use the name for other things too, but never beside an NVFP4 weight.
            is_certain = entry.type.name == "nvfp4"
            for scale in (f"{name.removesuffix('.weight')}.scale", f"{name}.scale"):
                if scale in entries and (is_certain or _factors(entry, entries[scale])):
                    found[name] = scale
    return found


def with_scales_applied(entries: Entries, path: str) -> Entries:
    """The scales themselves are left out, so that nobody applies them again."""
    scales, applied = _scale_names(entries), dict(entries)
    for name, scale in scales.items():
        entry = entries[name]
        assert isinstance(entry, TensorEntry)
        if factors := _factors(entry, entries[scale]):
            applied[name] = replace(entry, factors=factors)
            applied.pop(scale, None)
        else:
            applied[name] = Unreadable(f"{path}: to be applied, {scale!r} must hold one number, or one for each expert")
    return applied


def _factors(weight: TensorEntry, scale: TensorEntry | Unreadable) -> tuple[float, ...]:
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    if isinstance(scale, Unreadable) or scale.blocks or math.prod(scale.shape) not in (1, experts):
        return ()
    return tuple(map(float, scale.data.ravel()))
