"""All that a product takes from the scopes around it, saved for code that is run again later or on another thread."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from .checking import needed_methods
from .recording.recorders import is_recorded
from .settings.scopes import Stack, stack_variable
from .settings.snapshots import Snapshot, put_in_force, restored, snapshot

# The blocks of `accelerate` that this thread or task is in.
blocks = stack_variable("precision_select_blocks")
# For each `autocast(enabled=False)` that it has entered within them, the kind of device.
without_autocast: ContextVar[tuple[str, ...]] = ContextVar("precision_select_without_autocast", default=())
# During a recomputation, whether its forward pass was recorded. Compiled code has another graph for that.
was_recorded: ContextVar[bool | None] = ContextVar("precision_select_was_recorded", default=None)
# The recomputations that are running, on any thread.
recomputations: list[object] = []


def counts_as_recorded() -> bool:
    return is_recorded() if (earlier := was_recorded.get()) is None else earlier


@contextlib.contextmanager
def outside_blocks() -> Iterator[None]:
    token = blocks.set(Stack(blocks.name))
    try:
        yield
    finally:
        blocks.reset(token)


class SavedContext:
    def __init__(self) -> None:
        self._settings, self._needed = snapshot(), needed_methods.get().copy()
        self._without_autocast, self._was_recorded = without_autocast.get(), counts_as_recorded()
        self._blocks = [entry.scope for entry in blocks.get().entries if entry.scope and entry.value.holds()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(restored(self._settings))
            # Checked products start from what their sites had needed the first time, and so end where they did then.
            stack.callback(needed_methods.reset, needed_methods.set(self._needed.copy()))
            stack.callback(without_autocast.reset, without_autocast.set(self._without_autocast))
            stack.callback(was_recorded.reset, was_recorded.set(self._was_recorded))
            stack.enter_context(outside_blocks())
            for block in reversed(self._blocks):
                stack.enter_context(block)
            yield


def start_over(settings: Snapshot) -> None:
    """For a new context, which ends with its work: these settings hold in it, no block does, and no check is known."""
    put_in_force(settings)
    blocks.set(Stack(blocks.name))
    needed_methods.set(defaultdict(lambda: None))
