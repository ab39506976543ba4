"""`ps.accelerate`."""

from typing import Any

import numpy as np

from ..caches import KIB, Cache
from ..errors import BadTypeError, must_be
from ..runtime.saved_contexts import blocks
from ..runtime.settings.scopes import Entry, Scope
from ..runtime.settings.sites import calling_site
from .active_blocks import ActiveBlock, BlockTerms, current_block
from .libraries import hold_hooks, is_within_disabled_autocast, models_in, uncompiled

# By the line that entered an outermost block.
_without_autocast = Cache(KIB // 2)


class Block(Scope):
    def __init__(self, model: Any, fast: bool, finds_modules: bool = False, only_watches: bool = False) -> None:
        super().__init__(blocks, None)
        self._model, self._fast, self._finds_modules = model, fast, finds_modules
        self._only_watches = only_watches
        self._was_without_autocast: bool | None = None

    def _begin(self, entry: Entry) -> None:
        uncompiled(lambda: self._activate(entry))

    def _end(self, entry: Entry) -> None:
        if entry.value is not None:
            uncompiled(entry.value.end)

    def _activate(self, entry: Entry) -> None:
        if (outer := current_block()) and outer.terms.only_watches:  # the program's own blocks are as without it
            outer = None
        terms = outer.terms if outer else BlockTerms(only_watches=self._only_watches)
        terms = terms._replace(models=(*terms.models, *(() if self._model is None else models_in(self._model))))
        asks_for_fp32 = terms.asks_for_fp32 if outer else self._is_within_disabled_autocast()
        fast, finds_modules = terms.fast or self._fast, terms.finds_modules or self._finds_modules
        entry.value = ActiveBlock(terms._replace(fast=fast, finds_modules=finds_modules, asks_for_fp32=asks_for_fp32))
        hold_hooks(entry.value)
        super()._begin(entry)  # after the hooks, which import all that it needs where no fork can come between

    def _is_within_disabled_autocast(self) -> bool:
        """A recomputation runs under an autocast of checkpointing's own, so there the forward pass's answer counts."""
        if ActiveBlock.backward_pass() < 0:
            self._was_without_autocast = _without_autocast[calling_site()] = is_within_disabled_autocast()
        is_new = self._was_without_autocast is None  # the recomputed function has made it
        return bool(_without_autocast[calling_site()] if is_new else self._was_without_autocast)


def accelerate(model: Any = None, *, fast: bool = False) -> Block:
    """Speed up CuPy's and PyTorch's products within a `with` block or a decorated function, in this thread or task.

    Products keep the accuracy of their type, except that a GeForce may accumulate 16-bit layers in FP16, which about
    doubles a float16 layer's error. With `fast`, every float32 product may run in 16 bits. If you pass a `model`, or a
    pipeline of diffusers or transformers, its layers run in 16 bits, and each product is named by its module's path.
    """
    if model is not None:
        models_in(model)
    if not isinstance(fast, bool | np.bool_):
        raise BadTypeError(must_be("fast", "True or False", fast))
    return Block(model, bool(fast))
