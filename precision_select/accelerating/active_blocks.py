"""The blocks of `accelerate` that are in force, and the names that they give to products."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..policies.op_names import Op
from ..runtime.saved_contexts import blocks


class Origin(NamedTuple):
    """What a block knows of a caught call beside its arguments: the module that asks for it, and what holds there."""

    op: Op = None
    in_attention: bool = False
    in_model: bool = False  # one that a block was given, and not only one that `run` has found
    has_weight: bool = False  # an operand is a parameter: of that model, or under `fast` of any
    has_parameter: bool = False  # an operand is a parameter of any model
    asks_for_fp32: tuple[str, ...] = ()  # on these kinds of device
    component: str | None = None  # of a pipeline. The op starts with its name.
    within: str | None = None  # the path of the layer that a shared graph was traced for


NOWHERE = Origin()


class BlockTerms(NamedTuple):
    """What a block has from its arguments and from the blocks around it."""

    models: tuple[tuple[str | None, Any], ...] = ()  # each after its name in a pipeline, if it is in one
    fast: bool = False
    finds_modules: bool = False  # it names products by the paths of whatever modules are running
    asks_for_fp32: bool = False  # it was entered within `autocast(enabled=False)`
    only_watches: bool = False  # it is `trial`'s, and hands the calls that it would take to the witness


class ActiveBlock:
    """One time that `accelerate` was entered."""

    # Gives the number of the backward pass that is running on this thread. PyTorch's hooks put the real one here.
    backward_pass: Callable[[], int] = staticmethod(lambda: -1)
    origins_of: Callable[[Any], Mapping[int, Origin]]  # they put this here too

    def __init__(self, terms: BlockTerms, node: Origin | None = None) -> None:
        """A block around one node of a compiled graph has that node's origin as `node`."""
        self.terms, self.fast = terms, terms.fast
        self.node, self.held = node, contextlib.ExitStack()
        self._entered_in: int | None = ActiveBlock.backward_pass()

    def end(self) -> None:
        """It also ends for a task that was started within it, and that outlives it."""
        self._entered_in = None
        self.held.close()

    def holds(self) -> bool:
        """It does not hold in a backward pass that was started within it, which must follow its forward pass."""
        return ActiveBlock.backward_pass() == self._entered_in

    @functools.cached_property
    def origins(self) -> Mapping[int, Origin]:
        """By the ids of its models' modules. A model that we cannot help may never need them."""
        return ActiveBlock.origins_of(self.terms.models) if self.terms.models else {}

    @functools.cached_property
    def naming(self) -> str:
        """Equal for blocks that name products alike."""
        return str(hash(tuple(self.origins.items())))

    @functools.cached_property
    def parameter_ids(self) -> set[int]:
        return {id(parameter) for _, model in self.terms.models for parameter in model.parameters()}


def current_block() -> ActiveBlock | None:
    for block in blocks.get().values:
        if block._entered_in == ActiveBlock.backward_pass():
            return block
    return None
