"""A model's own keys in a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

from ...errors import BadValueError, must_be

_REQUIRED: Any = object()


class Metadata(dict[str, Any]):
    """The keys that start with the architecture's name, without it."""

    def __init__(self, pairs: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        super().__init__({key.removeprefix(self._prefix): pairs[key] for key in pairs if key.startswith(self._prefix)})

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        """A positive number. Where there is a default, a zero stands for it too, as in llama.cpp."""
        value = self.get(key)
        if default is not _REQUIRED and value in (None, 0):
            return default
        if not (isinstance(value, int | float) and type(value) is not bool and 0 < value < math.inf):
            raise self.refusal(key, "one positive number")
        return value

    def allow_only(self, key: str, *values: object) -> None:
        if key in self and self[key] not in values:
            raise self.refusal(key, f"{values[0]} for transformers' model")

    def refusal(self, key: str, accepted: str) -> BadValueError:
        return BadValueError(must_be(f"its metadata {self._prefix}{key}", accepted, self.get(key)))
