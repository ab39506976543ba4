"""The ways in which values leave PyTorch. Under imitation CPU tensors count as being on the GPU."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from ....accelerating.patches import Patches, Replacement
from ....arrays import torch_internals as internals
from ..records import Sample, sampled_places
from .watcher import SMALL, Watcher, key_of, sample_on_host

Function: TypeAlias = Callable[..., Any]

xp = torch
_frame = sys._getframe
_AS_NUMBERS = ("item", "__float__", "__int__", "__complex__")
_SHORT_LIST = 1024  # a longer one takes more time to read than the tensor that it came from
_IN_NUMPY = (torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64, torch.int32, torch.bool)


def is_watched(tensor: Any, watcher: Watcher) -> bool:
    return tensor.is_cuda or (watcher.is_imitated and tensor.is_cpu)


def sample(tensor: Any, count: int) -> Sample | None:
    """It gathers where the tensor lies, so that no large one is copied."""
    if internals.is_fake(tensor) or internals.is_wrapper(tensor) or internals.is_transformed() or tensor.is_nested:
        return None
    if (
        tensor.is_quantized
        or internals.is_freed(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return None
    tensor = tensor.detach().as_subclass(torch.Tensor)
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.is_cpu and tensor.dtype in _IN_NUMPY:
        return sample_on_host(tensor.numpy(force=True), count)
    places = torch.from_numpy(sampled_places(tensor.numel(), count)).to(tensor.device)
    try:
        values = tensor.take(places)
        values = values if values.dtype in _IN_NUMPY else values.to(torch.promote_types(values.dtype, torch.float32))
    except RuntimeError:  # PyTorch can do little with some types, such as FP8
        return None
    return Sample(tuple(tensor.shape), values.numpy(force=True))


def detached(tensor: Any) -> Any:
    return tensor.detach()


def counting(size: int, like: Any) -> Any:
    return torch.arange(size, dtype=torch.float64, device=like.device)


def cast(tensor: Any, dtype: Any) -> Any:
    return tensor.to(dtype)


def install(patches: Patches, module: str, watcher: Watcher) -> None:
    if module == "safetensors.torch":
        for name in ("save", "save_file"):
            patches.put(sys.modules[module], name, _saving(getattr(sys.modules[module], name), watcher))
    elif module == "torch":
        ways = {
            **dict.fromkeys(_AS_NUMBERS, _as_number),
            **dict.fromkeys(("tolist", "numpy", "cpu"), _as_array),
            **dict.fromkeys(("__repr__", "__reduce_ex__"), _as_a_whole),
        }
        if not watcher.is_imitated:  # there these could as well move a value to the device
            ways |= {"to": _moved, "type": _moved, "copy_": _copied, "__setitem__": _copied}
        for name, way in ways.items():
            original = getattr(torch.Tensor, name)
            function = internals.never_compiled(way(original, watcher))
            patches.put(torch.Tensor, name, functools.update_wrapper(function, original, updated=()))
        _disguise(patches, ways.keys() - _AS_NUMBERS)
    else:  # it is the compiler. Until now these were plain functions, which become methods faster.
        _disguise(patches, _AS_NUMBERS)


def _disguise(patches: Patches, names: Iterable[str]) -> None:
    """The compiler, and libraries with tables of functions, must take each for the original."""
    for name in names:
        function = vars(torch.Tensor)[name]
        patches.put(torch.Tensor, name, Replacement.of(function.__wrapped__, f"torch:Tensor.{name}", function))


def _as_number(original: Function, watcher: Watcher) -> Function:
    pools_at, is_imitated = watcher.pools_at, watcher.is_imitated

    def watched(self: Any) -> Any:
        value = original(self)
        if is_imitated or self.is_cuda:
            # A program may call this a million times, so the usual case of `Watcher.take` is written out.
            frame = _frame(internals.CALLER_DEPTH)
            if (pool := pools_at.get(key_of(frame))) and pool.count + 1 < pool.next_kept:
                pool.count += 1
                pool.last = value
            elif not internals.is_fake(self):
                watcher.take(frame, value, sample_on_host, True)
        return value

    return watched


def _as_array(original: Function, watcher: Watcher) -> Function:
    def watched(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        if is_watched(self, watcher):
            _take_copy(watcher, _frame(internals.CALLER_DEPTH), self, result)
        return result

    return watched


def _take_copy(watcher: Watcher, frame: Any, source: Any, copy: Any) -> None:
    if type(source) is not torch.Tensor and internals.is_fake(source):
        return
    is_list = type(copy) is list
    is_small = source.numel() <= (_SHORT_LIST if is_list else SMALL)
    if isinstance(copy, torch.Tensor):
        watcher.take(frame, copy.detach() if copy.requires_grad else copy, sample, is_small)
    elif is_small or not is_list:
        watcher.take(frame, copy, sample_on_host, is_small)
    else:
        watcher.take(frame, source, sample, False)


def _as_a_whole(original: Function, watcher: Watcher) -> Function:
    def watched(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_watched(self, watcher):
            watcher.take(_frame(internals.CALLER_DEPTH), self, sample, False, is_method=False)
        return original(self, *arguments, **keywords)

    return watched


def _moved(original: Function, watcher: Watcher) -> Function:
    def watched(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        if result is not self and self.is_cuda and getattr(result, "is_cpu", False):
            if keywords.get("non_blocking") or any(x is True for x in arguments):  # the copy is still under way
                watcher.take(_frame(internals.CALLER_DEPTH), self, sample, False)
            else:
                _take_copy(watcher, _frame(internals.CALLER_DEPTH), self, result)
        return result

    return watched


def _copied(original: Function, watcher: Watcher) -> Function:
    def watched(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        if self.is_cpu:
            sources = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
            if sources and sources[-1].is_cuda:
                watcher.take(_frame(internals.CALLER_DEPTH), sources[-1], sample, False)
        return result

    return watched


def _saving(original: Function, watcher: Watcher) -> Function:
    """safetensors reads a tensor's memory by its address."""

    @functools.wraps(original)
    def watched(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(tensors, *arguments, **keywords)
        for _, tensor in sorted(tensors.items(), key=lambda item: item[0]):
            if is_watched(tensor, watcher):
                watcher.take(_frame(1), tensor, sample, False, is_method=False)
        return result

    return watched
