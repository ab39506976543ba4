"""What the path of a caught call has to know of PyTorch.

Its functions are replaced because a `TorchFunctionMode` would see every call, and slow a small model by half.
"""

import copyreg
import functools
import pkgutil
from collections.abc import Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import MEMORY_ERRORS, TORCH
from ...runtime.requests import warn_once
from ...torch import module_stack
from ...torch.module_stack import innermost
from ..active_blocks import ActiveBlock, current_block
from ..catching import Catcher, Function, catching
from ..factorizing import listed
from ..measuring import flattened
from ..patches import Patches, Replacement
from ..verdicts import Verdict
from . import attention, composites, factorizations, fp32_requests, products
from .checkpoints import JournalEntry, journaled
from .keys import key_of, layouts_of
from .origins import origin_of, origins_of, running_path
from .wrappers import around_wrapper, is_native

OPERATIONS = [*products.OPERATIONS, *composites.OPERATIONS, attention.OPERATION]
_CONVOLUTIONS = [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]
_LISTED = listed(f"torch.nn.functional:{name}" for name in _CONVOLUTIONS)
# By their places, the functions that this version of PyTorch has.
NATIVE = {place: own for operation in OPERATIONS for place in operation.places if (own := internals.native_at(place))}
_NAMELESS_TRACE = (
    "a product is being traced outside the model's modules, so no pattern or built-in floor can name it; "
    "torch.export needs strict=False for that, which is its default from PyTorch 2.8 on"
)


class _TorchCatcher(Catcher):
    key_of, layouts_of, origin = staticmethod(key_of), staticmethod(layouts_of), staticmethod(origin_of)
    may_be_checkpointed, journaled = staticmethod(internals.may_be_checkpointed), staticmethod(journaled)
    memory_errors = MEMORY_ERRORS

    def replacement(self, original: Function, place: str) -> Any:
        if not is_native(original):
            return around_wrapper(original, self.of_native(place)) if is_native(NATIVE.get(place)) else None
        function = internals.never_compiled(catching(original, self._operations[place], self))
        replacement = Replacement.of(original, place, function)
        internals.let_torchscript_see(replacement, original)
        return replacement

    def of_native(self, place: str) -> Function:
        """The replacement of PyTorch's own function, whatever another library has put in its place."""
        return self._replacements.of(NATIVE[place], place)

    def diversion(
        self, original: Function, block: ActiveBlock, frame: FrameType, given: Sequence[Any]
    ) -> Function | None:
        if internals.is_rewriting(frame, in_our_node=block.node is not None):
            return original
        if internals.may_be_differentiated_later() and block.origins and innermost(frame, block.origins) is None:
            warn_once(_NAMELESS_TRACE)
        # Modes and subclasses see a call first, as they do outside a block. Most then call the function again.
        if has_torch_function(given):
            return functools.partial(handle_torch_function, self._replacements.made[original], given)
        return None

    def withdraw(self, verdict: Verdict) -> bool:
        return not isinstance(verdict, JournalEntry) or verdict.withdraw()

    def is_tracing(self) -> bool:
        return internals.is_traced()

    def operands(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Sequence[Any], int | None]:
        tensors = [x for x in flattened((*arguments, *keywords.values())) if isinstance(x, torch.Tensor)]
        if not tensors or any(x.is_nested or internals.is_fake(x) for x in tensors):
            return (), None
        return tensors[:3], tensors[0].get_device() if tensors[0].is_cuda else None


class _OutsideBlocks:
    """True where attention and encoder layers may run as one native function, whose products we would not see."""

    def __bool__(self) -> bool:
        return internals.function_mode_count() == 0 if torch.compiler.is_dynamo_compiling() else current_block() is None


_OUTSIDE_BLOCKS = _OutsideBlocks()
catcher = _TorchCatcher("torch", TORCH, [*OPERATIONS, *factorizations.OPERATIONS, *_LISTED])


def _reduced(function: Any) -> Any:
    """Pickle finds a native function by its module and name, and refuses it while a replacement is there."""
    for place, own in NATIVE.items():
        if function is own and place.startswith(internals.NN_FUNCTIONS):
            return pkgutil.resolve_name, (place,)
    return function.__reduce__()


def install(patches: Patches, module: str) -> None:
    ActiveBlock.backward_pass = staticmethod(internals.backward_pass)
    ActiveBlock.origins_of = staticmethod(origins_of)
    module_stack.running_path = running_path
    if BuiltinFunctionType not in copyreg.dispatch_table:
        patches.on_undo(lambda: copyreg.dispatch_table.pop(BuiltinFunctionType, None))
        copyreg.pickle(BuiltinFunctionType, _reduced)
    catcher.install(patches)
    fp32_requests.install(patches)
    if torch.backends.mha.get_fastpath_enabled():
        patches.put(*internals.FAST_PATH, _OUTSIDE_BLOCKS)
