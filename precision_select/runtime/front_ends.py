"""Where a public call goes first: tensors to the package `torch`, and all else straight to its route."""

import functools
from collections.abc import Callable
from typing import Any

from ..weights.weight import Weight
from .einsum.calls import run_contraction
from .lookup import look_up
from .operands import Operands
from .settings.options import Keywords
from .settings.snapshots import snapshot

# Functions that import the code for tensors. It lies in a layer above this one, so the top package fills this in.
LOADERS: dict[str, Callable[[], Any]] = {}


def multiply(operands: Operands, keywords: Keywords) -> Any:
    a = operands.a  # tensors are told by an attribute that every version of PyTorch's compiler knows
    if hasattr(a, "is_cuda") or (type(a) is Weight and any(hasattr(other, "is_cuda") for other in operands.arrays)):
        import torch

        # A compiled call must not depend on whether an earlier one has filled a cache.
        of_tensors = LOADERS["compiled"]().multiply if torch.compiler.is_dynamo_compiling() else _eager()
        return of_tensors(operands, keywords)
    route, addresses, keywords = look_up(operands, keywords, snapshot())
    return route.run(operands, addresses, keywords.op)


def contract(form: str, arguments: tuple[Any, ...], out: Any, keywords: Keywords) -> Any:
    if any(hasattr(x, "is_cuda") for x in arguments[:2]):
        import torch

        if torch.compiler.is_dynamo_compiling():
            return LOADERS["compiled"]().contract(form, arguments, out, keywords)
    return run_contraction(form, arguments, out, keywords, multiply)


@functools.cache
def _eager() -> Callable[..., Any]:
    return LOADERS["eager"]()
