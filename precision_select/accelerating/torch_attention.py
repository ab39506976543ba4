"""Whether fused attention gets 16-bit inputs, and which."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..arrays import torch_internals as internals
from ..arrays.torch_tensors import TORCH, torch_dtype
from ..dtypes import F32
from ..policies.order import Chooser
from ..policies.overrides import CLASS
from ..policies.problem import Decision, Operand, Problem
from ..precisions import TRAITS, Guard, Precision
from ..runtime.options import Keywords, Options, resolve
from ..runtime.recorders import Basis, Kind, recorders, timed
from ..runtime.requests import chooser_for, decide
from ..runtime.settings import Snapshot, snapshot
from ..specs import broadcasts_to
from ..torch.attention import Attention, in_guarded_f16, unscaled
from .consents import Origin
from .leaving import Left, run_in
from .torch_offers import Offer, Repeat, places_among
from .torch_taking import Native, native_for, report

# So few queries against more keys are a step of decoding, which takes less time than converting the cache would.
_DECODING_QUERIES = 8
_NOMINAL = Problem(Operand(F32), Operand(F32), batch=1, m=1024, n=1024, k=64, out_dtype=F32)


def attention(
    original: Callable[..., Any],
    origin: Origin,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    native = native_for(query, key, value)
    if native and not native.by_autocast and native.dtype is not torch.float32:
        return Left("only float32 attention is lowered", True, origin.attention)
    if not native or min(query.ndim, key.ndim) < 3:
        return Left.NOW
    options = resolve(snapshot(), Keywords(origin.attention))
    is_decoding = _is_decoding(internals.likely_size(query.shape[-2]), internals.likely_size(key.shape[-2]))
    device = query.device.index if query.is_cuda else None
    decision, insists = _decided(options, device, is_decoding)
    traits = TRAITS[decision.precision]
    dtype, is_guarded = torch_dtype(traits.input_dtype), traits.guard is not Guard.NONE
    # Autocast's own attention will do, unless that is FP16 without a guard.
    is_autocasts = native.by_autocast and not insists and not (is_guarded and native.dtype is torch.float16)
    observation = origin.attention, decision, options.prints
    if is_autocasts or dtype is native.dtype is torch.float32:
        report(*observation)
        cause = "autocast has lowered it" if is_autocasts else "it stays in FP32"
        return Left(cause, True, origin.attention, run_in(native.precision, decision, cause), _basis(call, options))
    if not _is_ordinary(call, native):
        return Left.NOW
    return _Lowering(call, original, dtype, is_guarded, native.dtype, observation, options)


def without_cache(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each step of decoding has more keys than the last, so a verdict on one must rest on its queries alone."""
    if (
        len(given) < 3
        or not type(given[0]) is type(given[1]) is torch.Tensor
        or given[0].is_nested
        or given[1].is_nested
    ):
        return given
    queries, keys = given[0].shape, given[1].shape
    return given[:1] if len(queries) == len(keys) > 2 and _is_decoding(queries[-2], keys[-2]) else given


def _is_decoding(queries: int, keys: int) -> bool:
    return queries <= _DECODING_QUERIES and queries < keys


@dataclasses.dataclass
class _Lowering(Offer, Repeat):
    call: Attention
    fused: Callable[..., Any]
    dtype: Any
    is_guarded: bool
    out_dtype: Any
    observation: tuple[str, Decision, bool]
    options: Options
    places: list[int | None] | None = None

    def make(self, given: tuple[Any, ...]) -> tuple[Any, Repeat | Left]:
        result, places = self._run(self.call), places_among(given, self.call[:4])
        if places is None or internals.is_intercepted() or without_cache(given) is not given:
            return result, Left.NOW
        return result, dataclasses.replace(self, call=Attention(None, None, None, None, *self.call[4:]), places=places)

    def __call__(self, given: tuple[Any, ...], settings: Snapshot) -> Any:
        query, key, value, mask = [None if place is None else given[place] for place in self.places or ()]
        return self._run(Attention(query, key, value, mask, *self.call[4:]))

    def _run(self, call: Attention) -> Any:
        if self.is_guarded and not _can_guard():
            return Left.NOW
        report(*self.observation)
        if not recorders or internals.is_traced():
            return self._lowered(call)
        (op, decision, _), device = self.observation, call.query.device.index if call.query.is_cuda else None
        shapes, dtypes = [tuple(x.shape) for x in call[:3]], [str(x.dtype).removeprefix("torch.") for x in call[:3]]
        kind = Kind(shapes, dtypes, device, decision, _basis(call, self.options))
        return timed(op, TORCH, kind, functools.partial(self._lowered, call))

    def _lowered(self, call: Attention) -> Any:
        if self.is_guarded:
            return in_guarded_f16(call, self.fused, self.out_dtype)
        return unscaled(call, self.fused, self.dtype, self.out_dtype)


def _basis(call: Attention, options: Options) -> Basis:
    """As one product with the arithmetic of both."""
    *batch, queries, channels = map(internals.likely_size, call.query.shape)
    keys, operand = internals.likely_size(call.key.shape[-2]), Operand(F32, math.prod(batch))
    problem = Problem(operand, operand, operand.matrices, queries, keys, 2 * channels, F32)
    return Basis(problem, options, queries, is_attention=True)


def _is_ordinary(call: Attention, native: Native) -> bool:
    query, key, value, mask = call[:4]
    tensors = call[:3] if mask is None else call[:4]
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
    """Transforms and kept graphs would lose the backward pass's scale. Unfused attention widens its inputs anyway."""
    if internals.is_transformed() or internals.carries_tangents() or internals.may_be_differentiated_later():
        return False
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


@functools.lru_cache(maxsize=1024)
def _decided(options: Options, device: int | None, is_decoding: bool) -> tuple[Decision, bool]:
    """The decision for a product, brought to what the fused kernels have; and whether the user has a say in it."""
    chooser = chooser_for(_NOMINAL, device, options, any_shape=True)
    request = chooser.request

    def instead(precision: Precision, source: Any, because: str) -> Decision:
        named = decide(Chooser(request._replace(precision=precision, tolerance=None, fastest=False)))
        return dataclasses.replace(named, source=source, reason=f"{precision} because {because}.")

    if request.tolerance is not None:
        is_double = bool(request.imposed and not request.imposed.admits(Precision.F32_F32))
        precision = Precision.F64_F64 if is_double else Precision.F32_F32
        return instead(precision, "requirement", "a tolerance cannot be measured in fused attention"), True
    decision = decide(chooser)
    traits, because = TRAITS[decision.precision], chooser.choose()[0].because
    if is_decoding and not (chooser.insists or (request.rule and request.rule.value == CLASS)):
        decision = instead(Precision.F32_F32, "shape", "so few queries leave attention bound by memory")
    elif traits.has_narrow_sums:
        decision = instead(Precision.F16_F32, decision.source, f"{because}; fused attention accumulates in FP32")
    elif traits.rounds_in_gemm or traits.parts > 1 or traits.is_modular:
        plain = Precision.F64_F64 if traits.is_modular else Precision.F32_F32
        decision = instead(plain, decision.source, f"{because}, which fused attention does not have")
    return decision, chooser.insists
