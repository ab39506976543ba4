"""What each class of card gets, and what a card can run at all."""

from ..dtypes import BF16, F16
from ..hardware.gpu import Gpu
from ..precisions import TRAITS, Precision
from .problem import Problem


def class_default(
    problem: Problem, gpu: Gpu | None, f32_accumulate_penalty: bool, lowers_bf16: bool = False
) -> Precision:
    """The table of defaults. GeForce cards have the penalty; no card stands for a recent one."""
    if problem.own_precision:
        return problem.own_precision
    if gpu and not gpu.tensor_cores:
        return Precision.F32_F32
    has_f16 = problem.a.is_a(F16) or problem.b.is_a(F16)
    has_bf16 = problem.a.is_a(BF16) or problem.b.is_a(BF16)
    if f32_accumulate_penalty and (has_f16 or problem.is_quantized or lowers_bf16 or not has_bf16):
        return Precision.F16_F16
    if has_f16 or lack(gpu, Precision.BF16_F32):
        return Precision.F16_F32
    return Precision.BF16_F32


def lack(gpu: Gpu | None, precision: Precision) -> str | None:
    """Why this card cannot run this precision, if it cannot."""
    if gpu is None:
        return None
    if gpu.compute_capability < (needed := TRAITS[precision].min_capability):
        has = ".".join(map(str, gpu.compute_capability))
        return f"{precision} needs compute capability {needed[0]}.{needed[1]}, and {gpu.name} has {has}"
    if TRAITS[precision].needs_tensor_cores and not gpu.tensor_cores:
        return f"{precision} needs tensor cores, and {gpu.name} has none"
    return None
