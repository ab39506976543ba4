"""Which of CuPy's products we take: those whose precision was asked for, and those that we would run faster."""

import math
import os
from typing import NamedTuple

from ...algorithms.plain.tiny import is_tiny_batch
from ...algorithms.problem import Operand, Problem
from ...caches import cached
from ...dtypes import BF16, F16, F32, DType, is_double, promote
from ...policies.estimates import NOMINAL_SIZE
from ...policies.overrides import CLASS
from ...precisions import Precision, native_precision
from ...runtime.requests import chooser_for
from ...runtime.routes import Route
from ...runtime.settings.options import Options
from ...specs import Shape
from .. import gains
from ..verdicts import Native

# The slowest card takes under a millisecond for so many complex multiplications in FP64.
_LEAST_DOUBLE_WORK = 2**24


class Threshold(NamedTuple):
    """What a product of some types must be for us to take it."""

    work: float  # it must have more multiplications than this
    needs_gain: bool  # nobody has asked for a precision, so we must also be faster than CuPy


def native_for(a: DType, b: DType, is_batched: bool) -> Native:
    dtype = promote(a, b)
    if is_double(dtype) or (dtype in (F16, BF16) and not is_batched):
        return Native(native_precision(dtype), dtype)
    # CuPy widens a batch to FP32, and never runs one in TF32.
    asks_for_tf32 = os.environ.get("CUPY_TF32", "").strip().lstrip("0").isdecimal()
    return Native(Precision.TF32_F32 if asks_for_tf32 and not is_batched else Precision.F32_F32, dtype)


@cached()
def threshold_for(
    options: Options, a: DType, b: DType, native: Native, device: int, is_deterministic: bool
) -> Threshold:
    rule = options.rule
    problem = Problem(Operand(a), Operand(b), 1, NOMINAL_SIZE, NOMINAL_SIZE, NOMINAL_SIZE, native.dtype)
    chooser = chooser_for(problem, device, options)
    if chooser.request.tolerance is not None or (rule and rule.value == CLASS):
        return Threshold(0, False)
    is_native = chooser.choose()[0].precision is native.precision
    if chooser.insists and not (chooser.is_accurate and native.precision is problem.native_precision):
        return Threshold(math.inf if is_native else 0, False)
    if is_native and problem.own_precision and not chooser.request.timings:  # not even a large one would gain
        return Threshold(math.inf, True)
    return Threshold(gains.negligible_work(chooser.estimates.rates, native.precision, problem.is_complex), True)


def is_small_on_any_card(options: Options, native: Native, work: int) -> bool:
    """So a program of small float64 products never even asks NVML."""
    return is_double(native.dtype) and work < _LEAST_DOUBLE_WORK and not (options.rule or options.imposed)


def is_too_small(threshold: Threshold, a: Shape, b: Shape, is_batched: bool) -> bool:
    """It needs no decision, which a program whose shapes never repeat could not afford."""
    m, k, n = (a[-2] if len(a) > 1 else 1), a[-1], (b[-1] if len(b) > 1 else 1)
    batch = max(math.prod(a[:-2]), math.prod(b[:-2]))
    if threshold.needs_gain and is_batched and is_tiny_batch(batch, m, n, k):
        return False
    is_vector = not is_batched and 1 in (batch * m, n)
    return batch * m * n * k <= threshold.work or (is_vector and threshold.needs_gain)


def outlook_for(route: Route, native: Native, threshold: Threshold, is_batched: bool) -> gains.Outlook:
    problem = route.problem
    is_tiny = is_batched and problem.out_dtype == F32 and is_tiny_batch(problem.batch, route.rows, problem.n, problem.k)
    if is_tiny and threshold.needs_gain:
        return gains.Outlook.LIKELY
    is_large = problem.batch * route.rows * problem.n * problem.k > threshold.work
    return gains.outlook_for(route, native) if is_large else gains.Outlook.NO_GAIN
