"""All that a product takes from the blocks around it, kept for code that is run again later or elsewhere."""

import contextlib
from collections.abc import Iterator

from .checked_routes import remembered
from .scopes import Stack, stack_variable
from .settings import restored, snapshot

# The blocks of `accelerate`.
accelerating = stack_variable("precision_select_accelerating")


class Ambient:
    """As it is now."""

    def __init__(self) -> None:
        self._settings, self._needed = snapshot(), dict(remembered.get())
        self._blocks = [entry.block for entry in accelerating.get().entries if entry.block and entry.value.holds()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(restored(self._settings))
            # Checked products start from what their sites had needed the first time, and so end where they did.
            stack.callback(remembered.reset, remembered.set(dict(self._needed)))
            stack.callback(accelerating.reset, accelerating.set(Stack(accelerating.name)))
            for block in reversed(self._blocks):
                stack.enter_context(block)
            yield
