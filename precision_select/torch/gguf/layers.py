"""Modules around a `Weight`, which PyTorch can move, copy and save, and accelerate can offload."""

from collections.abc import Callable
from typing import Any

import torch

from ... import api
from ...arrays.torch_internals import MovableModule
from ...specs import Shape
from ...weights.weight import Weight
from ..calls import weight_of

# The compiler cannot follow `weight[index]`.
_library = torch.library.Library("precision_select", "FRAGMENT")
_library.define("_rows(Tensor index, str weight) -> Tensor")
_library.impl("_rows", lambda index, handle: weight_of(handle)[index].float(), "CompositeExplicitAutograd")
_ROWS = torch.ops.precision_select._rows.default


@torch.library.register_fake(_ROWS, lib=_library)
def _shape_rule(index: Any, handle: str) -> Any:
    return index.new_empty((*index.shape, weight_of(handle).shape[1]), dtype=torch.float32)


class _FrozenParameter(torch.nn.Parameter):  # type: ignore[misc]
    """Bytes cannot have a gradient. Asking a whole model for gradients passes over them, where it would be an error."""

    def __new__(cls, data: Any, requires_grad: bool = False) -> "_FrozenParameter":
        return super().__new__(cls, data.detach(), False)

    requires_grad = property(lambda self: False, lambda self, value: None)

    def requires_grad_(self, requires_grad: bool = True) -> "_FrozenParameter":
        return self


class HeldWeight(MovableModule):
    """Layers that are tied share one, so that it is moved once. Its values keep their type whatever the model's is.

    accelerate offloads parameters, and brings them back while their module runs. So the data is a parameter, and a
    layer uses the weight by calling this module.
    """

    data: Any
    _layout: tuple[Any, ...]  # the arguments of `Weight` after the data
    like_results: Any  # an empty tensor that follows the model's type and device

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.register_buffer("like_results", torch.empty(0, dtype=torch.float32, device=weight._data.device), False)
        self._hold(weight)

    def _hold(self, weight: Weight) -> None:
        self._layout, self.data = tuple(weight._parts())[1:], _FrozenParameter(weight._data)
        self.data.as_weight = weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = state.pop("_weight", None)  # a release kept this, and had the data as a buffer
        super().__setstate__(state)
        data, layout = self.data, tuple(earlier._parts())[1:] if earlier else self._layout
        del self.data
        self._hold(Weight(data.detach(), *layout))

    @property
    def shape(self) -> Shape:
        return self._layout[0]

    @property
    def weight(self) -> Weight:
        """It is kept on the parameter, so that whoever replaces the parameter frees its memory."""
        data = self.data
        if not hasattr(data, "as_weight"):
            data.as_weight = Weight(data.detach(), *self._layout)
        return data.as_weight

    def forward(self, use: Callable[..., Any], *arguments: Any) -> Any:
        return use(self.weight, *arguments)

    def move(self, convert: Callable[[Any], Any]) -> None:
        like_results = convert(self.like_results)
        if (moved := self.weight.to(like_results.device)) is not self.weight:
            self._hold(moved)
        self.like_results = like_results

    def extra_repr(self) -> str:
        return f"{self.shape}, offloaded" if self.data.is_meta else repr(self.weight)


class KeepsBits(MovableModule):
    """Its own buffers hold the bits of float32 values as integers. They follow the model's device, not its type."""

    def move(self, convert: Callable[[Any], Any]) -> None:
        for child in self.children():
            child.move(convert)
        for name, bits in self.named_buffers(recurse=False):
            setattr(self, name, bits.to(convert(bits).device))


class WeightLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, held: HeldWeight) -> None:
        torch.nn.Module.__init__(self)  # and not `nn.Linear`'s, which would make a dense weight
        self.held = held

    @property
    def weight(self) -> Any:
        """A `Weight`. It also has the layer's `device` and `dtype`, from which PEFT takes those of an adapter."""
        held, like = self.held, self.held.like_results
        if held.data.is_meta:
            return torch.empty(held.shape, dtype=like.dtype, device="meta")
        vars(held.weight).update(device=held.data.device, dtype=like.dtype)
        return held.weight


class WeightLinear(WeightLayer, torch.nn.Linear):  # type: ignore[misc]
    def __init__(self, held: HeldWeight, bias: Any, op: str) -> None:
        super().__init__(held)
        self.out_features, self.in_features = held.shape
        self.op = op
        self.register_parameter("bias", bias)

    def forward(self, input: Any) -> Any:
        return self.held(_linear, input, self.bias, self.op)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, op={self.op!r}"


def _linear(weight: Weight, input: Any, bias: Any, op: str) -> Any:
    return api.linear(input, weight, bias, op=op, out_dtype=input.dtype)


class WeightEmbedding(WeightLayer):
    scale: float | None = None  # for a saved model that has none

    def __init__(self, held: HeldWeight, scale: float | None) -> None:
        super().__init__(held)
        (self.num_embeddings, self.embedding_dim), self.scale = held.shape, scale

    def forward(self, input: Any) -> Any:
        rows = self.held(_rows, input)
        return (rows if self.scale is None else rows * self.scale).to(self.held.like_results.dtype)


def _rows(weight: Weight, index: Any) -> Any:
    return _ROWS(index, weight._handle) if torch.compiler.is_compiling() else weight[index]
