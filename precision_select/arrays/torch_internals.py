"""Every private name of PyTorch that we use, grouped by the public feature that would replace it.

All that differs among its versions is here too. tests/arrays/test_torch_internals.py checks what these names mean, and
that no other module has any.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..versions import version_of

Function = TypeVar("Function", bound=Callable[..., Any])

_C = torch._C
# Before, its tracer cannot follow `guard_scalar`, and only the later stages can make a constant of a variable.
TRACES_GUARDS = version_of("torch") >= (2, 8)
# Whether `mm` can write FP32 from 16-bit inputs, in compiled code too.
WIDENS_MM = version_of("torch") >= (2, 10)

# --- Wanted: allocation and the current stream at C's speed.
# The public functions do the same, but would add a third to a small product's time (`python -m bench.host_time`).

# It takes a shape, strides and a type, and allocates on the current device.
empty_strided: Callable[[Any, Any, Any], Any] = _C._dynamo.guards._empty_strided_cuda


# Unlike a view, its result may be changed in place after an autograd function has returned it.
unsafe_view: Callable[[Any, Any], Any] = torch.ops.aten._unsafe_view.default


def raw_memory(size: int, stream: int) -> tuple[int, None, Callable[[], None]]:
    address = _C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    return address, None, functools.partial(_C._cuda_cudaCachingAllocator_raw_delete, address)


def current_stream(device: int) -> int:
    return _C._cuda_getCurrentRawStream(device)


# --- Wanted: a way to ask which modes, tracers and transforms are active.

is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
function_mode_count: Callable[[], int] = _C._len_torch_function_stack  # older compilers can trace only this one
dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
_dispatch_mode_count, is_jit_traced, _compilation = (
    _C._len_torch_dispatch_stack,
    _C._is_tracing,
    torch._guards.CompileContext.try_get,
)
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
# These modules use products to describe or rewrite other operators.
_REWRITERS = ("torch._decomp", "torch._refs", "torch._meta_", "torch._inductor", "torch._dynamo", "torch._subclasses")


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
    return (torch.compiler.is_compiling() or _compilation() is not None) and not _is_exporting()


def is_only_compiled() -> bool:
    """And nothing else has to see the operators, as a transform or forward mode would."""
    return is_compiled() and not (is_transformed() or carries_tangents())


def may_be_differentiated_later() -> bool:
    """Whether operators are recorded without our autograd functions, so each needs the right gradient itself."""
    return is_traced() and not is_compiled()


def is_rewriting(caller: FrameType, in_our_node: bool) -> bool:
    """Whether a call is a tracer's own work, which must keep the meaning of what it works on."""
    if caller.f_globals is globals():  # it is the wrapper that `never_compiled` may have made
        caller = caller.f_back or caller
    if is_jit_traced() or caller.f_globals.get("__name__", "").startswith(_REWRITERS):
        return True
    return not in_our_node and _compilation() is not None and not _is_exporting()


# --- Wanted: a way to ask what a program has said about FP32 and FP16.

# From 2.9 on, the old flag raises once a program has set the new one. That one shows an explicit "ieee" too.
SHOWS_HIGHEST = hasattr(_C, "_get_fp32_precision_getter")
fp32_precision: Callable[[], str] = (
    functools.partial(_C._get_fp32_precision_getter, "cuda", "matmul")
    if SHOWS_HIGHEST
    else lambda: "tf32" if _C._get_cublas_allow_tf32() else "none"
)


# The public attributes take ten times as long to read. Before 2.7 there is no flag for FP16 accumulation.
accumulates_in_fp16: Callable[[], bool] = getattr(_C, "_get_cublas_allow_fp16_accumulation", bool)
fp16_reductions: Callable[[], Any] = _C._get_cublas_allow_fp16_reduced_precision_reduction
bf16_reductions: Callable[[], Any] = _C._get_cublas_allow_bf16_reduced_precision_reduction
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def is_within_autocast() -> bool:
    """Enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def is_switched_off(autocast: Any) -> bool:
    return not autocast._enabled


# --- Wanted: a way to ask whether a tensor has values, and for a symbolic size's example.


def is_fake(tensor: Any) -> bool:
    """Whether it only stands for a tensor, while shapes are worked out."""
    return isinstance(tensor, FakeTensor | FunctionalTensor) or tensor.is_meta


def is_wrapper(tensor: Any) -> bool:
    """Whether its class gives each operator a meaning of its own, as DTensor's and torchao's do."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not is_plain and not isinstance(tensor, FakeTensor | FunctionalTensor)


