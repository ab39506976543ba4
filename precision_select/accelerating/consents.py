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


@functools.lru_cache(maxsize=2**16)
def _origin(path: str, kind: str) -> Origin:
    return Origin(path or None, "Attention" in kind)


def origins_in(model: Any) -> dict[int, Origin]:
    return {id(module): _origin(path, type(module).__name__) for path, module in model.named_modules()}


class Consent:
    # Which backward pass is running on this thread, once PyTorch is there to say.
    backward_pass: Callable[[], int] = staticmethod(lambda: -1)

    def __init__(self, origins: Mapping[int, Origin], node: Origin | None = None) -> None:
        """`origins` are by the modules' ids. `node`: it is for one node of a compiled graph, which knows its origin."""
        self.origins, self.node, self.held = origins, node, contextlib.ExitStack()
        self._given_in: int | None = Consent.backward_pass()

    def withdraw(self) -> None:
        """A task that was started in the block has a copy of it, and may outlive it."""
        self._given_in = None
        self.held.close()

    def holds(self) -> bool:
        """Not in a backward pass that was started within it, which must follow what its forward pass did."""
        return Consent.backward_pass() == self._given_in

    @functools.cached_property
    def naming(self) -> str:
        """Equal for consents that name products alike."""
        return str(hash(tuple(self.origins.items())))


def current_consent() -> Consent | None:
    for consent in accelerating.get().values:
        if consent._given_in == Consent.backward_pass():
            return consent
    return None
