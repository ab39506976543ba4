"""One time that `accelerate` was entered."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..policies.op_names import Op
from ..runtime.ambient import accelerating


class Origin(NamedTuple):
    """Where a product is asked for."""

    op: Op = None
    in_attention: bool = False

    @property
    def attention(self) -> str:
        return f"{self.op}.attention" if isinstance(self.op, str) else "attention"


NOWHERE = Origin()


def origins_in(model: Any) -> dict[int, Origin]:
    return {
        id(module): Origin(path or None, "Attention" in type(module).__name__) for path, module in model.named_modules()
    }


class Consent:
    # Which backward pass is running on this thread, once PyTorch is there to say.
    backward_pass: Callable[[], int] = staticmethod(lambda: -1)

    def __init__(self, origins: Mapping[int, Origin]) -> None:
        """`origins` are by the modules' ids."""
        self.origins, self._given_in = origins, Consent.backward_pass()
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
        return str(hash(tuple(self.origins.items())))


def current_consent() -> Consent | None:
    for consent in accelerating.get().values:
        if consent.holds():
            return consent
    return None
