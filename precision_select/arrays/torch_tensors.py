"""PyTorch's tensors, streams and memory."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ..dtypes import BF16, I32, DType, parse_dtype
from ..errors import BadTypeError, BadValueError, HiddenValuesError, UnavailableError
from ..specs import Shape, dense_strides
from . import torch_internals as internals
from .base import Described, Layout, Library, Result, Scratch, Signature, SignatureKey

PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
MEMORY_ERRORS = MemoryError, torch.OutOfMemoryError
_WIDEST_ELEMENT = 16
_MASKS_AND_PIVOTS: dict[Any, DType] = {torch.bool: np.dtype(bool), torch.int32: I32}


def out_refused() -> BadValueError:
    return BadValueError(
        "out must be left out where gradients are recorded, and cannot be a conjugate view; "
        "use the returned tensor, or torch.no_grad()"
    )


def _records_gradients(arrays: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in arrays)


def _require_dense(array: Any) -> None:
    if array.layout is not torch.strided or array.is_nested:
        got = "a nested one" if array.is_nested else array.layout
        raise BadTypeError(f"a tensor must be dense, on the CPU or CUDA; got {got}")


def _require_own_values(array: Any, address: int) -> None:
    _require_dense(array)
    if array.is_neg() or array.is_conj():
        raise HiddenValuesError("a conjugate or negated view must be resolved first")
    is_empty = array.numel() == 0 and not (internals.is_fake(array) or internals.is_wrapper(array))
    if not is_empty and address in (0, array.storage_offset() * array.itemsize):
        raise _without_memory(array)


def _without_memory(array: Any) -> HiddenValuesError:
    return HiddenValuesError(
        f"a tensor must have memory of its own; got a {type(array).__name__} on {array.device} without any"
    )


def _refuse(array: Any) -> Described:
    _require_dense(array)
    raise _without_memory(array)


def _refuse_tracing() -> None:
    if internals.is_traced():
        raise UnavailableError(
            "only matmul, gemm and linear can be traced, as a trace would keep the example's values for anything "
            "else; prepare, index or dequantize a weight before tracing"
        )


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def placement(array: Any) -> tuple[Any, int]:
    """A real tensor's strides and alignment, or False if its values are hidden. Then its address."""
    try:
        address = array.data_ptr()
    except RuntimeError:
        return False, 0
    is_hidden = address <= _WIDEST_ELEMENT * array.storage_offset() or array.is_neg() or array.is_conj()
    return not is_hidden and (array.stride(), address & 15), address


