"""One time that `accelerate` was entered."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from ..runtime.ambient import accelerating


class Consent:
    # Which backward pass is running on this thread, once PyTorch is there to say.
    backward_pass: Callable[[], int] = staticmethod(lambda: -1)

    def __init__(self, paths: Mapping[int, str]) -> None:
        """`paths` are by the modules' ids."""
        self.paths, self._given_in = paths, Consent.backward_pass()
        self._is_open, self.held = True, contextlib.ExitStack()

    def withdraw(self) -> None:
        """A task that was started in the block has a copy of it, and may outlive it."""
        self._is_open = False
        self.held.close()

    def holds(self) -> bool:
        """Not in a backward pass that was started within it, which must follow what its forward pass did."""
        return self._is_open and Consent.backward_pass() == self._given_in

    @functools.cached_property
    def naming(self) -> str:
        """Equal for consents that name products alike."""
        return str(hash(tuple(self.paths.items())))


def current_consent() -> Consent | None:
    for consent in accelerating.get().values:
        if consent.holds():
            return consent
    return None