def without_values(kind: type, shape: Any, like: Any) -> Any:
    """A tensor of a subclass with `__torch_dispatch__`, which has only a shape, a type and a device."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def is_freed(tensor: Any) -> bool:
    """Whether its storage was resized to nothing."""
    if is_wrapper(tensor) or is_fake(tensor) or tensor._is_zerotensor() or not _C._has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def parameter_behind(tensor: Any) -> Any:
    """The parameter that it is, or is a view of. None if there is none."""
    return next((x for x in (tensor, getattr(tensor, "_base", None)) if isinstance(x, torch.nn.Parameter)), None)


def likely_size(size: Any) -> int:
    """A size, or the example's for a symbolic one. The trace does not come to depend on it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node = size.node
    return node.hint if node.hint is not None else 1024


# --- Wanted: a way to ask which kernel attention would get. `can_use_flash_attention` and its like ignore their order.


def has_fused_attention(*arguments: Any, **keywords: Any) -> bool:
    """It takes what `scaled_dot_product_attention` does."""
    return torch._fused_sdp_choice(*arguments, **keywords) != _C._SDPBackend.MATH.value


# --- Wanted: a forward-mode rule in `torch.library.custom_op`.

tangents_enabled: Callable[[bool], Any] = forward_ad._set_fwd_grad_enabled
# Unlike `autograd.Function`, it can serve as an operator's rule at one level of `torch.func`'s transforms.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level_functions: Callable[[], Any] = enable_single_level_autograd_function
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd


