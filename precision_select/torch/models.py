"""A model's linear layers, run through `ps.linear`."""

import types
import warnings
from typing import Any

import torch

from .. import api
from ..errors import BadTypeError, must_be
from ..text import printable


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    """Converts its weight on every call: no kept copy can notice a write through `weight.data`."""

    __module__ = __package__  # the name that saved models have
    op: str

    def forward(self, input: Any) -> Any:
        return api.linear(input, self.weight, self.bias, op=self.op)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, op={self.op!r}"


def convert(model: Any) -> Any:
    """Make each `nn.Linear` of the model run through `ps.linear`, with its path as `op`. Returns the model.

    The modules stay the same objects, with the same parameters and hooks. Subclasses of `nn.Linear` are
    left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadTypeError(must_be("model", "a torch.nn.Module", model))
    layers = {path: module for path, module in model.named_modules() if type(module) in (torch.nn.Linear, _Linear)}
    for path, module in layers.items():
        module.__class__ = _Linear
        module.op = path
    for module in model.modules():
        _keep_from_skipping_layers(module)
    if missed := [path for path, module in layers.items() if not _rebind_forward(module)]:
        _warn(f"convert may not reach {len(missed)} layers whose forward has been replaced, such as {missed[0]!r}")
    elif not layers:
        _warn(f"convert found no plain nn.Linear in this {type(model).__name__}")
    return model


def _rebind_forward(module: Any) -> bool:
    """Hooks such as accelerate's keep the old bound method beside their wrapper. False if there is only a wrapper."""
    methods = {name: value.__func__ for name, value in vars(module).items() if getattr(value, "__self__", 0) is module}
    names = [name for name, function in methods.items() if function in (torch.nn.Linear.forward, _Linear.forward)]
    for name in names:
        setattr(module, name, types.MethodType(_Linear.forward, module))
    return bool(names) or "forward" not in vars(module)


def _keep_from_skipping_layers(module: Any) -> None:
    """In inference, PyTorch's encoders skip their layers for one native function, unless told otherwise here."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False


def _warn(message: str) -> None:
    warnings.warn(printable(f"{message}; ps.accelerate(model) catches products wherever they are"), stacklevel=3)
