"""`guarded.settings`: the overrides and variables in force, as text.

The compiler takes it for a module's constant. It therefore reads it again before each run, and compiles anew if it
has changed.
"""

import functools
import json

from ..runtime.settings import Snapshot, snapshot
from .calls import plain_settings


@functools.lru_cache(maxsize=256)
def _text_of(settings: Snapshot) -> str:
    return json.dumps(plain_settings(settings))


def __getattr__(name: str) -> str:
    if name != "settings":
        raise AttributeError(name)
    return _text_of(snapshot())
