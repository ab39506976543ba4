"""A model's linear layers, run through `ps.linear`."""

from typing import Any

import torch

from .. import api
from ..errors import BadTypeError, must_be


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    """Converts its weight on every call: no kept copy can notice a write through `weight.data`."""

    __module__ = __package__  # the name that saved models have
    op: str

    def forward(self, input: Any) -> Any:
        # The compiler cannot trace our launches, so it is told to run them as they are.
        linear = torch.compiler.disable(api.linear) if torch.compiler.is_compiling() else api.linear
        return linear(input, self.weight, self.bias, op=self.op)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, op={self.op!r}"


def convert(model: Any) -> Any:
    """Make each `nn.Linear` of the model run through `ps.linear`, with its path as `op`. Returns the model.

    The modules stay the same objects, with the same parameters and hooks. Subclasses of `nn.Linear` have
    ways of their own and are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadTypeError(must_be("model", "a torch.nn.Module", model))
    for path, module in model.named_modules():
        if type(module) in (torch.nn.Linear, _Linear):
            module.__class__ = _Linear
            module.op = path
    return model
