"""Whether fused attention gets 16-bit inputs, and which."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from ...algorithms.problem import Operand, Problem
from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import TORCH, torch_dtype
from ...caches import KIB, cached
from ...dtypes import F32
from ...policies.decisions import Decision, Source
from ...policies.op_names import Op, Site
from ...policies.order import Chooser
from ...policies.overrides import CLASS
from ...precisions import TRAITS, Guard, Precision
from ...runtime.recording.observers import observe
from ...runtime.recording.recorders import RecordedCall, recorders, timed
from ...runtime.requests import chooser_for, decide
from ...runtime.routes import NO_MEMORY
from ...runtime.settings.options import Keywords, Options, resolve
from ...specs import broadcasts_to
from ...torch.attention.fused import Attention, in_guarded_f16, unscaled
from ...torch.flags import PRECISIONS
from ..catching import Caller, Operation
from ..verdicts import UNSUPPORTED, Native, PassedOn, Taken, Verdict, left_to
from .keys import key_of
from .native import baseline_for, native_for

# So few queries against more keys are a step of decoding, which takes less time than converting the cache would.
_DECODING_QUERIES = 8
_NOMINAL = Problem(Operand(F32), Operand(F32), batch=1, m=1024, n=1024, k=64, out_dtype=F32)


def attention_op(op: Op) -> str:
    path = op.path if isinstance(op, Site) else op
    return f"{path}.attention" if path else "attention"


def _key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """Each step of decoding has more keys than the last, so a verdict on one must rest on its queries alone."""
    if len(arguments) > 2 and type(query := arguments[0]) is type(key := arguments[1]) is torch.Tensor:
        is_dense = not (query.is_nested or key.is_nested)
        if is_dense and query.ndim == key.ndim > 2 and _is_decoding(query.shape[-2], key.shape[-2]):
            mask = arguments[3] if len(arguments) > 3 else keywords.get("attn_mask")
            return (of_query := key_of((query,), {})) and (of_query, getattr(mask, "dtype", None))
    return key_of(arguments, keywords)


def _is_negligible(arguments: tuple[Any, ...]) -> bool:
    """Whether it is a step of decoding, or is not in float32."""
    if len(arguments) < 3 or not type(query := arguments[0]) is type(key := arguments[1]) is torch.Tensor:
        return False
    if query.dtype is not torch.float32 and not internals.is_any_autocast_enabled():
        return True
    try:
        queries = query.shape[-2]
        return type(queries) is int and _is_decoding(queries, key.shape[-2])
    except (IndexError, RuntimeError):  # too few axes, or nested
        return False


def _is_decoding(queries: int, keys: int) -> bool:
    return queries <= _DECODING_QUERIES and queries < keys


def _decide(caller: Caller, call: Attention, is_remembered: bool = True) -> Verdict:
    query, op, native = call.query, attention_op(caller.op), native_for(caller, *call.inputs)
    native = native and native._replace(precision=PRECISIONS[native.dtype])  # fused attention reads no flags
    if native and not native.by_autocast and native.dtype is not torch.float32:
        return PassedOn("only float32 attention is lowered", op)
    if not native or min(query.ndim, call.key.ndim) < 3:
        return UNSUPPORTED
    baseline = baseline_for(caller, native, query, caller.origin.in_model)
    options = resolve(caller.settings, Keywords(op, baseline=baseline, component=caller.origin.component))
    is_decoding = _is_decoding(internals.likely_size(query.shape[-2]), internals.likely_size(call.key.shape[-2]))
    device = query.device.index if query.is_cuda else None
    is_compiled = internals.is_intercepted() and internals.is_compiled()
    has_added_mask = isinstance(call.attn_mask, torch.Tensor) and call.has_added_mask
    decision, insists = _decision(options, device, is_decoding, is_compiled, has_added_mask)
    traits = TRAITS[decision.precision]
    dtype, is_guarded = torch_dtype(traits.input_dtype), traits.guard is not Guard.NONE
    # Autocast's own attention will do, unless that is FP16 without a guard.
    is_autocasts = native.by_autocast and not insists and not (is_guarded and native.dtype is torch.float16)
    recorded = _recorded(call, decision, options) if caller.is_watched else None
    if is_autocasts or dtype is native.dtype is torch.float32:
        return left_to(native, "autocast has lowered it" if is_autocasts else "it stays in FP32", op, recorded)

    def without_memory() -> PassedOn | None:
        return left_to(native, NO_MEMORY, op, recorded) if dtype.itemsize <= native.dtype.itemsize else None

    if is_decoding and is_remembered:
        return Taken.of(functools.partial(_decide_each_step, caller), without_memory)
    if not _is_ordinary(call, native):
        return UNSUPPORTED

    def lowered(call: Attention) -> Any:
        call = call.trimmed()
        if is_guarded:
            return in_guarded_f16(call, caller.original, native.dtype)
        return unscaled(call, caller.original, dtype, native.dtype)

    is_fused = _fusion_test(dtype)

    def run(call: Attention) -> Any:
        if is_guarded and not _can_guard():
            return UNSUPPORTED
        if dtype.itemsize == 2 and not is_fused(call):
            return left_to(native, "no fused kernel would take it in 16 bits", op, recorded)
        if recorded is None or internals.is_traced():
            return lowered(call)
        observe(op, decision, None, options.prints)
        work = functools.partial(lowered, call)
        return timed(op, TORCH, recorded, work) if recorders else work()

    return Taken.of(run, without_memory)


def _fusion_test(dtype: Any) -> Callable[[Attention], bool]:
    """For calls of one shape, whether a fused kernel takes them in this type. Unfused attention widens it again."""
    cuda, known = torch.backends.cuda, dict[Hashable, bool]()

    def is_fused(call: Attention) -> bool:
        enabled = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
        if call.query.ndim != 4 or not any(enabled):
            return False
        if not call.query.is_cuda or internals.is_intercepted():  # it is imitated, or tensors are only stand-ins
            return True
        tensors = *call.inputs, call.attn_mask
        trains = torch.is_grad_enabled() and tuple([x is not None and x.requires_grad for x in tensors])
        if (answer := known.get((enabled, trains))) is None:
            *inputs, mask = (x if x is None else _stand_in(x, dtype) for x in tensors)
            answer = known[enabled, trains] = call.run_on(inputs, mask, internals.has_fused_attention)
        return answer

    return is_fused


def _stand_in(tensor: Any, dtype: Any) -> Any:
    """It has the shape, but the memory of only one row."""
    row = tensor.new_empty(tensor.shape[-1], dtype=dtype if tensor.is_floating_point() else tensor.dtype)
    return row.requires_grad_(tensor.requires_grad).expand(tensor.shape)


def _decide_each_step(caller: Caller, call: Attention) -> Any:
    """The remembered verdict has seen only the queries, and we must not run anything that PyTorch would refuse."""
    verdict = _decide(caller, call, is_remembered=False)
    return verdict if isinstance(verdict, PassedOn) else verdict(call)


def _recorded(call: Attention, decision: Decision, options: Options) -> RecordedCall:
    """For `tune` it counts as one product that has the arithmetic of both."""
    *batch, queries, channels = map(internals.likely_size, call.query.shape)
    keys, operand = internals.likely_size(call.key.shape[-2]), Operand(F32, math.prod(batch))
    return RecordedCall(
        shapes=[tuple(x.shape) for x in call.inputs],
        dtypes=[str(x.dtype).removeprefix("torch.") for x in call.inputs],
        device=call.query.device.index if call.query.is_cuda else None,
        decision=decision,
        problem=Problem(operand, operand, operand.matrices, queries, keys, 2 * channels, F32),
        options=options,
        is_attention=True,
    )


def _is_ordinary(call: Attention, native: Native) -> bool:
    (query, key, value), mask = call.inputs, call.attn_mask
    tensors = call.inputs if mask is None else (*call.inputs, mask)
    for x in tensors:
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested or internals.is_wrapper(x):
            return False
        if x.device != query.device or not (x.is_cuda or x.is_cpu) or x.numel() == 0:
            return False
    if not (3 <= query.ndim == key.ndim == value.ndim and key.shape[:-1] == value.shape[:-1]):
        return False
    heads, key_heads = query.shape[-3], key.shape[-3]
    if query.shape[:-3] != key.shape[:-3] or (heads % key_heads if call.enable_gqa else heads != key_heads):
        return False
    if mask is not None:
        fits = broadcasts_to(mask.shape, (*query.shape[:-1], key.shape[-2]))
        is_known = mask.dtype in (torch.bool, torch.float32) or (native.by_autocast and mask.dtype is native.dtype)
        if not (fits and mask.ndim >= 2 and is_known) or call.is_causal:
            return False
    # Some 16-bit kernels give NaN for a scale that is not positive.
    has_usual_scale = call.scale is None or (not isinstance(call.scale, torch.Tensor) and call.scale > 0)
    return query.shape[-1] == key.shape[-1] and has_usual_scale


def _can_guard() -> bool:
    """Transforms and exported graphs would lose the gradient's scale."""
    return not (internals.is_transformed() or internals.carries_tangents() or internals.may_be_differentiated_later())


