"""Where a program asks for FP32 in so many words: `autocast(enabled=False)`, or a matmul precision of "highest"."""

import functools
import sys
from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...runtime.saved_contexts import without_autocast
from ...torch.recomputation import notice_checkpoints
from ..active_blocks import ActiveBlock
from ..patches import Patches

_ALL_DEVICES = ("cpu", "cuda")
# These switch autocast off for purposes of their own.
_NOT_THE_PROGRAM = (
    "torch._",
    "torch.utils.checkpoint",
    "torch.distributed.",
    f"{(__package__ or '').partition('.')[0]}.",
)
_asked_for_highest = False  # within a block, where PyTorch cannot show it


def is_highest() -> bool:
    """`allow_tf32 = False` sets that precision too."""
    return _asked_for_highest or internals.fp32_precision() == "ieee"


def devices_in_fp32(block: ActiveBlock) -> tuple[str, ...]:
    if block.terms.asks_for_fp32 or is_highest():
        return _ALL_DEVICES
    return (entered := without_autocast.get()) and tuple(filter(None, entered))


def is_within_disabled_autocast() -> bool:
    """As far as PyTorch shows it, which is only that some autocast was entered and that none is on."""
    return internals.is_within_autocast() and not any(map(torch.is_autocast_enabled, _ALL_DEVICES))


@functools.cache
def _around_autocast(enter: Any, leave: Any) -> tuple[Any, Any]:
    @functools.wraps(enter)
    def entering(autocast: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and internals.is_switched_off(autocast):
            notice_checkpoints()
            is_own = not sys._getframe(1).f_globals.get("__name__", "").startswith(_NOT_THE_PROGRAM)
            without_autocast.set((*without_autocast.get(), autocast.device if is_own else ""))
        return enter(autocast)

    @functools.wraps(leave)
    def leaving(autocast: Any, *exception: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and internals.is_switched_off(autocast):
            without_autocast.set(without_autocast.get()[:-1])
        return leave(autocast, *exception)

    return entering, leaving


def install(patches: Patches) -> None:
    entering, leaving = _around_autocast(torch.autocast.__enter__, torch.autocast.__exit__)
    patches.put(torch.autocast, "__enter__", entering)
    patches.put(torch.autocast, "__exit__", leaving)
    if not internals.SHOWS_HIGHEST:
        patches.put(torch, "set_float32_matmul_precision", _noting(torch.set_float32_matmul_precision))
        patches.on_undo(functools.partial(_note, False))


def _note(is_highest: bool) -> None:
    global _asked_for_highest
    _asked_for_highest = is_highest


def _noting(setter: Any) -> Any:
    @functools.wraps(setter)
    def noting(precision: str) -> None:
        setter(precision)
        _note(precision == "highest")

    return noting
