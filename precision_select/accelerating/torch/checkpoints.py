"""A checkpoint's recomputation takes each caught call the way that its forward pass did.

We and PyTorch save different tensors for a gradient. Deciding again could give another answer: a flag may have been
set in between, a recording closed, or memory run short. So the recomputation follows the forward pass's journal.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...arrays import torch_internals as internals
from ...torch.recomputation import is_journaled, notice_checkpoints, replayed
from ..verdicts import PassedOn, Verdict

_AS_BEFORE = PassedOn("so it was in the forward pass")


class JournalEntry:
    """One caught call within checkpoints. If it is ours, calling the entry runs it."""

    def __init__(self, verdict: Verdict, innermost: internals.Checkpoint | None) -> None:
        """`innermost` is None in a recomputation."""
        self.verdict = verdict
        # It gets the verdict once that has run. A journal keeps only this, as the entry holds the checkpoint.
        self.ran: list[Verdict] = []
        self._forget_saved = innermost and innermost.mark()

    def __call__(self, call: Any) -> Any:
        assert not isinstance(self.verdict, PassedOn)
        token = is_journaled.set(True)
        try:
            result = self.verdict(call)
        finally:
            is_journaled.reset(token)
        if not isinstance(result, PassedOn):
            self.ran.append(self.verdict)
        return result

    def withdraw(self) -> bool:
        """After ours has failed halfway, whether PyTorch's own can still run in its place."""
        if not self._forget_saved or internals.is_selectively_checkpointed():  # its policy has counted our operators
            return False
        self._forget_saved()
        return True


def journaled(kind: Hashable, tensors: Sequence[Any], verdict: Verdict) -> Verdict:
    """The verdict to follow in place of this one. It is this one where no recomputation has to match the call."""
    checkpoints, to_come = notice_checkpoints(), replayed.get()
    if not (tensors and torch.is_grad_enabled()) or (not checkpoints and to_come is None):
        return verdict
    # A negligible call never comes here in the forward pass. So entries are matched by all that makes a call so.
    kind = kind, internals.is_any_autocast_enabled(), *[(x.shape, x.dtype, x.requires_grad) for x in tensors]
    if to_come is not None:
        ran = earlier.pop(0) if (earlier := to_come.get(kind)) else []
        verdict = ran[0] if ran else verdict if isinstance(verdict, PassedOn) else _AS_BEFORE
    entry = JournalEntry(verdict, checkpoints[0][0] if to_come is None else None)
    for _, journal in checkpoints:
        journal.setdefault(kind, []).append(entry.ran)
    return verdict if isinstance(verdict, PassedOn) else entry
