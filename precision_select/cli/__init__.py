"""The command `precision-select`."""

from .commands import main

__all__ = ["main"]
