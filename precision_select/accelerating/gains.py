"""Whether a decided product is worth taking from its library. A block must never make a program slower."""

from ..algorithms.registry import librarys_method
from ..policies.overrides import CLASS
from ..precisions import FEW_ROWS, TRAITS, Precision
from ..runtime.routes import Decided
from .verdicts import Native

_CLEAR_GAIN = 1.15  # the cost model can be off
# In kernel launches, the host's time for a caught call of ours over the library's. A program may be bound by the host,
# so the GPU must save at least that much. With gradients, the backward pass runs in Python too.
_EXTRA_LAUNCHES, _WITH_GRADIENTS = 3, 9
_CHECK_LAUNCHES = 12  # with its wait
_LEAST_PADDED_WORK = 2**31  # multiplications


def is_asked_for(product: Decided) -> bool:
    """Whether the user has named the precision, or a floor under it, so that time does not count."""
    chooser = product.chooser
    rule, has_tolerance = chooser.request.rule, chooser.request.tolerance is not None
    return (product.insists and not (has_tolerance or chooser.is_accurate)) or (
        rule is not None and rule.value == CLASS
    )


def takes(product: Decided, native: Native, has_gradients: bool = False) -> bool:
    decision, chooser = product.decision, product.chooser
    if not is_good_enough(product, native):
        return True
    if decision.precision is native.precision:
        return _needs_padding(product)
    if native.precision is Precision.F16_F16:  # the program has switched that on, so it has the full rate already
        return is_asked_for(product) and TRAITS[decision.precision].is_coarse
    if decision.gpu is None:  # on the host nothing gains time
        return product.insists and not chooser.is_accurate
    if native.precision is Precision.TF32_F32 and chooser.is_accurate:  # the program has switched TF32 on
        return False
    return is_asked_for(product) or gains(product, native, has_gradients)


def is_good_enough(product: Decided, native: Native) -> bool:
    return product.allows(native.precision, native.has_narrow_reductions, is_last_resort=False)


def gains(product: Decided, native: Native, has_gradients: bool) -> bool:
    estimates, problem, rows = product.chooser.estimates, product.problem, product.rows
    ours, theirs = (estimates.time_us(x, rows) for x in (product.decision._method, librarys_method(native.precision)))
    if product.has_tolerance:
        values = (
            problem.k * (problem.a.matrices * rows + problem.b.matrices * problem.n) + problem.batch * rows * problem.n
        )
        ours += (
            _CHECK_LAUNCHES * estimates.rates.launch_us
            + values * problem.out_dtype.itemsize * 1e-3 / estimates.rates.bandwidth_gb_s
        )
    extra = (_WITH_GRADIENTS if has_gradients else _EXTRA_LAUNCHES) * estimates.rates.launch_us
    return theirs > max(_CLEAR_GAIN * ours, ours + extra)


def _needs_padding(product: Decided) -> bool:
    """The library does as we would, except that it leaves odd 16-bit matrices to cuBLAS's slow kernels."""
    problem, is_16_bits = product.problem, product.decision.precision.input_dtype.itemsize == 2
    if not is_16_bits or product.decision.gpu is None or not (problem.n % 8 or problem.k % 8):
        return False
    rows = product.rows * problem.batch
    return rows > FEW_ROWS and (is_asked_for(product) or rows * problem.n * problem.k >= _LEAST_PADDED_WORK)
