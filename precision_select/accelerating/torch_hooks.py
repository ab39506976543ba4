"""PyTorch's products, replaced. A `TorchFunctionMode` would see every call, and slow a small model by half."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from ..arrays import torch_internals as internals
from ..torch.callers import running_modules
from ..torch.recomputation import notice_checkpoints
from ..torch.sharing import Watched
from . import torch_products as products
from .consents import Consent, current_consent
from .installation import Hooks
from .patches import Aliases, Patches, owner_of
from .torch_attention import attention
from .torch_taking import Origin, origin_among

# Takes the original, where the call comes from, and the call's arguments. NotImplemented leaves it to the original.
Handler = Callable[..., Any]

_METHODS_TOO = ("torch:{}", "torch:Tensor.{}")
_LAYERS = ("torch.nn.functional:{}", f"{internals.NN_FUNCTIONS}:{{}}")
# By where the originals are found.
HANDLERS: dict[str, Handler] = {
    **{place.format("linear"): products.linear for place in _LAYERS},
    **{place.format("scaled_dot_product_attention"): attention for place in _LAYERS},
    **{
        place.format(handler.__name__): handler
        for handler in (products.matmul, products.mm, products.bmm, products.addmm, products.baddbmm)
        for place in _METHODS_TOO
    },
    "torch:Tensor.__matmul__": products.matmul,
    "torch:linalg.matmul": products.matmul,
    internals.EINSUM: products.einsum,
    internals.GROUPED_MM: products.grouped_mm,
}

# Set within a node of a compiled graph, which knows its origin and has the consent already.
_given_origin: ContextVar[Origin | None] = ContextVar("precision_select_origin", default=None)


@contextlib.contextmanager
def coming_from(origin: Origin) -> Iterator[None]:
    token = _given_origin.set(origin)
    try:
        yield
    finally:
        _given_origin.reset(token)


class Replacement:
    """It passes for the original in the tables that PyTorch and others keep, and outside a block it is no other."""

    def __init__(self, original: Callable[..., Any], handler: Handler, place: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._handler, self._place = original, handler, place
        self._signature = Signature(handler)
        internals.let_torchscript_see(self, original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._place,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(self._original, "__get__")
        return types.MethodType(self, instance) if binds else self

    @internals.never_compiled
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        consent, origin, caller = current_consent(), _given_origin.get(), sys._getframe(1)
        if (consent is None and origin is None) or internals.is_jit_traced():
            return self._original(*arguments, **keywords)
        if caller.f_globals.get("__name__", "").startswith(internals.REWRITERS):
            return self._original(*arguments, **keywords)
        given = (*arguments, *keywords.values()) if keywords else arguments
        # Modes and subclasses have the first word, as ever. Most then call this again.
        if has_torch_function(given) and (internals.has_function_mode() or _has_foreign_class(given)):
            return handle_torch_function(self, given, *arguments, **keywords)
        if self._signature.accepts(len(arguments), tuple(keywords)):
            notice_checkpoints()
            if origin is None:
                origin = origin_among(running_modules(caller), consent) if consent and consent.paths else Origin()
            result = self._handler(self._original, origin, *arguments, **keywords)
            if result is not NotImplemented:
                return result
        return self._original(*arguments, **keywords)


def _has_foreign_class(given: tuple[Any, ...]) -> bool:
    return has_torch_function([x for x in given if type(x) is not Watched])


class Signature:
    """Which ways of calling a handler knows. All others, with `out=` among them, are the original's."""

    def __init__(self, handler: Handler) -> None:
        self._signature = inspect.signature(handler)
        self.accepts = functools.lru_cache(maxsize=64)(self._accepts)

    def _accepts(self, positional: int, keywords: tuple[str, ...]) -> bool:
        try:
            self._signature.bind(*[None] * (2 + positional), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True


class _OutsideBlocks:
    """Whether attention and encoder layers may run as one native function, whose products we would not see."""

    def __bool__(self) -> bool:
        return not internals.has_function_mode() if torch.compiler.is_dynamo_compiling() else current_consent() is None


_OUTSIDE_BLOCKS = _OutsideBlocks()
_aliases = Aliases("torch")
# Always the same one for an original, as a program may keep it.
_replacements: dict[Any, Replacement] = {}


def install() -> Hooks:
    Consent.backward_pass = staticmethod(internals.backward_pass)
    patches, replacements = Patches(), {}
    for place, handler in HANDLERS.items():
        owner, name = owner_of(place)
        original = getattr(owner, name)
        if (replacement := _replacements.get(original)) is None:
            replacement = _replacements[original] = Replacement(original, handler, place)
        replacements[id(original)] = replacement
        patches.put(owner, name, replacement)
    _aliases.replace(replacements, patches)
    if torch.backends.mha.get_fastpath_enabled():
        patches.put(*internals.FAST_PATH, _OUTSIDE_BLOCKS)
    return patches.undo
