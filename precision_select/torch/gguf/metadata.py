"""A model's own keys in a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

from ...errors import BadValueError, must_be

_REQUIRED: Any = object()


class Metadata(dict[str, Any]):
    """The keys that start with the architecture's name, without it. It notes which of them have been asked for."""

    def __init__(self, pairs: Mapping[str, Any], architecture: str) -> None:
        self._prefix, self._asked = f"{architecture}.", set[str]()
        super().__init__({key.removeprefix(self._prefix): pairs[key] for key in pairs if key.startswith(self._prefix)})

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def unasked(self) -> list[str]:
        return [key for key in self if key not in self._asked]

    def respell(self, other: str, key: str) -> None:
        """Read a key that another tool spells in its own way."""
        if (value := self.number(other, None)) is not None and self.setdefault(key, value) != value:
            raise self.refusal(other, f"{self[key]}, as {self._prefix}{key} is")

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        """A positive number. Where there is a default, a zero stands for it too, as in llama.cpp."""
        value = self.get(key)
        if default is not _REQUIRED and value in (None, 0):
            return default
        if not (isinstance(value, int | float) and type(value) is not bool and 0 < value < math.inf):
            raise self.refusal(key, "one positive number")
        return value

    def allow_only(self, key: str, *values: object) -> None:
        if self.get(key, values[0]) not in values:
            raise self.refusal(key, f"{values[0]} for transformers' model")

    def refusal(self, key: str, accepted: str) -> BadValueError:
        return BadValueError(must_be(f"its metadata {self._prefix}{key}", accepted, self.get(key)))
