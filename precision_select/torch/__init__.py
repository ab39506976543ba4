"""PyTorch: the operator, its gradients, `convert` for a model's linear layers, and `from_gguf`."""

from . import operator  # noqa: F401  (an exported program can be loaded once it is registered)
from .gguf_models import from_gguf
from .models import _Linear, convert  # noqa: F401  (saved models name `_Linear` here)

__all__ = ["convert", "from_gguf"]
