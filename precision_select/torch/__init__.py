"""PyTorch: the operator, its gradients, and `convert` for a model's linear layers."""

from . import operator  # noqa: F401  (an exported program can be loaded once it is registered)
from .models import _Linear, convert  # noqa: F401  (saved models name `_Linear` here)

__all__ = ["convert"]
