"""A product of tensors: straight to its route where nothing has to see it, and otherwise through the operator."""

import functools
from typing import Any

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_internals import is_intercepted, may_be_checkpointed
from ..arrays.torch_tensors import TORCH, out_refused
from ..cuda.views import Slot
from ..errors import HiddenValuesError
from ..runtime.lookup import look_up
from ..runtime.observers import observe
from ..runtime.options import with_site
from ..runtime.recorded_runs import kind_of
from ..runtime.recorders import is_measured, recorders, timed
from ..runtime.route_building import Prospect
from ..runtime.routes import Route
from ..runtime.settings import Snapshot, snapshot
from ..weights.weight import Weight
from .calls import Call
from .detours import Takes, seen_by_pytorch, with_hidden_values
from .gradients import Recording, recorded, requires_grad
from .narrowing import gradients_read_bf16, narrowed, reads_bf16
from .recomputation import notice_checkpoints
from .sharing import WORTH_SHARING, Copy, Watched, claim, reused, scope_for, unfollowed

_KEPT = int(Slot.KEPT)


@internals.never_compiled
def multiply(
    operands: tuple[Any, ...],
    linear: bool,
    keywords: tuple[Any, ...],
    settings: Snapshot | None = None,
    takes: Takes | None = None,
) -> Any:
    """As `front_ends.multiply`. With `takes`, the answer is NotImplemented for all that is left to PyTorch."""
    if settings is None:
        if may_be_checkpointed():
            notice_checkpoints()
        settings = snapshot()
    copy = claim(operands[0]) if type(operands[0]) is Watched else None
    if is_intercepted():
        return seen_by_pytorch(operands, Call(operands[5], operands[6], linear, keywords, settings), takes)
    try:
        prospect, slots, keywords = look_up(operands, linear, keywords, settings)
    except HiddenValuesError:
        if any(torch.is_tensor(x) and (x.is_conj() or x.is_neg()) for x in operands[:4]):
            resolved = (x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x for x in operands[:4])
            return multiply((*resolved, *operands[4:]), linear, keywords, settings, takes)
        return with_hidden_values(operands, Call(operands[5], operands[6], linear, keywords, settings), takes)
    if takes and not takes(prospect, keywords):
        return NotImplemented
    return run(prospect, operands, slots, linear, keywords, settings, copy)


def run(
    prospect: Prospect,
    operands: tuple[Any, ...],
    slots: list[int],
    linear: bool,
    keywords: tuple[Any, ...],
    settings: Snapshot,
    copy: Copy | None,
) -> Any:
    """A call that has been looked up. `copy` is one of `a`, which an earlier product left."""
    a, b, c, bias, out, alpha, beta = operands
    if requires_grad(a, b, c, bias, out) and torch.is_grad_enabled():
        if out is not None:
            raise out_refused()
        return _record(prospect, operands, slots, Call(alpha, beta, linear, keywords, settings), copy)
    if prospect.converted_elements >= WORTH_SHARING and out is None:
        maker = id(prospect.product), id(b), slots[1]
        if copy or maker not in unfollowed:
            return _run_sharing(prospect, operands, slots, keywords, copy, maker)
    return prospect.route.run(operands, slots, keywords)


def _multiply(a: Any, b: Any, call: Call) -> Any:
    return multiply((a, b, None, None, None, call.alpha, 1.0), call.linear, call.keywords, call.settings)


def _run_sharing(
    prospect: Prospect,
    operands: tuple[Any, ...],
    slots: list[int],
    keywords: tuple[Any, ...],
    copy: Copy | None,
    maker: object,
) -> Any:
    a = operands[0]
    scope = scope_for(a, maker)
    if not (scope or copy) or (kept := prospect.keeping_route.kept) is None:
        return prospect.route.run(operands, slots, keywords)
    layout = prospect.decision.precision, kept
    if (values := reused(copy, layout)) is not None and prospect.reusing_route.kept == kept:
        route = prospect.reusing_route
    else:
        route, values = prospect.keeping_route, a.new_empty(kept.size, dtype=torch.uint8)
    slots[_KEPT] = values.data_ptr()
    result = route.run(operands, slots, keywords)
    if scope:
        scope.keep(a, Copy(values, layout, maker))
    return result


def _record(prospect: Prospect, operands: tuple[Any, ...], slots: list[int], call: Call, copy: Copy | None) -> Any:
    a, b, c, bias = operands[:4]
    if recorders:  # the backward pass could not tell where its product came from
        call = call._replace(keywords=with_site(call.keywords))
    if not gradients_read_bf16(a, b, call, prospect):
        compute = functools.partial(prospect.route.run, operands, slots, call.keywords)
        return recorded(a, b, c, bias, Recording(call, compute, _multiply))
    scope, of_a, maker = None, None, (id(prospect.product), id(b), slots[1])
    is_shared = prospect.converted_elements >= WORTH_SHARING and reads_bf16(prospect)
    if (requires_grad(b) or is_shared) and type(a) is not Weight:
        scope, of_a = scope_for(a, maker), reused(copy, torch.bfloat16)
        of_a = narrowed(a) if of_a is None else of_a
    copies = of_a, narrowed(b) if requires_grad(a) else None
    compute = functools.partial(_run_on_copies, prospect, operands, slots, call, copies)
    result = recorded(a, b, c, bias, Recording(call, compute, _multiply, copies))
    if scope and of_a is not None:
        scope.keep(a, Copy(of_a, torch.bfloat16, maker))
    return result


def _run_on_copies(
    prospect: Prospect, operands: tuple[Any, ...], slots: list[int], call: Call, copies: tuple[Any, Any]
) -> Any:
    """If the forward product can use them too. It is reported as it was decided for the originals."""
    if not reads_bf16(prospect) or (recorders and is_measured()):
        return prospect.route.run(operands, slots, call.keywords)
    kind = kind_of(prospect.product, prospect.rows, prospect.decision, operands) if recorders else None
    (a, b, *others), (of_a, of_b) = operands, copies
    operands = a if of_a is None else of_a, b if of_b is None else of_b, *others
    keywords = call.with_result(prospect.decision.out_dtype).keywords
    narrow, slots, _ = look_up(operands, call.linear, keywords, call.settings)
    route = narrow.route
    assert isinstance(route, Route) and route.decision.precision is prospect.decision.precision
    observe(keywords[0], prospect.decision, route, prospect.product.options.prints)
    if kind:
        return timed(keywords[0], TORCH, kind, functools.partial(route.execute, operands, slots))
    return route.execute(operands, slots)
