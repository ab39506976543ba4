"""The private names of PyTorch that we need, apart from its compiler's. tests/test_torch_internals.py holds each."""

import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = TypeVar("Function", bound=Callable[..., Any])

_C = torch._C

has_storage: Callable[[Any], bool] = _C._has_storage
is_jit_traced: Callable[[], bool] = _C._is_tracing
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
has_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# Which backward pass is running on this thread; -1 for none.
backward_pass: Callable[[], int] = _C._current_graph_task_id
without_autocast: Callable[[], Any] = _C._DisableAutocast
without_subclasses: Callable[[], Any] = _C.DisableTorchFunctionSubclass
tangents_enabled: Callable[[bool], Any] = forward_ad._set_fwd_grad_enabled
dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack

# Unlike `autograd.Function`, it can serve as an operator's rule at one level of `torch.func`'s transforms.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level_functions: Callable[[], Any] = enable_single_level_autograd_function

# Its frames are where a module runs, and their `self` is the module.
MODULE_CALL = torch.nn.Module._call_impl.__code__

# Where functions that we replace are also found, or are found alone.
NN_FUNCTIONS, EINSUM, GROUPED_MM = "torch._C._nn", "torch:_VF.einsum", "torch:_grouped_mm"
FAST_PATH = torch.backends.mha, "_is_fastpath_enabled"
# They use products to describe or rewrite other operators.
_REWRITERS = ("torch._decomp", "torch._refs", "torch._meta_", "torch._inductor", "torch._dynamo", "torch._subclasses")

_dispatch_mode_count, _are_tangents_enabled = _C._len_torch_dispatch_stack, _C._is_fwd_grad_enabled
_saving_hooks = _C._autograd._top_saved_tensors_default_hooks
_compilation = torch._guards.CompileContext.try_get
_is_inference_mode = torch.is_inference_mode_enabled


# These two use `torch.empty`'s allocator, on the current device, without its parsing and dispatch.
empty_strided: Callable[[Any, Any, Any], Any] = _C._dynamo.guards._empty_strided_cuda


def raw_memory(size: int, stream: int) -> tuple[int, None, Callable[[], None]]:
    address = _C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    return address, None, functools.partial(_C._cuda_cudaCachingAllocator_raw_delete, address)


def current_stream(device: int) -> int:
    """Many times cheaper than `torch.cuda.current_stream`."""
    return _C._cuda_getCurrentRawStream(device)


def carries_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a tracer, transform or mode has to see each operator."""
    return bool(
        _dispatch_mode_count()
        or is_transformed()
        or forward_ad._current_level >= 0
        or is_jit_traced()
        or (has_function_mode() and _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch))
    )


def is_traced() -> bool:
    """Whether operators are being recorded, to be run on other values."""
    if not is_intercepted():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_jit_traced() or get_proxy_mode() is not None


def is_compiled() -> bool:
    """Whether the trace is `torch.compile`'s, which takes in the backward pass too if there will be one."""
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def may_be_differentiated_later() -> bool:
    """Whether operators are recorded without our autograd functions, so each needs the right gradient itself."""
    return is_traced() and not is_compiled()


def is_rewriting(caller: FrameType, in_our_node: bool) -> bool:
    """Whether a call is a tracer's own work, which must keep the meaning of what it works on."""
    if is_jit_traced() or caller.f_globals.get("__name__", "").startswith(_REWRITERS):
        return True
    return not in_our_node and _compilation() is not None and not torch.compiler.is_exporting()


def is_stand_in(tensor: Any) -> bool:
    """Whether it only stands for a tensor, while shapes are worked out."""
    return isinstance(tensor, FakeTensor | FunctionalTensor) or tensor.is_meta


def is_wrapper(tensor: Any) -> bool:
    """Whether its class gives each operator a meaning of its own, as DTensor's and torchao's do."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not is_plain and not isinstance(tensor, FakeTensor | FunctionalTensor)


def is_freed(tensor: Any) -> bool:
    """Whether its storage was resized to nothing."""
    if is_wrapper(tensor) or is_stand_in(tensor) or tensor._is_zerotensor() or not has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def is_sole_owner(tensor: Any) -> bool:
    """Whether this Python object is the only way to its memory: no view, alias, export or autograd node has it."""
    storage = tensor.untyped_storage()  # which is the second user, and can be resized only if PyTorch allocated it
    return tensor._use_count() == 1 and _C._storage_Use_Count(storage._cdata) == 2 and storage.resizable()


def set_tripwire(tensor: Any) -> bool:
    """Mark its memory as copied on write. With the copy gone at once, the first write just takes the mark away."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # memory that is shared with another process
        return False
    return True


def remove_tripwire(tensor: Any) -> bool:
    """Whether nothing has asked to write to its memory since, not even in C++."""
    is_intact = _C._is_cow_tensor(tensor)
    tensor.data_ptr()
    return is_intact


def likely_size(size: Any) -> int:
    """A size, or the example's for a symbolic one. The trace does not come to depend on it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node = size.node
    return node.hint if node.hint is not None else 1024


def run_below_autograd(operator: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


def may_be_checkpointed() -> bool:
    """Cheap. Checkpointing either hooks the saving of tensors, or runs inside an autograd function."""
    return not _is_inference_mode() and (_saving_hooks(True) is not None or not _are_tangents_enabled())


def checkpoints_of(frame: FrameType | None) -> Iterator[tuple[Any, str, FrameType | None]]:
    """Innermost first: what holds a function to be run again, its attribute, and the frame that asked for it."""
    asker = frame
    while frame is not None:
        code = frame.f_code
        if code.co_name == "checkpoint" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            generator = frame.f_locals.get("gen")
            if generator and generator.gi_frame and "new_frame" in (names := generator.gi_frame.f_locals):
                yield names["new_frame"], "recompute_fn", frame
        # DeepSpeed's, Megatron's and FairScale's functions follow PyTorch's in these names.
        elif code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals.get("ctx")
            if callable(getattr(context, "run_function", None)):
                yield context, "run_function", frame
        frame = frame.f_back
    # FSDP's composable checkpoint begins and ends in a module's hooks, so it has no frame.
    hooks = _saving_hooks(True)
    for cell in getattr(hooks and hooks[0], "__closure__", None) or ():
        if hasattr(cell.cell_contents, "recompute_fn"):
            yield cell.cell_contents, "recompute_fn", asker


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable` for calls from code that the compiler gave up on, but free, and with no import."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def let_torchscript_see(replacement: object, original: object) -> None:
    """As the operator that the original is."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)
