"""PyTorch's tensors, streams and memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..dtypes import BF16, DType
from ..errors import BadTypeError
from ..specs import Shape, dense_strides
from .base import Described, Library, Scratch, Signature

_STRIDED, _records_gradients = torch.strided, torch.is_grad_enabled


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


class _TorchLibrary(Library):
    name = "PyTorch"

    def describe(self, array: Any) -> Described:
        on_gpu = array.is_cuda
        if array.layout is not _STRIDED or array.is_nested or not (on_gpu or array.is_cpu):
            raise BadTypeError(f"a tensor must be dense, on the CPU or CUDA; got {array.layout} on {array.device}")
        steps_in = (array.requires_grad and _records_gradients()) or array.is_conj() or array.is_neg()
        if not on_gpu:
            return (self, array.shape, array.stride(), array.dtype, 0, None, steps_in), 0
        address = array.data_ptr()
        return (self, array.shape, array.stride(), array.dtype, address & 15, array.get_device(), steps_in), address

    def parse(self, fields: tuple[Any, ...]) -> Signature:
        _, shape, strides, dtype, *others = fields
        return Signature(self, tuple(shape), tuple([stride * dtype.itemsize for stride in strides]), dtype, *others)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_numpy(self, array: Any) -> Any:
        array = array.detach()
        return array.view(torch.int16).numpy().view(BF16) if array.dtype is torch.bfloat16 else array.numpy()

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        if array.dtype == BF16:
            return self.from_numpy(array.view(np.int16), device).view(torch.bfloat16)
        tensor = torch.from_numpy(array)
        return tensor if device is None else tensor.cuda(device)

    def download(self, array: Any) -> Any:
        return self.to_numpy(array.cpu())

    def plain(self, array: Any) -> Any:
        return array.detach().resolve_conj().resolve_neg()

    def is_writable(self, array: Any) -> bool:
        return True

    def written(self, array: Any) -> None:
        # Autograd must learn that a tensor which it may have saved has changed.
        torch.autograd.graph.increment_version(array)

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        # It parses its arguments faster than `torch.empty` does.
        strides = dense_strides(tuple([size or 1 for size in shape]), 1)
        return functools.partial(torch.empty_strided, shape, strides, dtype=_torch_dtype(dtype), device=device)

    def contiguous(self, array: Any) -> Any:
        usable = array.is_contiguous() and (array.data_ptr() % 16 == 0 or not array.is_cuda)
        return array if usable else array.clone(memory_format=torch.contiguous_format)

    def stream(self, device: int) -> int:
        # The public way builds a Stream, which takes a tenth of a small product's time.
        return torch._C._cuda_getCurrentRawStream(device)

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        # During a capture PyTorch serves this from the graph's own pool.
        memory = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=device)
        return memory.data_ptr(), memory, None


TORCH = _TorchLibrary()
