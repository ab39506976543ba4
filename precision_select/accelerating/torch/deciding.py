"""The verdict on a call of PyTorch that is one product, or is made of several."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import TORCH
from ...errors import BadTypeError, MismatchError
from ...policies.request import Baseline
from ...precisions import Precision
from ...runtime.einsum.calls import einsum_call
from ...runtime.lookup import route_by_outline, route_by_shapes
from ...runtime.operands import Operands
from ...runtime.routes import Route
from ...runtime.settings.options import Keywords, checked_options
from ...specs import Shape
from ...torch.calls import Call
from ...torch.gradients import requires_grad
from ...torch.products import multiply, repeater
from ..catching import Caller, Function
from ..gains import verdict_on
from ..verdicts import NO_GAIN, Native, PassedOn, Verdict, passed_on
from . import half_layers, handover
from .attention import attention_op
from .native import baseline_for, outlook_for

# Tensor cores gain nothing there. Rotary embeddings form their angles so, and need all of FP32.
_SINGLE_TERM = PassedOn("each sum has a single term")


class Products(NamedTuple):
    """The products of one caught call."""

    caller: Caller
    native: Native
    is_timed: bool = True  # false if the call cannot be run on data of our own

    def verdict(self, operands: Operands, may_hand_over: bool = False) -> Verdict:
        a, b = operands.a, operands.b
        if a.ndim == 0 or internals.likely_size(a.shape[-1]) < 2:
            return _SINGLE_TERM
        keywords = self._keywords(a, operands.linear, a.ndim > 2 and b.ndim > 2)
        of_layer = may_hand_over and half_layers.keywords_of_layer(self.caller, self.native, operands, keywords)
        if not of_layer:
            return self._by_baseline(operands, keywords, may_hand_over)
        route = half_layers.route_of_layer(self.caller, self.native, operands, of_layer)
        if half_layers.has_short_sums(route):
            ours = half_layers.runner(self.caller, self.native, operands, of_layer)
            return self._ours_or_passed_on(ours, [route], of_layer, operands.arrays, has_own_gradients=False)
        verdict = self._by_baseline(operands, keywords, may_hand_over)
        has_lost_timing = isinstance(verdict, PassedOn) and route.decision._measured_gain
        return passed_on(route, self.native, keywords.op) if has_lost_timing else verdict

    def _by_baseline(self, operands: Operands, keywords: Keywords, may_hand_over: bool) -> Verdict:
        settings = self.caller.settings
        if may_hand_over := may_hand_over and handover.suits(operands):
            keywords = keywords._replace(has_free_cast=handover.has_free_cast(operands))
        route, ours = route_by_outline(operands, keywords, settings), repeater(keywords, settings)
        if may_hand_over:
            call = Call.of(operands, keywords, settings)
            if layer := handover.handed_over(ours, route, operands, call, self.caller.is_watched):
                # The compiler fuses such a layer's passes with its neighbours', which a timing alone could not show.
                products = self._replace(is_timed=not internals.is_intercepted())
                return products._ours_or_passed_on(layer, [route], keywords, operands.arrays)
        return self._ours_or_passed_on(ours, [route], keywords, operands.arrays)

    def verdict_by_steps(self, tensors: Sequence[Any], steps: Sequence[tuple[Shape, Shape]], ours: Function) -> Verdict:
        """For products with these shapes, of tensors like the first. The call is ours if any of them would be."""
        routes, keywords, like = [], Keywords(), tensors[0]
        for a, b in steps:
            if internals.likely_size(a[-1]) > 1:
                keywords = self._keywords(like, False, len(a) > 2)
                routes.append(
                    route_by_shapes(TORCH, (like, like), (a, b), checked_options(self.caller.settings, keywords))
                )
        return self._ours_or_passed_on(ours, routes, keywords, tensors)

    def as_our_einsum(self, equation: str, tensors: Sequence[Any]) -> Any:
        """By the way of `ps.einsum`, which shares a tolerance among the steps and measures the whole."""
        keywords, settings = self._keywords(tensors[0], False, False), self.caller.settings
        outlines, names = tuple(map(TORCH.outline, tensors)), tuple(map(str, range(len(tensors))))
        call = einsum_call(equation, outlines, names, None, checked_options(settings, keywords))
        return call.run(tensors, None, keywords, functools.partial(multiply, settings=settings), in_order=True)

    def step(self, operands: Operands) -> Any:
        """One of those products, by us or by PyTorch."""
        a, b, c, bias = operands.inputs
        with contextlib.suppress(BadTypeError, MismatchError):
            verdict = self._replace(is_timed=False).verdict(operands) if len(a) else NO_GAIN
            if not isinstance(verdict, PassedOn):
                return verdict(operands)
        result = torch.ops.aten.matmul(a, b)
        result = result if operands.alpha == 1 else operands.alpha * result
        result = result if c is None or operands.beta == 0 else torch.add(result, c, alpha=operands.beta)
        return result if bias is None else result + bias

    def _keywords(self, like: Any, is_linear: bool, is_batched: bool) -> Keywords:
        """Attention that is written out as products has the name and the floor of the fused kind."""
        caller, native, origin = self.caller, self.native, self.caller.origin
        is_attention = origin.in_attention and is_batched
        op, require = (attention_op(caller.op), "f32_accumulate") if is_attention else (caller.op, None)
        baseline = baseline_for(
            caller, native, like, origin.has_weight or (origin.in_model and (is_linear or is_attention))
        )
        out_dtype = native.dtype if native.by_autocast else None
        keywords = Keywords(op, require, out_dtype=out_dtype, baseline=baseline, is_layer=origin.has_weight)
        is_estimated = native.precision is Precision.TF32_F32 and baseline is Baseline.ACCURATE
        return keywords._replace(is_estimated=is_estimated, component=origin.component, within=origin.within)

    def _ours_or_passed_on(
        self,
        ours: Function,
        routes: Sequence[Route],
        keywords: Keywords,
        tensors: Sequence[Any],
        has_own_gradients: bool = True,
    ) -> Verdict:
        native, has_gradients = self.native, torch.is_grad_enabled() and requires_grad(*tensors)
        if not routes:
            return NO_GAIN
        outlook = max(outlook_for(route, native, has_gradients) for route in routes)
        return verdict_on(ours, routes, outlook, native, keywords.op, self.is_timed, has_own_gradients)