def without_autocast(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """For the device that this tensor is on."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


class _TorchLibrary(Library):
    name = "PyTorch"

    def describe(self, array: Any) -> Described:
        try:
            address = array.data_ptr()
            key = self, array.shape, array.stride(), array.dtype, address & 15, array.device, False
        except RuntimeError:
            _require_dense(array)
            raise _without_memory(array) from None
        # Without memory, a view's address is just its offset.
        if address <= _WIDEST_ELEMENT * array.storage_offset() or array.is_neg() or array.is_conj():
            _require_own_values(array, address)
        return key, address

    def describer_for(self, array: Any) -> Callable[[Any], Described]:
        # Some wrappers answer `data_ptr` with that of what they wrap.
        return _refuse if internals.is_wrapper(array) else self.describe

    def shape(self, array: Any) -> Shape:
        _require_dense(array)
        return tuple(map(internals.likely_size, array.shape))

    def outline(self, array: Any) -> SignatureKey:
        _require_dense(array)
        return self.outline_like(array, array.shape)

    def outline_like(self, array: Any, shape: Shape) -> SignatureKey:
        shape = tuple(map(internals.likely_size, shape))
        return self, shape, dense_strides(shape, 1), array.dtype, 0, array.device, False

    def parse(self, key: SignatureKey) -> Signature:
        _, shape, strides, dtype, misalignment, device, detail = key
        if device.type not in ("cuda", "cpu", "meta"):
            raise BadTypeError(f"a tensor must be dense, on the CPU or CUDA; got one on {device}")
        strides = tuple([stride * dtype.itemsize for stride in strides])
        index = device.index if device.type == "cuda" else None
        return Signature(self, tuple(shape), strides, dtype, misalignment, index, detail)

    def signature(self, array: Any) -> Signature:
        _refuse_tracing()
        return self.parse(self.describer_for(array)(array)[0])

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_numpy(self, array: Any) -> Any:
        if array.dtype is torch.bfloat16:
            return self.to_numpy(array.detach().view(torch.int16)).view(BF16)
        # `numpy` forbids for good that a storage is resized, as FSDP does. The alias has a storage of its own.
        return torch.from_dlpack(array.detach()).numpy()

    def as_result(self, array: Any) -> Any:
        return self.from_numpy(array).clone()  # NumPy's memory cannot be resized

    def from_numpy(self, array: Any, device: int | None = None) -> Any:
        if array.dtype == BF16:
            return self.from_numpy(array.view(np.int16), device).view(torch.bfloat16)
        tensor = torch.from_numpy(np.require(array, requirements="C"))
        return tensor if device is None else tensor.cuda(device)

    def download(self, array: Any) -> Any:
        return self.to_numpy(array.cpu())

    def plain(self, array: Any) -> Any:
        _refuse_tracing()
        return array.detach().resolve_conj().resolve_neg()

    def is_writable(self, array: Any) -> bool:
        return True

    def written(self, array: Any) -> None:
        # Autograd must learn that a tensor which it may have saved has changed.
        torch.autograd.graph.increment_version(array)

    def strides(self, array: Any) -> Shape:
        return tuple(map(internals.likely_size, array.stride()))

    def has_values(self, arrays: Sequence[Any]) -> bool:
        return not (internals.is_intercepted() or any(internals.is_fake(x) or internals.is_wrapper(x) for x in arrays))

    def may_fold(self, arrays: Sequence[Any]) -> bool:
        if internals.is_intercepted() or _records_gradients(arrays):
            return False
        return all(type(x) in PLAIN_TENSORS and placement(x)[0] for x in arrays)

    def permuted(self, array: Any, order: Shape) -> Any:
        return array.permute(order)

    def summed(self, array: Any, axes: Shape, dtype: DType) -> Any:
        return array.sum(axes, dtype=torch_dtype(dtype))

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(torch_dtype(dtype))

    def assign(self, out: Any, values: Any) -> None:
        if _records_gradients((out, values)):
            raise out_refused()
        out.copy_(values)

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        strides = dense_strides(tuple([size or 1 for size in shape]), 1)
        return functools.partial(internals.empty_strided, tuple(shape), strides, torch_dtype(dtype))

    def empty(self, shape: Shape, dtype: DType, device: int) -> Any:
        _refuse_tracing()
        return torch.empty(shape, dtype=torch_dtype(dtype), device=device)

    def contiguous(self, array: Any) -> Any:
        usable = array.is_contiguous() and (array.data_ptr() % 16 == 0 or not array.is_cuda)
        return array if usable else array.clone(memory_format=torch.contiguous_format)

    def layout(self, array: Any) -> tuple[Layout, int]:
        offset = internals.likely_size(array.storage_offset()) % (16 // array.itemsize)
        wants = _records_gradients([array])
        dtype = _MASKS_AND_PIVOTS.get(array.dtype) or parse_dtype(array.dtype, "the dtype")
        start = placement(array)[1] if self.has_values([array]) else id(array)
        return Layout(self.shape(array), self.strides(array), dtype, offset, wants, array.is_conj()), start

    def laid_out(self, flat: Any, layout: Layout) -> Any:
        view = flat.as_strided(layout.shape, layout.strides, layout.offset)
        return (view.conj() if layout.is_conjugate else view).detach().requires_grad_(layout.requires_grad)

    def apart(self, work: Callable[[], Result], device: int) -> Result:
        casts = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")

        def quietly() -> Result:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.cuda.device(device))
                # A backward pass then runs on this thread, where it is known to be a timing.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                if casts:
                    stack.enter_context(torch.autocast("cuda", casts, cache_enabled=False))
                if internals.may_be_checkpointed():  # a checkpoint must not count what we save
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x))
                return work()

        if not (internals.is_intercepted() or internals.is_compiled()):
            return quietly()
        # A new thread has no tracers, transforms or modes. It is the last resort, as PyTorch keeps a further
        # workspace for that thread's cuBLAS.
        with ThreadPoolExecutor(1, "precision_select timing") as thread:
            return thread.submit(quietly).result()

    def pooled_bytes(self, device: int) -> int:
        try:
            return torch.cuda.memory_reserved(device)
        except RuntimeError:  # the program has plugged in an allocator of its own
            return 0

    def empty_pool(self) -> None:
        torch.cuda.empty_cache()

    def with_backward(self, forward: Callable[[], Any], arrays: Sequence[Any]) -> Callable[[], Any]:
        def both() -> Any:
            result = found[0] if isinstance(found := forward(), tuple) else found
            return torch.autograd.grad(result, wanting, result.detach(), allow_unused=True)

        return both if (wanting := [x for x in arrays if x.requires_grad]) else forward

    def stream(self, device: int) -> int:
        return internals.current_stream(device)

    def scratch(self, size: int, device: int, stream: int) -> Scratch:
        # During a capture PyTorch serves this from the graph's own pool.
        return internals.raw_memory(size, stream)


TORCH = _TorchLibrary()
