"""Whether fused attention runs on our kernels, in BF16, or as PyTorch would run it."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ...algorithms.attention.problem import AttentionProblem
from ...algorithms.attention.tilings import MOST_WIDTH
from ...arrays import torch_internals as internals
from ...arrays.torch_tensors import TORCH, placement, torch_dtype
from ...errors import UnavailableError
from ...policies.attention import FP32, PARTS, AttentionChoice, choose_for_attention
from ...policies.contests import LEAST_LAUNCHES
from ...policies.estimates import rates_in
from ...policies.op_names import Op, Site
from ...policies.request import Situation
from ...runtime.recording.observers import observe
from ...runtime.recording.recorders import RecordedCall, recorders, start, stop
from ...runtime.requests import situation_of, warn_once
from ...runtime.routes import NO_MEMORY
from ...runtime.settings.options import Keywords, resolve
from ...specs import broadcasts_to
from ...torch.attention import accurate
from ...torch.attention.arguments import Attention
from ...torch.attention.lowered import in_type
from ...torch.flags import PRECISIONS
from ..catching import Caller, Operation
from ..gains import Outlook
from ..verdicts import NO_GAIN, UNSUPPORTED, Native, PassedOn, Proposal, Taken, Verdict, left_to
from .handover import is_eager_or_compiled
from .keys import key_of
from .native import baseline_for, native_for

# So few queries against more keys are a step of decoding, which takes less time than converting the cache would.
_DECODING_QUERIES = 8
_cuda = torch.backends.cuda


def attention_op(op: Op) -> str:
    path = op.path if isinstance(op, Site) else op
    return f"{path}.attention" if path else "attention"


def _key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """Each step of decoding has more keys than the last, so a verdict on one must rest on its queries alone."""
    if len(arguments) > 2 and type(query := arguments[0]) is type(key := arguments[1]) is torch.Tensor:
        has_sizes = not (query.is_nested or key.is_nested or internals.is_jit_traced())
        if has_sizes and query.ndim == key.ndim > 2 and _is_decoding(query.shape[-2], key.shape[-2]):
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
        return PassedOn("only float32 attention is ours to run", op)
    if not native or min(query.ndim, call.key.ndim) < 3:
        return UNSUPPORTED
    baseline = baseline_for(caller, native, query, caller.origin.in_model)
    options = resolve(caller.settings, Keywords(op, baseline=baseline, component=caller.origin.component))
    problem, device = _problem_of(call), query.device.index if query.is_cuda else None
    situation, is_decoding = situation_of(options, device), _is_decoding(problem.queries, problem.keys)
    choice = choose_for_attention(situation, is_decoding)
    if choice.precision is PARTS and native.by_autocast:
        choice = choice._replace(precision=FP32)
    recorded = None
    if caller.is_watched:
        shapes = [tuple(x.shape) for x in call.inputs]
        dtypes = [str(x.dtype).removeprefix("torch.") for x in call.inputs]
        recorded = RecordedCall(shapes, dtypes, device, choice.decision(situation), options=options, attention=problem)
    decided = _DecidedAttention(caller, op, native, recorded)
    if native.by_autocast and not choice.insists:
        return decided.left("autocast has lowered it")
    if choice.precision is FP32 and native.dtype is torch.float32:
        return decided.left(choice.because)
    if is_decoding and is_remembered:
        return Taken.of(functools.partial(_decide_each_step, caller), lambda: decided.without_memory(choice))
    if not _is_ordinary(call, native):
        return UNSUPPORTED
    return (
        decided.on_parts(call, problem, choice, situation)
        if choice.precision is PARTS
        else decided.converted(call, choice)
    )


def _problem_of(call: Attention) -> AttentionProblem:
    (*heads, queries, width), (*key_heads, keys, _) = (map(internals.likely_size, x.shape) for x in call.inputs[:2])
    width = max(width, *map(internals.likely_size, call.value.shape[-1:]))
    return AttentionProblem(math.prod(heads), math.prod(key_heads), queries, keys, width, bool(call.is_causal))


class _DecidedAttention(NamedTuple):
    caller: Caller
    op: Op
    native: Native
    recorded: RecordedCall | None  # if anyone is watching

    def left(self, cause: str) -> PassedOn:
        return left_to(self.native, cause, self.op, self.recorded)

    def without_memory(self, choice: AttentionChoice) -> PassedOn | None:
        """None where PyTorch's own would be less accurate than was asked for."""
        return self.left(NO_MEMORY) if choice.precision.input_dtype.itemsize <= self.native.dtype.itemsize else None

    def converted(self, call: Attention, choice: AttentionChoice) -> Verdict:
        dtype = torch_dtype(choice.precision.input_dtype)
        if call.scale is not None and call.scale <= 0:  # some 16-bit kernels give NaN then
            return UNSUPPORTED
        is_fused = _fusion_test(dtype)

        def run(call: Attention) -> Any:
            if dtype.itemsize == 2 and not is_fused(call):
                return self.left("no fused kernel would take it in 16 bits")
            return self._watched(
                lambda: (in_type(call.trimmed(), self.caller.original, dtype, self.native.dtype), None)
            )

        return Taken.of(run, lambda: self.without_memory(choice))

    def on_parts(
        self, call: Attention, problem: AttentionProblem, choice: AttentionChoice, situation: Situation
    ) -> Verdict:
        if cause := _why_not_on_parts(call, problem):
            return self.left(cause)
        proposal = None
        if not choice.is_named:
            rates, timings = rates_in(situation), situation.timings
            theirs_us, ours_us = (problem.time_us(precision, rates) for precision in (FP32, PARTS))
            outlook = Outlook.of(theirs_us / ours_us)
            if theirs_us < LEAST_LAUNCHES * rates.launch_us or not outlook.is_worth_trying(bool(timings)):
                return self.left(NO_GAIN.cause)
            lost = functools.partial(left_to, self.native, op=self.op, decided=self.recorded, source="calibration")
            proposal = Proposal("FP16 parts", timings, theirs_us, outlook is Outlook.LIKELY, lost) if timings else None
        return Taken.of(self._run_on_parts, lambda: self.without_memory(choice), proposal)

    def _run_on_parts(self, call: Attention) -> Any:
        if not (_cuda.flash_sdp_enabled() and _cuda.mem_efficient_sdp_enabled() and _cuda.math_sdp_enabled()):
            return self.left("the program has chosen a back end")
        if not _is_on_card(call):
            return self._watched(lambda: (accurate.imitate(call, self.caller.original), None))
        if not (internals.is_intercepted() or all(placement(x)[0] for x in call.tensors)):
            return UNSUPPORTED
        try:
            return self._watched(functools.partial(accurate.attend, call, _is_fused_in_fp32(call)))
        except UnavailableError as error:
            warn_once(f"attention stays PyTorch's, as we {error}")
            return self.left("our kernels cannot be compiled")

    def _watched(self, work: Callable[[], tuple[Any, Any]]) -> Any:
        """The work gives the result, and on parts the key heads' doubts. A recording waits for those."""
        if (recorded := self.recorded) is None or internals.is_traced():
            return work()[0]
        assert recorded.decision and recorded.options
        observe(self.op, recorded.decision, None, recorded.options.prints)
        if not recorders:
            return work()[0]
        started = start(TORCH, recorded.device)
        result, doubts = work()
        if doubts is not None and not (doubts.is_cuda and torch.cuda.is_current_stream_capturing()) and doubts.any():
            recorded = recorded.as_run_in(FP32, "FP16 parts cannot hold some heads' data, so those were computed again")
        stop(started, self.op, recorded)
        return result


