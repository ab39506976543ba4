"""The private names of PyTorch's compiler that we need. Importing it takes seconds, so they have their own module."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import _TorchDynamoContext
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

from ..policies.op_names import Site
from ..runtime.sites import BETWEEN

# What the tracer makes of `torch.utils.checkpoint.checkpoint`.
TRACED_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def _traced_frames() -> Iterator[Any]:
    """Innermost first."""
    frame = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame
        frame = frame.parent


def traced_site() -> Site:
    """As `calling_site`, for the code that is being compiled."""
    frames = list(_traced_frames())
    frame = next((f for f in frames if not f.f_globals.get("__name__", "").startswith(BETWEEN)), frames[-1])
    function = frame.f_code.co_name.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]
    return Site(f"{frame.f_globals.get('__name__', '')}.{function}:{frame.lineno}")


def traced_modules() -> Iterator[Any]:
    """As `running_modules`. The graph is bound to each one that is taken, or another layer could reuse it."""
    for frame in _traced_frames():
        variable = frame.symbolic_locals.get("self")
        if variable is None or "forward" not in frame.f_code.co_name:
            continue
        variable = variable.realize()
        if isinstance(module := getattr(variable, "value", None), torch.nn.Module):
            if variable.source is not None:
                install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            yield module


@torch.compiler.assume_constant_result
def switch_traced_mode(on: bool) -> None:
    """`with self:` for a mode's method that is being traced, in a subgraph, where that would be a side effect."""
    frame = next(_traced_frames())
    if on:
        frame.symbolic_torch_function_state.push_torch_function_mode(frame.symbolic_locals["self"])
    else:
        frame.symbolic_torch_function_state.pop_torch_function_mode()


def is_within_compiled_call() -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(sys._getframe()))


def around_compiled_calls(enter: Callable[[], Callable[[], object]]) -> Callable[[], None]:
    """Call `enter` before any compiled function, and what it returns afterwards. The result puts an end to that."""
    name = "enter_exit_hooks"

    class Hooks:
        """Those of a compiled function, which may still be adding to them."""

        def __init__(self, context: Any) -> None:
            self._own = vars(context)[name]
            self.append = self._own.append

        def __iter__(self) -> Iterator[Any]:
            return iter([*self._own, enter])

    setattr(_TorchDynamoContext, name, property(Hooks, lambda context, own: vars(context).update({name: own})))
    return lambda: delattr(_TorchDynamoContext, name)
