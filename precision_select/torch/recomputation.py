"""Checkpointing runs a function again in the backward pass: on another thread, and perhaps after our blocks ended.

PyTorch carries autocast over, and has no way to add to what it carries. So the first product or block within a
checkpoint wraps the function that will be run again, in what was in force around it.

Unless a checkpoint is reentrant, its recomputation must also save the very tensors that the forward pass did, or they
reach the wrong gradients. So it has a journal, in which accelerating/torch/checkpoints.py notes who ran each call.
"""

import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeAlias

from ..arrays.torch_internals import Checkpoint, checkpoints_of, may_be_checkpointed
from ..runtime.saved_contexts import SavedContext, recomputations
from .module_stack import called_by, running_modules

# For each kind of call, an entry for each time that it was made.
Journal: TypeAlias = dict[Hashable, list[Any]]

# During a recomputation, the entries of its journal that are still to come.
replayed: ContextVar[Journal | None] = ContextVar("precision_select_replayed", default=None)
# A journaled call saves only its operands, as the recomputation may lack the memory for anything else.
is_journaled: ContextVar[bool] = ContextVar("precision_select_is_journaled", default=False)


class _Recomputation:
    def __init__(self, function: Callable[..., Any], context: SavedContext, frame: FrameType | None) -> None:
        self._function, self._context, self._modules = function, context, list(running_modules(frame))
        self.journal: Journal | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = replayed.set(None if self.journal is None else {call: x[:] for call, x in self.journal.items()})
        recomputations.append(self)
        try:
            with self._context.restored():
                return called_by(self._modules, self._function, *arguments, **keywords)
        finally:
            recomputations.remove(self)
            replayed.reset(token)


def notice_checkpoints() -> list[tuple[Checkpoint, Journal]]:
    """It returns those that are not reentrant, innermost first."""
    if not may_be_checkpointed():
        return []
    context, found = None, {}
    for checkpoint in checkpoints_of(sys._getframe(1), _Recomputation.__call__.__code__):
        holder, name, frame = checkpoint
        if not isinstance(function := getattr(holder, name), _Recomputation):
            context = context or SavedContext()
            setattr(holder, name, function := _Recomputation(function, context, frame))
            function.journal = None if checkpoint.is_reentrant else {}
        if function.journal is not None:
            # A caller that held its own frame would keep its tensors alive until the next collection of cycles.
            found[function] = checkpoint._replace(frame=None), function.journal
    return list(found.values())
