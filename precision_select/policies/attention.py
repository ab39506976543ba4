"""The choice for fused attention: BF16, FP32's accuracy on our FP16 parts, or PyTorch's FP32 or FP64."""

from typing import NamedTuple

from ..algorithms.registry import stored_method
from ..dtypes import F32
from ..precisions import TRAITS, Precision
from .decisions import Decision, Source
from .overrides import AUTO, CLASS
from .request import Baseline, Situation

BF16, PARTS, FP32, FP64 = Precision.BF16_F32, Precision.SPLIT_F32, Precision.F32_F32, Precision.F64_F64
# On ordinary scores. A score's error grows with its size.
_ERRORS = {BF16: 1.2e-2, PARTS: 1e-6, FP32: 1e-6, FP64: 1e-7}


class AttentionChoice(NamedTuple):
    """`PARTS` is only proposed, as FP32 is as good, unless the user has named our kernel."""

    precision: Precision
    source: Source
    because: str
    insists: bool = False  # it was asked for, so it also replaces autocast's 16 bits
    is_named: bool = False  # time does not count

    def decision(self, situation: Situation) -> Decision:
        method = stored_method(self.precision, certified=self.precision is PARTS)
        reason = f"{self.precision} because {self.because}."
        return Decision(self.precision, F32, situation.gpu, _ERRORS[self.precision], False, self.source, reason, method)


def choose_for_attention(situation: Situation, is_decoding: bool) -> AttentionChoice:
    choice, floor = _preferred(situation, is_decoding), situation.stated_floor
    if floor and not floor.admits(choice.precision):
        return AttentionChoice(floor.least, "requirement", floor.origin, insists=True)
    if choice.precision is BF16 and (missing := situation.lack(BF16)):
        return choice._replace(precision=FP32, because=f"{choice.because}, but {missing}")
    if choice.precision is not PARTS:
        return choice
    if is_decoding:
        return choice._replace(precision=FP32, source="shape", because="so few queries leave attention bound by memory")
    if situation.gpu is None and not choice.is_named:
        return choice._replace(precision=FP32, because="the host computes in the operands' own precision")
    if missing := situation.lack(Precision.SPLIT_TF32):  # that is the name of short sums on FP16 parts
        return choice._replace(precision=FP32, because=missing)
    return choice


def _preferred(situation: Situation, is_decoding: bool) -> AttentionChoice:
    rule = situation.rule if situation.rule and situation.rule.value != AUTO else None
    if situation.tolerance is not None:
        return AttentionChoice(PARTS, "requirement", "a tolerance cannot be measured in fused attention", insists=True)
    if rule and isinstance(named := rule.value, Precision):
        traits = TRAITS[named]
        if "f32" in traits.provides:
            return AttentionChoice(FP32 if named is FP32 else FP64, rule.source, str(rule), insists=True)
        if named is BF16 or traits.is_coarse:
            return AttentionChoice(BF16, rule.source, str(rule), insists=True)
        because = f"{rule}, and attention has nothing between BF16 and FP32's accuracy"
        is_named = named is Precision.SPLIT_TF32
        return AttentionChoice(PARTS, rule.source, str(rule) if is_named else because, True, is_named)
    if rule and rule.value != CLASS:
        return AttentionChoice(PARTS, rule.source, str(rule), insists=True)
    if not rule and situation.baseline is Baseline.FP32:
        return AttentionChoice(PARTS, "requirement", "the program asks for FP32", insists=True)
    if situation.gpu and (rule or (situation.baseline is not Baseline.ACCURATE and not is_decoding)):
        return AttentionChoice(BF16, "class", "attention is lowered to BF16 on every card that has it")
    return AttentionChoice(PARTS, "class", "a block keeps attention accurate")
