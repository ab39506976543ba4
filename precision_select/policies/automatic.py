"""The choice when nobody names a precision: class, calibration and shape."""

from dataclasses import dataclass

from ..hardware.catalogue import typical_rates
from ..hardware.gpu import Gpu, GpuClass
from ..hardware.rates import Rates
from ..precisions import TRAITS, Precision, is_tiny_batch
from .cost import predicted_us
from .defaults import class_default, lack
from .problem import Problem, Source

# A lower precision has to be predicted this much faster to be worth its error.
_WORTHWHILE_GAIN = 1.03
_TINY_LAUNCHES = 4.5
_THIN_K = 4


@dataclass(frozen=True)
class Choice:
    precision: Precision
    source: Source
    because: str


def _by_class(problem: Problem, gpu: Gpu) -> Choice:
    precision = class_default(problem, gpu, gpu.gpu_class == GpuClass.GEFORCE)
    if problem.own_precision:
        because = "float64 and complex operands keep their own precision"
    elif not gpu.tensor_cores:
        because = f"{gpu.name} has no tensor cores, so 16-bit inputs would be slower"
    elif precision is Precision.F16_F16:
        because = f"{gpu.name} is a GeForce card, which runs FP32 accumulation at half rate"
    elif gpu.gpu_class == GpuClass.GEFORCE:
        because = "bfloat16 operands keep FP32 accumulation, on GeForce cards too"
    elif gpu.gpu_class == GpuClass.UNKNOWN:
        because = f"{gpu.name} is of no known class, so it takes the professional default"
    else:
        because = f"{gpu.name} is a {gpu.gpu_class} card, which pays nothing for FP32 accumulation"
    return Choice(precision, "class", because)


def by_card(problem: Problem, gpu: Gpu, measured: Rates | None) -> Choice:
    """The class's default, unless calibration contradicts it."""
    choice = _by_class(problem, gpu)
    if measured:
        penalty = measured.f32_accumulate_penalty
        if (precision := class_default(problem, gpu, penalty)) is not choice.precision:
            because = f"calibration found that {gpu.name} pays {'a' if penalty else 'no'} penalty"
            choice = Choice(precision, "calibration", f"{because} for FP32 accumulation")
    return choice


def by_shape(problem: Problem, default: Precision, gpu: Gpu, measured: Rates | None) -> Choice | None:
    """A more accurate substitute, where the default would gain no time over it."""
    if not TRAITS[default].tensor_cores:
        return None
    if problem.is_fused_in(Precision.F32_F32):
        return Choice(Precision.F32_F32, "shape", "so few rows leave the product bound by memory")
    rates = measured or typical_rates(gpu)

    def time(precision: Precision) -> float:
        return predicted_us(problem, precision, TRAITS[precision].longest_piece, rates)

    choice = None
    if default is Precision.F16_F16:
        wider = class_default(problem, gpu, f32_accumulate_penalty=False)
        if time(wider) <= _WORTHWHILE_GAIN * time(default):
            choice = Choice(wider, "shape", "FP16 accumulation would gain no time at this shape")
    if problem.is_float32:
        in_place = Precision.F32_F32 if lack(gpu, Precision.TF32_F32) else Precision.TF32_F32
        # Tiny: so little arithmetic that launches, or just reading the operands, take longer.
        is_thin = min(problem.m, problem.n) == 1 or problem.k <= _THIN_K
        is_tiny = is_thin or is_tiny_batch(problem.batch, problem.m, problem.n, problem.k)
        if is_tiny or time(Precision.F32_F32) <= _TINY_LAUNCHES * rates.launch_us:
            return Choice(Precision.F32_F32, "shape", "the arithmetic is too little for a lower precision to gain time")
        if time(in_place) <= _WORTHWHILE_GAIN * time(choice.precision if choice else default):
            return Choice(in_place, "shape", "converting the operands would cost the time that it saves")
    return choice
