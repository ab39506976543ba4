"""A product of tensors: straight to its route where nothing has to see it, and otherwise through the operator."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..arrays.torch_internals import is_intercepted, never_compiled
from ..arrays.torch_tensors import TORCH, out_refused, placement
from ..device.views import Addresses
from ..errors import HiddenValuesError
from ..runtime.lookup import look_up
from ..runtime.operands import Operands
from ..runtime.recording.observers import observe
from ..runtime.recording.recorders import is_measured, recorders, timed
from ..runtime.routes import Route
from ..runtime.settings.options import Keywords, with_site
from ..runtime.settings.snapshots import Snapshot, snapshot
from .bf16_copies import bf16_gradient, copies_to_save, reads_bf16
from .calls import Call
from .fallback import run_or_fall_back
from .gradients import Forward, differentiable, requires_grad
from .indirect import seen_by_pytorch, with_hidden_values
from .recomputation import notice_checkpoints


@never_compiled
def multiply(operands: Operands, keywords: Keywords, settings: Snapshot | None = None) -> Any:
    if settings is None:
        notice_checkpoints()
        settings = snapshot()
    if is_intercepted():
        return seen_by_pytorch(operands, Call.of(operands, keywords, settings))
    try:
        route, addresses, keywords = look_up(operands, keywords, settings)
    except HiddenValuesError:
        if resolved := _resolved(operands):
            return multiply(resolved, keywords, settings)
        return with_hidden_values(operands, Call.of(operands, keywords, settings))
    return _run(route, operands, addresses, keywords, settings)


def repeater(keywords: Keywords, settings: Snapshot) -> Callable[[Operands], Any]:
    """`multiply` for caught calls that all have the same shapes, types and devices, and so need less of a look.

    Where the tensors' values are hidden it raises, and the call is passed on.
    """
    # The route is held weakly, as only the registry of caches may keep routes alive.
    last: tuple[Any, Callable[[], Route | None]] = None, lambda: None
    is_seen = is_intercepted()

    def repeat(operands: Operands) -> Any:
        nonlocal last
        if is_seen or operands.out is not None:  # the overlaps of `out` have to be looked for each time
            return multiply(operands, keywords, settings)
        addresses, (layouts, route_of) = {}, last
        of_a, addresses["a"] = placement(operands.a)
        of_b, addresses["b"] = placement(operands.b)
        of_c, addresses["c"] = (None, 0) if operands.c is None else placement(operands.c)
        of_bias, addresses["bias"] = (None, 0) if operands.bias is None else placement(operands.bias)
        now = of_a, of_b, of_c, of_bias, addresses["a"] == addresses["b"]
        if layouts != now or not (route := route_of()):
            if resolved := _resolved(operands):
                return repeat(resolved)
            route, addresses, _ = look_up(operands, keywords, settings)
            last = now, weakref.ref(route)
        return _run(route, operands, addresses, keywords, settings)

    return repeat


def _resolved(operands: Operands) -> Operands | None:
    """With real tensors in place of conjugate and negated views. None if there is no such view."""
    if not any(torch.is_tensor(x) and (x.is_conj() or x.is_neg()) for x in operands.inputs):
        return None
    a, b, c, bias = (x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x for x in operands.inputs)
    return dataclasses.replace(operands, a=a, b=b, c=c, bias=bias)


def _run(route: Route, operands: Operands, addresses: Addresses, keywords: Keywords, settings: Snapshot) -> Any:
    if torch.is_grad_enabled() and requires_grad(operands.a, operands.b, operands.c, operands.bias, operands.out):
        if operands.out is not None:
            raise out_refused()
        # The backward pass could not tell a recording where its product came from.
        keywords = with_site(keywords) if recorders else keywords
        return _with_gradients(route, operands, addresses, Call.of(operands, keywords, settings))
    return run_or_fall_back(route, operands, addresses, keywords.op)


def multiply_under(a: Any, b: Any, call: Call) -> Any:
    return multiply(call.operands(a, b), call.keywords, call.settings)


def _with_gradients(route: Route, operands: Operands, addresses: Addresses, call: Call) -> Any:
    a, b, copies = operands.a, operands.b, None
    if bf16_gradient(a, b, call, route):
        copies = copies_to_save(a, b, call)
    if copies and any(map(torch.is_tensor, copies)) and reads_bf16(route) and not (recorders and is_measured()):
        compute = functools.partial(_run_on_copies, route, operands, call, *copies)
    else:
        compute = functools.partial(run_or_fall_back, route, operands, addresses, call.keywords.op)
    return differentiable(a, b, operands.c, operands.bias, Forward(call, compute, multiply_under, copies))


def _run_on_copies(route: Route, operands: Operands, call: Call, of_a: Any, of_b: Any) -> Any:
    """The forward product reads the BF16 copies too. It is reported as it was decided for the originals."""
    a, b = operands.a if of_a is None else of_a, operands.b if of_b is None else of_b
    copied, op = call.operands(a, b, operands.c, operands.bias), call.keywords.op
    keywords = call.keywords._replace(precision=route.decision, out_dtype=route.decision.out_dtype)
    on_copies, addresses, _ = look_up(copied, keywords, call.settings)
    observe(op, route.decision, on_copies, route.prints)
    if recorders:
        return timed(op, TORCH, route.recorded_call(operands), functools.partial(on_copies.execute, copied, addresses))
    return on_copies.execute(copied, addresses)
