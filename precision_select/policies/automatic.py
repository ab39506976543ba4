"""The choice when nobody names a precision: by class, calibration, shape and timing."""

from ..algorithms.plain.tiny import is_tiny_batch
from ..algorithms.problem import Fp16Sums, Problem
from ..dtypes import BF16, F16
from ..hardware.gpu import Gpu, GpuClass
from ..hardware.rates import Rates
from ..precisions import TRAITS, Precision
from .contests import Contest
from .decisions import Choice
from .estimates import Estimates
from .request import Baseline, Request, lack

# A lower precision has to be predicted this much faster to be worth its error.
WORTHWHILE_GAIN = 1.03
_TINY_LAUNCHES = 4.5
_THIN_K = 4
# So little arithmetic that launches, or just reading the operands, take longer.
_TINY = Choice(Precision.F32_F32, "shape", "the arithmetic is too little for a lower precision to gain time")


def _by_class(problem: Problem, gpu: Gpu, lowers_bf16: bool) -> Choice:
    precision = class_default(problem, gpu, gpu.gpu_class == GpuClass.GEFORCE, lowers_bf16)
    if problem.own_precision:
        because = "float64 and complex operands keep their own precision"
    elif not gpu.tensor_cores:
        because = f"{gpu.name} has no tensor cores, so 16-bit inputs would be slower"
    elif TRAITS[precision].has_narrow_sums:
        because = f"{gpu.name} is a GeForce card, which runs FP32 accumulation at half rate"
    elif gpu.gpu_class == GpuClass.GEFORCE and problem.fp16_sums is Fp16Sums.UNSAFE:
        because = f"our kernel for FP16 sums needs Triton and capability 8.0, so {gpu.name} keeps FP32 accumulation"
    elif gpu.gpu_class == GpuClass.GEFORCE:
        because = "bfloat16 operands keep FP32 accumulation here, on GeForce cards too"
    elif gpu.gpu_class == GpuClass.UNKNOWN:
        because = f"{gpu.name} is of no known class, so it takes the professional default"
    else:
        because = f"{gpu.name} is a {gpu.gpu_class} card, which pays nothing for FP32 accumulation"
    return Choice(precision, "class", because)


def by_card(problem: Problem, gpu: Gpu, measured: Rates | None, lowers_bf16: bool) -> Choice:
    """The class's default, unless calibration contradicts it."""
    choice = _by_class(problem, gpu, lowers_bf16)
    if measured:
        penalty = measured.f32_accumulate_penalty
        if (precision := class_default(problem, gpu, penalty, lowers_bf16)) is not choice.precision:
            because = f"calibration found that {gpu.name} pays {'a' if penalty else 'no'} penalty"
            choice = Choice(precision, "calibration", f"{because} for FP32 accumulation")
    return choice


class ShapeRule:
    """A more accurate substitute, where the default would gain no time over it."""

    def __init__(self, problem: Problem, default: Precision, gpu: Gpu, estimates: Estimates) -> None:
        self._default, self._estimates = default, estimates
        self._certain = self._wider = self._in_place = None
        self._shares_casts = False  # BF16 then beats TF32, whatever their launches cost
        if not TRAITS[default].tensor_cores:
            return
        if problem.is_fused_in(Precision.F32_F32):
            self._certain = Choice(Precision.F32_F32, "shape", "so few rows leave the product bound by memory")
        if TRAITS[default].has_narrow_sums:
            wider = class_default(problem, gpu, f32_accumulate_penalty=False)
            self._wider = Choice(wider, "shape", "FP16 accumulation would gain no time at this shape")
        if problem.is_float32:
            in_place = Precision.F32_F32 if lack(gpu, Precision.TF32_F32) else Precision.TF32_F32
            self._in_place = Choice(in_place, "shape", "converting the operands would cost the time that it saves")
            self._shares_casts = problem.has_free_cast and not lack(gpu, Precision.BF16_F32)
            is_thin = min(problem.stacked * problem.m, problem.n) == 1 or problem.k <= _THIN_K
            if is_thin or is_tiny_batch(problem.batch, problem.m, problem.n, problem.k):
                self._certain = _TINY

    def substitute(self, rows: int) -> Choice | None:
        if self._certain or not (self._wider or self._in_place):
            return self._certain

        def time(precision: Precision) -> float:
            return self._estimates.time_us(self._estimates.usual(precision), rows)

        if self._in_place and time(Precision.F32_F32) <= _TINY_LAUNCHES * self._estimates.rates.launch_us:
            return _TINY
        choice, to_beat = None, time(self._default)
        for candidate in (self._wider, None if self._shares_casts else self._in_place):
            if candidate and (own := time(candidate.precision)) <= WORTHWHILE_GAIN * to_beat:
                choice, to_beat = candidate, own
        return choice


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
    # Short sums add next to nothing to the rounding of a bfloat16 result.
    lowers_bf16 = lowers_bf16 or (problem.fp16_sums.may_be_short and problem.out_dtype == BF16)
    may_narrow = problem.is_quantized or (
        problem.fp16_sums is not Fp16Sums.UNSAFE and (has_f16 or lowers_bf16 or not has_bf16)
    )
    if f32_accumulate_penalty and may_narrow:
        return Precision.F16_F16
    if has_f16 or lack(gpu, Precision.BF16_F32):
        return Precision.F16_F32
    return Precision.BF16_F32


class SumsRule:
    """FP16 sums are only proposed by a card's class or rates. They run if they are measured to be faster."""

    def __init__(self, request: Request, estimates: Estimates) -> None:
        problem, gpu, lowers_bf16 = request.problem, request.gpu, request.baseline is Baseline.FAST
        self._wide, self._narrow = (class_default(problem, gpu, penalty, lowers_bf16) for penalty in (False, True))
        self._contest = Contest(
            request, estimates, [estimates.usual(self._wide), *estimates.usual(self._narrow).variants()]
        )

    @staticmethod
    def applies(request: Request) -> bool:
        """To an automatic choice."""
        if not (request.timings and request.gpu) or (request.any_shape and not request.is_preparing):
            return False
        has_penalty = request.measured is not None and request.measured.f32_accumulate_penalty
        return (has_penalty or request.gpu.gpu_class == GpuClass.GEFORCE) and request.baseline is not Baseline.AUTOCAST

    def measured(self, choice: Choice, rows: int) -> Choice:
        is_open = self._wide is not self._narrow and choice.precision in (self._wide, self._narrow)
        if not (is_open and (outcome := self._contest.outcome(rows))):
            return choice
        method, timing = outcome
        if method.precision is choice.precision:
            return choice._replace(because=f"{choice.because}, and {timing}", method=method, measured_gain=timing.gain)
        return Choice(method.precision, "calibration", str(timing), method, timing.gain)
