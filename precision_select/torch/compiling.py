"""Products inside `torch.compile`, whose tracer reads this code instead of running it.

It cannot follow ours any further. So a call becomes one node of its graph, with the settings as a constant that is
checked before each run, and the later stages of the compiler trace through that node as `make_fx` would.
"""

import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..arrays.torch_internals import TRACES_GUARDS, traced_lines
from ..dtypes import parse_dtype
from ..policies.op_names import Site
from ..runtime.einsum.calls import run_contraction
from ..runtime.operands import Operands
from ..runtime.settings.options import Keywords, resolve
from ..runtime.settings.sites import site_among
from ..runtime.settings.snapshots import Snapshot, on_worker, restored
from . import compiled_settings, products
from .calls import card_of, handle_of, plain_card, plain_precision, precision_of, settings_of, weight_of
from .indirect import stored


def multiply(operands: Operands, keywords: Keywords) -> Any:
    a, b, out = operands.a, operands.b, operands.out
    handles = handle_of(a), handle_of(b)
    tensors = None if handles[0] else a, None if handles[1] else b, operands.c, operands.bias
    factors, plain = _constant((operands.alpha, operands.beta)), _plain(keywords, out)
    return stored(_node(handles, factors, operands.linear, plain, compiled_settings.text, site(), *tensors), out)


def contract(form: str, arguments: tuple[Any, ...], out: Any, keywords: Keywords) -> Any:
    plain = _plain(keywords, out)
    return stored(_contraction_node(form, plain, compiled_settings.text, site(), *_constant(arguments)), out)


def _plain(keywords: Keywords, out: Any) -> tuple[Any, ...]:
    """The keywords as a node can hold them, which is only as tuples, numbers and text."""
    op, require, tolerance, precision, gpu, out_dtype, check, *_ = keywords  # older tracers cannot slice it
    if out_dtype is None and out is not None:
        out_dtype = out.dtype
    dtype = None if out_dtype is None else _name_of(out_dtype)
    return _constant((op, require, tolerance, plain_precision(precision), plain_card(gpu), dtype, check))


def _keywords_of(plain: tuple[Any, ...], settings: Snapshot, place: Any) -> Keywords:
    given = Keywords(*_constant(plain))
    keywords = given._replace(precision=precision_of(given.precision), gpu=card_of(given.gpu))
    return keywords._replace(op=Site(*place)) if resolve(settings, keywords).needs_site else keywords


def _constant(value: Any) -> Any:
    """The compiler would make variables of numbers that it sees change."""
    if isinstance(value, (tuple, list)):  # older tracers cannot follow a union
        return tuple([_constant(item) for item in value])
    if isinstance(value, (torch.SymInt, torch.SymFloat)) or (TRACES_GUARDS and isinstance(value, (int, float))):
        return guard_scalar(value)
    return value


@torch.compiler.assume_constant_result
def _name_of(dtype: Any) -> str:
    return parse_dtype(dtype, "out_dtype").name


@torch.compiler.assume_constant_result
def site() -> tuple[str | None, ...]:
    return tuple(site_among(traced_lines()))


def settings_in(text: str) -> Snapshot:
    return on_worker(settings_of(json.loads(text)))


@torch.compiler.allow_in_graph
def _node(handles: Any, factors: Any, linear: bool, plain: Any, text: str, place: Any, *tensors: Any) -> Any:
    (a, b, c, bias), (alpha, beta) = tensors, _constant(factors)
    a, b = (weight_of(handle) if handle else x for x, handle in zip((a, b), handles, strict=True))
    settings = settings_in(text)
    return products.multiply(
        Operands(a, b, c, bias, None, alpha, beta, linear), _keywords_of(plain, settings, place), settings
    )


@torch.compiler.allow_in_graph
def _contraction_node(form: str, plain: tuple[Any, ...], text: str, place: Any, *arguments: Any) -> Any:
    with restored(settings := settings_in(text)):
        return run_contraction(
            form, _constant(arguments), None, _keywords_of(plain, settings, place), products.multiply
        )
