"""Which of CuPy's products we take: those that the user has a say in, and those that we would run faster."""

import functools
import math
import os
from dataclasses import dataclass

from ..dtypes import BF16, F16, F32, DType, is_complex, is_double, promote
from ..policies.estimates import NOMINAL_SIZE
from ..policies.op_names import Site
from ..policies.overrides import CLASS
from ..policies.problem import Operand, Problem
from ..precisions import TRAITS, Method, Precision, is_tiny_batch
from ..runtime.options import Keywords, Options, resolve
from ..runtime.requests import chooser_for
from ..runtime.route_building import Prospect
from ..runtime.settings import Snapshot

# Our call takes the host a little longer than CuPy's, and the cost model can be off.
_WORTHWHILE_GAIN = 1.15
# Where CuPy's arithmetic takes no longer than this many launches, no decision is needed to leave it.
_LEAST_LAUNCHES = 3


@dataclass(frozen=True, eq=False)
class Stance:
    """What is known of all products with these types, under these settings, before their shapes are."""

    keywords: Keywords
    options: Options
    dtype: DType  # of the result
    # Each has two entries, as CuPy runs a single product in another way than a batch.
    native: tuple[Precision, Precision]
    least_work: tuple[float, float]  # in multiplications; up to it, a product is left
    is_by_gain: bool  # nobody has asked for anything


def stance_on(settings: Snapshot, site: Site | None, a: DType, b: DType, device: int) -> Stance:
    keywords, dtype = Keywords(site), promote(a, b)
    options, native = resolve(settings, keywords), _native(dtype)
    stance = functools.partial(Stance, keywords, options, dtype, native)
    rule = options.code_rule or options.env_rule
    if (is_double(dtype) or is_complex(dtype)) and not (rule or options.imposed):
        return stance((math.inf, math.inf), False)  # and NVML is not even asked
    problem = Problem(Operand(a), Operand(b), 1, NOMINAL_SIZE, NOMINAL_SIZE, NOMINAL_SIZE, dtype)
    chooser = chooser_for(problem, device, options)
    if chooser.request.tolerance is not None or (rule and rule.value == CLASS):
        return stance((0, 0), False)
    if chooser.insists:
        precision = chooser.choose()[0].precision
        single, batched = (math.inf if precision is own else 0 for own in native)
        return stance((single, batched), False)
    rates = chooser.estimates.rates
    single, batched = (_LEAST_LAUNCHES * rates.launch_us * rates.tflops(own) * 1e6 / 2 for own in native)
    return stance((single, batched), True)


def _native(dtype: DType) -> tuple[Precision, Precision]:
    if is_double(dtype):
        return Precision.F64_F64, Precision.F64_F64
    if dtype in (F16, BF16):  # CuPy widens a batch
        return Precision.F16_F32 if dtype == F16 else Precision.BF16_F32, Precision.F32_F32
    return Precision.TF32_F32 if _asks_for_tf32() else Precision.F32_F32, Precision.F32_F32


def _asks_for_tf32() -> bool:
    return os.environ.get("CUPY_TF32", "").strip().lstrip("0").isdecimal()


def takes(stance: Stance, prospect: Prospect, is_batched: bool) -> bool:
    chooser, decision, native = prospect.product.chooser, prospect.decision, stance.native[is_batched]
    problem, rows = chooser.request.problem, prospect.rows
    if prospect.is_checked:
        return True
    if not stance.is_by_gain:
        return decision.precision is not native
    if is_batched and problem.out_dtype == F32 and is_tiny_batch(problem.batch, rows, problem.n, problem.k):
        return True
    if problem.batch * rows * problem.n * problem.k <= stance.least_work[is_batched]:
        return False
    if decision.precision is native:  # CuPy does as we would, except that it does not pad
        return TRAITS[native].input_dtype.itemsize == 2 and bool(problem.n % 8 or problem.k % 8)
    ours, theirs = (chooser.estimates.time_us(*method, rows) for method in (decision._method, Method(native, None)))
    return _WORTHWHILE_GAIN * ours < theirs
