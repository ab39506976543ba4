"""Decisions for a shape, or for every weight of a GGUF file."""

import warnings
from typing import Any

from ..dtypes import F32
from ..errors import BadValueError
from ..runtime import lookup
from ..runtime.settings.options import Keywords
from ..specs import Spec
from ..text import printable
from ..weights.gguf.header import Unreadable
from ..weights.gguf.shards import read_model
from .json_data import decision_data
from .ways import described


def explain_product(m: int, n: int, k: int, a_type: Any, b_type: Any, keywords: Keywords) -> dict[str, Any]:
    a, b = Spec((m, k), a_type), Spec((k, n), b_type)
    return {"m": m, "n": n, "k": k, "a": a.dtype.name, "b": b.dtype.name, **described(a, b, keywords)}


def explain_model(path: str, tokens: int, activations: Any, keywords: Keywords) -> dict[str, Any]:
    """Each weight's name is its op. Only the file's header is read."""
    weights, unreadable = [], []
    for name, entry in read_model(path).entries.items():
        if isinstance(entry, Unreadable):
            unreadable.append(entry.because)
        elif entry.is_weight:
            n, k = entry.shape[-2:]
            operands = Spec((tokens, k), activations), Spec((k, n), entry.type if entry.has_whole_blocks else F32)
            try:
                decision = lookup.select(*operands, keywords._replace(op=name))
            except BadValueError as error:
                raise BadValueError(f"for tensor {name!r}: {error}") from error
            weights.append({"name": name, "type": entry.type.name, "shape": entry.shape, **decision_data(decision)})
    for because in unreadable:
        warnings.warn(printable(f"{because}; it is left out"), stacklevel=2)
    return {"path": path, "tokens": tokens, "weights": weights}
