"""Where a product goes first: tensors to PyTorch's front end, and all else straight to its route."""

import functools
from collections.abc import Callable
from typing import Any

from ..weights.weight import Weight
from .contracting import FORMS
from .lookup import look_up
from .settings import snapshot

# What imports a front end. Those stand above this package, so they are told to it.
LOADERS: dict[str, Callable[[], Any]] = {}


def multiply(operands: tuple[Any, ...], linear: bool, keywords: tuple[Any, ...]) -> Any:
    """alpha * a @ b + beta * c + bias, with b transposed if `linear`, from an Operands' and a Keywords' fields."""
    a = operands[0]
    if hasattr(a, "__torch_function__") or (
        type(a) is Weight and any(hasattr(other, "__torch_function__") for other in operands[1:5])
    ):
        import torch

        # A compiled call must not depend on whether an earlier one has filled a cache.
        step_in = LOADERS["compiled"]().multiply if torch.compiler.is_dynamo_compiling() else _eager()
        return step_in(operands, linear, keywords)
    prospect, slots, keywords = look_up(operands, linear, keywords, snapshot())
    return prospect.route.run(operands, slots, keywords)


def contract(form: str, arguments: tuple[Any, ...], out: Any, keywords: tuple[Any, ...]) -> Any:
    """`form` is "einsum" or "tensordot", and `arguments` are its positional ones."""
    if any(hasattr(x, "__torch_function__") for x in arguments[:2]):
        import torch

        if torch.compiler.is_dynamo_compiling():
            return LOADERS["compiled"]().contract(form, arguments, out, keywords)
    return FORMS[form](arguments, out, keywords, multiply)


@functools.cache
def _eager() -> Callable[..., Any]:
    return LOADERS["eager"]()
