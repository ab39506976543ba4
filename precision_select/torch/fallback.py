"""A caught product that lacks the memory for its conversions is computed by PyTorch, beneath autograd.

So it saves the same tensors either way, and its gradients, which come through here too, keep their meaning.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..arrays.torch_tensors import MEMORY_ERRORS, TORCH, torch_dtype, without_autocast
from ..device.views import Addresses, runs
from ..policies.op_names import Op
from ..policies.timings import is_timing
from ..runtime.operands import Operands
from ..runtime.recording.recorders import recorders, timed
from ..runtime.routes import NO_MEMORY, BackOff, Route
from .calls import result_shape
from .flags import has_narrow_reductions, pytorch_precision

_TILE_VALUES = 2**20
_matmul = torch.ops.aten.matmul.default  # the public name has our replacement


def run_or_fall_back(route: Route, operands: Operands, addresses: Addresses, op: Op) -> Any:
    """Our own calls raise, as does one for which PyTorch's product would be less accurate than was asked for."""
    if not (route.back_off and route.back_off.skips() and (dtype := _type_for_pytorch(route, operands))):
        try:
            return route.run(operands, addresses, op)
        except MEMORY_ERRORS:
            if not (dtype := _type_for_pytorch(route, operands)):
                raise
        # PyTorch runs after that clause, whose traceback holds our temporaries.
        route.back_off = BackOff(NO_MEMORY)
    work = functools.partial(_by_pytorch, operands, dtype, torch_dtype(route.decision.out_dtype))
    if not recorders:
        return work()
    call = route.recorded_call(operands).as_run_in(pytorch_precision(dtype, route.decision.gpu is not None), NO_MEMORY)
    return timed(op, TORCH, dataclasses.replace(call, passed_on=NO_MEMORY), work)


def _type_for_pytorch(route: Route, operands: Operands) -> Any:
    """The type to multiply in. None where the error has to stand, or where the caught call can fall back whole."""
    options, is_on_card = route.options, route.decision.gpu is not None
    if options.baseline is None or operands.out is not None or is_timing.get():
        return None
    types = {operands.a.dtype, operands.b.dtype, torch_dtype(route.decision.out_dtype)}
    wide = functools.reduce(torch.promote_types, types, torch.float32)
    # In 16 bits a sum would be rounded, or overflow, before anything is added to it.
    is_plain = len(types) == 1 and operands.alpha == 1 and operands.c is None and operands.bias is None
    choices = (operands.a.dtype, wide) if is_plain else (wide,)
    allowed = (x for x in choices if route.allows(pytorch_precision(x, is_on_card), has_narrow_reductions(x)))
    return next(allowed, None)


def _by_pytorch(operands: Operands, dtype: Any, out_dtype: Any) -> Any:
    a, b, c, bias = operands.inputs
    b, c = b.mT if operands.linear else b, c if operands.beta else None

    def finished(sums: Any, c: Any, bias: Any) -> Any:
        sums = sums if operands.alpha == 1 else sums.mul_(operands.alpha)
        sums = sums if c is None else sums.add_(c, alpha=operands.beta)
        return sums if bias is None else sums.add_(bias)

    with without_autocast(a):
        if a.dtype is b.dtype is dtype is out_dtype:
            return finished(_matmul(a, b), c, bias)
        # Converting a whole operand would need the memory that we lack.
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        result, shape = a.new_empty(result_shape(a, b, False), dtype=out_dtype), result_shape(left, right, False)
        addends = (x if x is None else x.expand(result.shape).reshape(shape) for x in (c, bias))
        for out, rows, lines, *added in _tiles(result.view(shape), left, right, *addends):
            length = max(_TILE_VALUES // max(rows[..., 0].numel(), lines[..., 0, :].numel()), 1)
            parts = (slice(*run) for run in runs(rows.shape[-1], length))
            products = (_matmul(rows[..., k].to(dtype), lines[..., k, :].to(dtype)) for k in parts)
            out.copy_(finished(functools.reduce(torch.Tensor.add_, products), *added))
        return result


def _tiles(*whole: Any) -> Iterator[tuple[Any, ...]]:
    """From a result, its two factors and its addends, the same for each small part of the result."""
    out, a, b, *addends = whole
    if out.numel() <= _TILE_VALUES:
        yield whole
        return
    axis = max(range(-out.ndim, 0), key=out.size)

    def halves(x: Any) -> Any:
        return (x, x) if x is None or x.ndim < -axis or x.shape[axis] == 1 else x.tensor_split(2, axis)

    factors = (a, a) if axis == -1 else halves(a), (b, b) if axis == -2 else halves(b)
    for half in zip(halves(out), *factors, *map(halves, addends), strict=True):
        yield from _tiles(*half)