def run_below_autograd(operator: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    with below_autograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


# --- Wanted: a `needs_input_grad` that knows which gradients this backward pass was asked for.


def wanted_gradients(context: Any, inputs_are_tensors: tuple[bool, ...]) -> tuple[bool, ...]:
    """For each input of an autograd function. PyTorch's own operators skip the others' gradients too."""
    if _C._current_autograd_node() is not context:  # the program calls the node itself
        return context.needs_input_grad[: len(inputs_are_tensors)]
    nodes = iter(context.next_functions)
    return tuple(is_tensor and _is_reached(next(nodes)[0]) for is_tensor in inputs_are_tensors)


def _is_reached(node: Any) -> bool:
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf that `autograd.grad` was asked about
        return True


# --- Wanted: state of our own that follows a forward pass into its recomputation, as autocast's does.

# The number of the backward pass that is running on this thread, or -1.
backward_pass: Callable[[], int] = _C._current_graph_task_id
_is_inference_mode, _are_tangents_enabled = torch.is_inference_mode_enabled, _C._is_fwd_grad_enabled
# Before 2.8 the hooks cannot be seen, so they are assumed wherever gradients are recorded.
_top_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
_saving_hooks = _top_hooks or (lambda _: () if torch.is_grad_enabled() else None)
_CHECKPOINTING = ("checkpoint", "_checkpoint_impl")  # from 2.14 on, the second has the generator
_COMPOSABLE = "torch.distributed._composable.contract"


class Checkpoint(NamedTuple):
    holder: Any
    attribute: str  # of the holder, which has the function that will be run again
    frame: FrameType | None  # where the checkpoint was asked for

    @property
    def is_reentrant(self) -> bool:
        """Then the recomputation builds a graph of its own. Otherwise it refills what the forward pass saved."""
        return self.attribute == "run_function"

    def mark(self) -> Callable[[], None]:
        """Calling the result makes it forget the tensors that were saved in between. It must not be reentrant."""
        holder, count = self.holder, len(self.holder.weak_holders)

        def forget() -> None:
            del holder.weak_holders[count:], holder.x_metadatas[count:]

        return forget


def may_be_checkpointed() -> bool:
    """A cheap first test. Checkpointing either hooks the saving of tensors, or runs inside an autograd function."""
    return not _is_inference_mode() and (_saving_hooks(True) is not None or not _are_tangents_enabled())


def is_selectively_checkpointed() -> bool:
    """Whether a policy is choosing which operators' results to keep."""
    modes = dispatch_modes() if _dispatch_mode_count() else ()
    return any(kind.__module__ == "torch.utils.checkpoint" for mode in modes for kind in type(mode).__mro__)


def checkpoints_of(frame: FrameType | None, until: CodeType) -> Iterator[Checkpoint]:
    """Those that the frame is within, innermost first, up to a frame of this code. One may come twice."""
    asker = frame
    while frame is not None and frame.f_code is not until:
        code = frame.f_code
        if code.co_name in _CHECKPOINTING and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            generator = frame.f_locals.get("gen")
            if generator and generator.gi_frame and "new_frame" in (names := generator.gi_frame.f_locals):
                yield Checkpoint(names["new_frame"], "recompute_fn", frame)
        # DeepSpeed's, Megatron's and FairScale's functions follow PyTorch's in these names.
        elif code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals.get("ctx")
            if callable(getattr(context, "run_function", None)):
                yield Checkpoint(context, "run_function", frame)
        elif code is MODULE_CALL and not _top_hooks and _COMPOSABLE in sys.modules:  # in place of the search below
            for state in vars(frame.f_locals["self"]).get(sys.modules[_COMPOSABLE].STATE_KEY, {}).values():
                if (generator := getattr(state, "_ac_generator", None)) and generator.gi_frame:
                    yield Checkpoint(generator.gi_frame.f_locals["new_frame"], "recompute_fn", asker)
        frame = frame.f_back
    # FSDP's composable checkpoint begins and ends in a module's hooks, so it has no frame.
    hooks = _saving_hooks(True)
    for cell in getattr(hooks and hooks[0], "__closure__", None) or ():
        if hasattr(cell.cell_contents, "recompute_fn"):
            yield Checkpoint(cell.cell_contents, "recompute_fn", asker)


# --- Wanted: a way to ask which module is running, and a hook for `Module.to`.

# A module runs in a frame of this code, whose `self` is the module.
MODULE_CALL = torch.nn.Module._call_impl.__code__


def outline_of_modules(model: Any) -> tuple[Any, ...]:
    """Equal only while the same modules lie at the same paths. It is many times faster than `named_modules`."""
    modules, outline, seen = [model], list[Any](), set[int]()
    while modules:
        ids, tables = tuple(map(id, modules)), list(map(children_of, modules))
        children = list(chain.from_iterable(map(dict.values, tables)))
        outline += ids, tuple(map(id, map(type, modules))), tuple(map(tuple, tables)), tuple(map(id, children))
        seen.update(ids)
        modules = [child for child in children if child is not None and id(child) not in seen]
    return tuple(outline)


def children_of(module: Any) -> dict[str, Any]:
    """A module's own table of submodules. A scripted module has only a wrapper around it, and gives a copy."""
    return table if isinstance(table := module._modules, dict) else dict(table.items())


class MovableModule(torch.nn.Module):  # type: ignore[misc]
    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> "MovableModule":
        """`to`, `cuda`, `half` and the like give the subclass's `move` what they would do to each tensor."""
        self.move(fn)
        return self


# --- Wanted: a `TorchFunctionMode` that sees only the functions it names. We would then replace none.

# Functions that we replace are found in these places too, or only there.
NN_FUNCTIONS, EINSUM, GROUPED_MM = "torch._C._nn", "torch:_VF.einsum", "torch:_grouped_mm"
TENSORDOT, CDIST = "torch:_VF.tensordot", "torch:_VF.cdist"
FAST_PATH = torch.backends.mha, "_is_fastpath_enabled"


def native_at(place: str) -> Any:
    """The function that PyTorch itself puts at a place such as "torch:Tensor.mm". None if this version has none."""
    module, _, path = place.partition(":")
    owner, _, name = path.rpartition(".")
    if owner == "linalg":
        return getattr(_C._linalg, f"linalg_{name}", None)
    return getattr(
        _C._nn if module != "torch" else _C.TensorBase if owner == "Tensor" else _C._VariableFunctions, name, None
    )


def let_torchscript_see(replacement: object, original: object) -> None:
    """Make TorchScript compile the replacement to the operator that it has for the original."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)


def is_within_compiled_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        # It is the function that runs the hooks below.
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "cleanups" in frame.f_code.co_varnames:
            return True
        frame = frame.f_back
    return False


@functools.cache
def around_compiled_calls(enter: Callable[[], Callable[[], object]]) -> tuple[type, str, Any]:
    """The attribute to set, so that `enter` is called before any compiled function, and what it returns afterwards."""
    from torch._dynamo.eval_frame import _TorchDynamoContext

    name = "enter_exit_hooks"

    class Hooks:
        """A compiled function's own hooks, to which it may still add, followed by ours."""

        def __init__(self, context: Any) -> None:
            self._own = vars(context)[name]
            self.append = self._own.append

        def __iter__(self) -> Iterator[Any]:
            return iter([*self._own, enter])

    return _TorchDynamoContext, name, property(Hooks, lambda context, own: vars(context).update({name: own}))


def traced_checkpoint() -> Any:
    """What the compiler's tracer makes of `torch.utils.checkpoint.checkpoint`."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def switch_traced_mode(on: bool) -> None:
    """Enter or leave the mode whose method is being traced. In a subgraph, `with self:` is a forbidden side effect."""
    frame = next(_traced_frames())
    if on:
        frame.symbolic_torch_function_state.push_torch_function_mode(frame.symbolic_locals["self"])
    else:
        frame.symbolic_torch_function_state.pop_torch_function_mode()


# --- Wanted: `torch.compiler.disable` without importing the compiler, which takes seconds.


_CAN_SKIP_CALLEES = hasattr(_C._dynamo.eval_frame, "set_code_exec_strategy")
# What a function of `never_compiled` gives `sys._getframe` to get its caller.
CALLER_DEPTH = 1 if _CAN_SKIP_CALLEES else 2


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of the function, where it is called from code that the compiler has given up on."""
    frames = _C._dynamo.eval_frame
    if _CAN_SKIP_CALLEES:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
        return function

    # Before 2.7, only the function itself can be skipped, and not what it calls.
    def without_compiler(*arguments: Any, **keywords: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(without_compiler.__code__)
    return functools.update_wrapper(without_compiler, function)  # type: ignore[return-value]


# --- Wanted: a way to ask the compiler which line, and which module, it is tracing.


def traced_lines() -> Iterator[tuple[str, str]]:
    """Innermost first, each as "module.function:line" and with its file."""
    for frame in _traced_frames():
        function = frame.f_code.co_name.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]
        yield f"{frame.f_globals.get('__name__', '')}.{function}:{frame.lineno}", frame.f_code.co_filename


def traced_modules(ties: bool = True, running: Any = None) -> Iterator[Any]:
    """Innermost first. If it `ties`, the graph holds only for each one that is yielded, and not for another layer.

    The `running` module is not tied if it is what is compiled, nor are those within it.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard

    frames = list(_traced_frames())
    is_root = running is not None and frames[-1].f_locals.get("self") is running
    for frame in frames:
        variable = frame.symbolic_locals.get("self")
        if variable is None or "forward" not in frame.f_code.co_name:
            continue
        variable = variable.realize()
        if isinstance(module := getattr(variable, "value", None), torch.nn.Module):
            source = root = variable.source
            while hasattr(root, "base"):
                root = root.base
            is_within = is_root and getattr(root, "local_name", None) == "self" and module in running.modules()
            if ties and source is not None and not is_within:
                install_guard(source.make_guard(GuardBuilder.ID_MATCH))
            yield module


def traced_tensors(name: str) -> Iterator[Any]:
    """Stand-ins for the tensors in this variable of the innermost traced frame, which holds nested sequences."""
    pending = [next(_traced_frames()).symbolic_locals[name]]
    while pending:
        variable = pending.pop().realize()
        if isinstance(proxy := vars(variable).get("proxy"), torch.fx.Proxy):
            yield proxy.node.meta.get("example_value")
        elif isinstance(items := vars(variable).get("items"), list):
            pending += items


def _traced_frames() -> Iterator[Any]:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame
        frame = getattr(frame, "parent", None)
