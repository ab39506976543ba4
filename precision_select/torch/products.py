"""A product of tensors: straight to its route where nothing has to see it, and otherwise through the operator."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_internals import is_intercepted, may_be_checkpointed
from ..arrays.torch_tensors import TORCH
from ..cuda.views import Slot
from ..errors import BadValueError, HiddenValuesError, must_be
from ..runtime.lookup import foresee, look_up
from ..runtime.observers import observe
from ..runtime.options import Keywords, checked_options
from ..runtime.route_building import Prospect
from ..runtime.routes import Route
from ..runtime.settings import Snapshot, snapshot
from ..weights.weight import Weight
from .calls import Call
from .foreign import own_product
from .gradients import Recording, recorded, requires_grad
from .narrowing import gradients_read_bf16, narrowed, narrowed_if_able, reads_bf16
from .operator import result_dtype, through_operator
from .recomputation import notice_checkpoints
from .sharing import WORTH_SHARING, Copy, Watched, claim, reused, scope_for, unfollowed

# Whether a decided call, with these keywords, is ours to run.
Takes: TypeAlias = Callable[[Prospect, tuple[Any, ...]], bool]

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
        return _seen_by_pytorch(operands, Call(operands[5], operands[6], linear, keywords, settings), takes)
    try:
        prospect, slots, keywords = look_up(operands, linear, keywords, settings)
    except HiddenValuesError:
        return _with_hidden_values(operands, Call(operands[5], operands[6], linear, keywords, settings), takes)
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
    if _any_requires_grad(a, b, c, bias, out) and torch.is_grad_enabled():
        if out is not None:
            raise _out_refused()
        return _record(prospect, operands, slots, Call(alpha, beta, linear, keywords, settings), copy)
    if prospect.converted_elements >= WORTH_SHARING and out is None:
        maker = id(prospect.product), id(b), slots[1]
        if copy or maker not in unfollowed:
            return _run_sharing(prospect, operands, slots, keywords, copy, maker)
    return prospect.route.run(operands, slots, keywords)


def _any_requires_grad(*operands: Any) -> bool:
    for operand in operands:  # noqa: SIM110  (a generator would take twice as long)
        if operand is not None and getattr(operand, "requires_grad", False):
            return True
    return False


def _out_refused() -> BadValueError:
    return BadValueError(
        "out must be left out where gradients are recorded, and cannot be a conjugate view; "
        "use the returned tensor, or torch.no_grad()"
    )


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
    if not gradients_read_bf16(a, b, call, prospect):
        compute = functools.partial(prospect.route.run, operands, slots, call.keywords)
        return recorded(a, b, c, bias, Recording(call, compute, _multiply))
    scope, of_a, maker = None, None, (id(prospect.product), id(b), slots[1])
    if requires_grad(b) and type(a) is not Weight:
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
    if not reads_bf16(prospect):
        return prospect.route.run(operands, slots, call.keywords)
    (a, b, *others), (of_a, of_b) = operands, copies
    operands = a if of_a is None else of_a, b if of_b is None else of_b, *others
    keywords = call.with_result(prospect.decision.out_dtype).keywords
    narrow, slots, _ = look_up(operands, call.linear, keywords, call.settings)
    route = narrow.route
    assert isinstance(route, Route) and route.decision.precision is prospect.decision.precision
    observe(keywords[0], prospect.decision, route, prospect.product.options.prints)
    return route.execute(operands, slots)


def _with_hidden_values(operands: tuple[Any, ...], call: Call, takes: Takes | None) -> Any:
    tensors = [x for x in operands[:5] if torch.is_tensor(x)]
    a, b, c, bias, out = operands[:5]
    if out is not None and (out.is_conj() or out.is_neg()):
        raise _out_refused()
    if any(x.is_conj() or x.is_neg() for x in tensors):
        resolved = tuple(x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x for x in operands)
        return multiply(resolved, call.linear, call.keywords, call.settings, takes)
    if takes:
        return NotImplemented
    if any(map(internals.is_stand_in, tensors)):
        return _seen_by_pytorch(operands, call, None)
    for tensor in filter(internals.is_freed, tensors):
        TORCH.describe(tensor)  # which raises, where PyTorch's own product may crash
    return stored(own_product(a, b, c, bias, _for_out(call, out)), out)


def _seen_by_pytorch(operands: tuple[Any, ...], call: Call, takes: Takes | None) -> Any:
    a, b, c, bias, out = operands[:5]
    if any(torch.is_tensor(x) and internals.is_wrapper(x) for x in operands[:5]):
        return NotImplemented if takes else stored(own_product(a, b, c, bias, _for_out(call, out)), out)
    if out is not None and torch.is_grad_enabled() and _any_requires_grad(*operands[:5]):
        raise _out_refused()
    call = _for_out(call, out)
    is_compiled = internals.is_compiled() and not internals.is_transformed()
    if takes or is_compiled:
        prospect, keywords = foresee(operands, call.linear, call.keywords, call.settings)
        if takes and not takes(prospect, keywords):
            return NotImplemented
        # The compiler can fuse a conversion into what made the operand, and share it among layers.
        if is_compiled and reads_bf16(prospect) and not (torch.is_grad_enabled() and _any_requires_grad(a, b, c, bias)):
            a, b = narrowed_if_able(a), narrowed_if_able(b)
            call = call.with_result(prospect.decision.out_dtype)
    elif not all(x is None or torch.is_tensor(x) or hasattr(x, "_handle") for x in (a, b, c, bias)):
        result_dtype(a, b, c, bias, call)  # which raises
    return stored(through_operator(a, b, c, bias, call), out)


def _for_out(call: Call, out: Any) -> Call:
    asked = checked_options(call.settings, Keywords(*call.keywords)).out_dtype
    return call if out is None or asked is not None else call.with_result(out.dtype)


def stored(result: Any, out: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        expected = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
        raise BadValueError(must_be("out", expected, (out.dtype, tuple(out.shape))))
    return out.copy_(result)
