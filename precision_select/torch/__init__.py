"""PyTorch: gradients, and `convert` for a model's linear layers."""

from .models import _Linear, convert  # noqa: F401  (saved models name `_Linear` here)

__all__ = ["convert"]
