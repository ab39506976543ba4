"""PyTorch's products, replaced. A `TorchFunctionMode` would see every call, and slow a small model by half."""

import torch

from ..arrays import torch_internals as internals
from . import torch_products as products
from .consents import Consent, current_consent
from .installation import Hooks
from .patches import Functions
from .torch_attention import attention
from .torch_replacements import Handler, Replacement

_METHODS_TOO = ("torch:{}", "torch:Tensor.{}")
_LAYERS = ("torch.nn.functional:{}", f"{internals.NN_FUNCTIONS}:{{}}")
# By where the originals are found.
HANDLERS: dict[str, Handler] = {
    **{place.format("linear"): products.linear for place in _LAYERS},
    **{place.format("scaled_dot_product_attention"): attention for place in _LAYERS},
    **{
        place.format(handler.__name__): handler
        for handler in (products.matmul, products.mm, products.bmm, products.addmm, products.baddbmm)
        for place in _METHODS_TOO
    },
    "torch:Tensor.__matmul__": products.matmul,
    "torch:linalg.matmul": products.matmul,
    internals.EINSUM: products.einsum,
    internals.GROUPED_MM: products.grouped_mm,
}


class _OutsideBlocks:
    """Whether attention and encoder layers may run as one native function, whose products we would not see."""

    def __bool__(self) -> bool:
        return not internals.has_function_mode() if torch.compiler.is_dynamo_compiling() else current_consent() is None


_OUTSIDE_BLOCKS = _OutsideBlocks()
_functions = Functions("torch", HANDLERS, Replacement)


def install() -> Hooks:
    Consent.backward_pass = staticmethod(internals.backward_pass)
    patches = _functions.replaced()
    if torch.backends.mha.get_fastpath_enabled():
        patches.put(*internals.FAST_PATH, _OUTSIDE_BLOCKS)
    return patches.undo