def _is_on_card(call: Attention) -> bool:
    return call.query.is_cuda


def _why_not_on_parts(call: Attention, problem: AttentionProblem) -> str | None:
    causes = {
        "it has dropout": call.dropout_p != 0,
        "its mask needs a gradient": call.attn_mask is not None
        and call.attn_mask.requires_grad
        and torch.is_grad_enabled(),
        f"its heads are wider than {MOST_WIDTH}": problem.width > MOST_WIDTH,
        "it has more than four axes": call.query.ndim > 4,
        "a tracer or transform has to see it": not is_eager_or_compiled(),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _is_fused_in_fp32(call: Attention) -> bool:
    """Whether PyTorch would use a fused kernel. It cannot be asked about the compiler's stand-ins."""
    if not internals.is_intercepted():
        return call.run_on(call.inputs, call.attn_mask, internals.has_fused_attention)
    query, key, value = call.inputs
    return bool(query.ndim == 4 and query.shape[1] == key.shape[1] and query.shape[3] % 4 == value.shape[3] % 4 == 0)


def _fusion_test(dtype: Any) -> Callable[[Attention], bool]:
    """For calls of one shape, whether a fused kernel takes them in this type. Unfused attention widens it again."""
    known = dict[Hashable, bool]()

    def is_fused(call: Attention) -> bool:
        enabled = _cuda.flash_sdp_enabled(), _cuda.mem_efficient_sdp_enabled(), _cuda.cudnn_sdp_enabled()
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


def _is_ordinary(call: Attention, native: Native) -> bool:
    (query, key, value), mask = call.inputs, call.attn_mask
    for x in call.tensors:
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
    return query.shape[-1] == key.shape[-1] and not isinstance(call.scale, torch.Tensor)


_PLACES = [f"{owner}:scaled_dot_product_attention" for owner in ("torch.nn.functional", internals.NN_FUNCTIONS)]
OPERATION = Operation(_PLACES, Attention, _decide, _key_of, is_negligible=_is_negligible, is_layer=True)