@cached(2 * KIB)
def _decision(
    options: Options, device: int | None, is_decoding: bool, is_compiled: bool, has_added_mask: bool
) -> tuple[Decision, bool]:
    """The decision that a product would get, as near as the fused kernels have it, and whether it was asked for."""
    chooser = chooser_for(_NOMINAL, device, options, any_shape=True)
    request = chooser.request

    def instead(precision: Precision, source: Source, because: str) -> Decision:
        named = decide(Chooser(replace(request, precision=precision, tolerance=None, fastest=False)))
        return dataclasses.replace(named, source=source, reason=f"{precision} because {because}.")

    if request.tolerance is not None:
        is_double = bool(request.imposed and not request.imposed.admits(Precision.F32_F32))
        precision = Precision.F64_F64 if is_double else Precision.F32_F32
        return instead(precision, "requirement", "a tolerance cannot be measured in fused attention"), True
    decision = decide(chooser)
    traits, because = TRAITS[decision.precision], chooser.choose()[0].because
    if is_decoding and not (chooser.insists or (request.rule and request.rule.value == CLASS)):
        decision = instead(Precision.F32_F32, "shape", "so few queries leave attention bound by memory")
    elif is_compiled and traits.has_narrow_sums and not (chooser.insists or request.lack(Precision.BF16_F32)):
        decision = instead(Precision.BF16_F32, "shape", "the compiler fuses a cast, but not the guard's passes")
    elif has_added_mask and TRAITS[traits.in_attention or decision.precision].guard is not Guard.NONE:
        # A row that is masked whole averages the masked values, which may be too large to share a scale with others.
        wider = Precision.F32_F32 if chooser.insists or request.lack(Precision.BF16_F32) else Precision.BF16_F32
        decision = instead(wider, "shape", "FP16 lacks the range for an added mask")
    elif traits.in_attention:
        lack = (
            "; fused attention accumulates in FP32"
            if traits.has_narrow_sums
            else ", which fused attention does not have"
        )
        decision = instead(traits.in_attention, decision.source, because + lack)
    return decision, chooser.insists


_PLACES = [f"{owner}:scaled_dot_product_attention" for owner in ("torch.nn.functional", internals.NN_FUNCTIONS)]
OPERATION = Operation(_PLACES, Attention, _decide, _key_of, is_negligible=_is_negligible, is_layer=True)
