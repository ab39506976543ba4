"""The command `precision-select`. Start with `commands.py`; `running.py` is `run`, and `rendering.py` has text."""

from .commands import main

__all__ = ["main"]
