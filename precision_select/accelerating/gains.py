"""Whether a decided product is worth taking from its library. A block must never make a program slower."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from ..algorithms.registry import librarys_method
from ..hardware.rates import Rates
from ..policies.choosing import ESTIMATED_GAIN, PROPOSED_GAIN
from ..policies.op_names import Op
from ..policies.overrides import CLASS
from ..precisions import FEW_ROWS, TRAITS, Precision
from ..runtime.routes import Decided, Route
from .verdicts import Native, Proposal, Taken, Verdict, for_lack_of_memory, left_to, passed_on

# In kernel launches, the host's time for a caught call of ours over the library's. A program may be bound by the host,
# so the GPU must save at least that much. With gradients, the backward pass runs in Python too.
_EXTRA_LAUNCHES, _WITH_GRADIENTS = 3, 9
_CHECK_LAUNCHES = 12  # with its wait
_LEAST_PADDED_WORK = 2**31  # multiplications
_FAST_FP64_DOUBT = 16  # a card's FP64 is taken to be fast up to so many times the negligible work


class Outlook(enum.IntEnum):
    """What we expect of taking a call."""

    NO_GAIN = 0
    POSSIBLE = 1  # it is worth timing
    LIKELY = 2  # it is timed too, but where nothing can be timed it is taken
    NEEDED = 3  # its precision was asked for, so time does not count

    @classmethod
    def of(cls, gain: float, kindest_gain: float = 0) -> "Outlook":
        if gain > ESTIMATED_GAIN:
            return cls.LIKELY
        return cls.POSSIBLE if max(gain, kindest_gain) > PROPOSED_GAIN else cls.NO_GAIN

    def is_worth_trying(self, can_be_timed: bool) -> bool:
        return self >= (Outlook.POSSIBLE if can_be_timed else Outlook.LIKELY)


def negligible_work(rates: Rates, precision: Precision, is_complex: bool) -> float:
    """So many multiplications take the library no longer than taking them would add. They need no decision."""
    work = _EXTRA_LAUNCHES * rates.launch_us * rates.tflops(precision) * 1e6 / (8 if is_complex else 2)
    return work * (_FAST_FP64_DOUBT if precision is Precision.F64_F64 and not rates.has_slow_fp64 else 1)


def verdict_on(
    ours: Callable[[Any], Any],
    routes: Sequence[Route],
    outlook: Outlook,
    native: Native,
    op: Op = None,
    is_timed: bool = True,
    has_own_gradients: bool = True,
) -> Verdict:
    """For a call that is made of these products, with the best of their outlooks."""
    timings = routes[-1].chooser.request.timings if is_timed and outlook is not Outlook.NEEDED else None
    if not outlook.is_worth_trying(can_be_timed=bool(timings)):
        return passed_on(routes[-1], native, op)
    proposal = None
    if timings:
        proposal = Proposal(
            f"{'+'.join(dict.fromkeys(route.decision._method.name for route in routes))} for {native.precision}",
            timings,
            sum(x.chooser.estimates.time_us(librarys_method(native.precision), x.rows) for x in routes),
            outlook is Outlook.LIKELY,
            lambda cause: left_to(native, cause, op, routes[-1].recorded_call(), "calibration"),
            has_own_gradients,
        )
    return Taken.of(ours, lambda: for_lack_of_memory(routes, native, op), proposal)


def is_asked_for(product: Decided) -> bool:
    """Whether the user has named the precision, or a floor under it, so that time does not count."""
    chooser = product.chooser
    rule, has_tolerance = chooser.request.rule, chooser.request.tolerance is not None
    return (product.insists and not (has_tolerance or chooser.is_accurate)) or (
        rule is not None and rule.value == CLASS
    )


def outlook_for(product: Decided, native: Native, has_gradients: bool = False) -> Outlook:
    decision, chooser = product.decision, product.chooser
    if not is_good_enough(product, native):
        return Outlook.NEEDED
    if decision.precision is native.precision:
        return _of_padding(product)
    if native.precision is Precision.F16_F16:  # the program has switched that on, so it has the full rate already
        is_needed = is_asked_for(product) and TRAITS[decision.precision].is_coarse
    elif decision.gpu is None:  # on the host nothing gains time
        is_needed = product.insists and not chooser.is_accurate
    elif native.precision is Precision.TF32_F32 and chooser.is_accurate:  # the program has switched TF32 on
        is_needed = False
    else:
        return Outlook.NEEDED if is_asked_for(product) else _by_estimates(product, native, has_gradients)
    return Outlook.NEEDED if is_needed else Outlook.NO_GAIN


def is_good_enough(product: Decided, native: Native) -> bool:
    return product.allows(native.precision, native.has_narrow_reductions, is_last_resort=False)


def _by_estimates(product: Decided, native: Native, has_gradients: bool) -> Outlook:
    estimates, problem, rows, decision = product.chooser.estimates, product.problem, product.rows, product.decision
    ours, theirs = (estimates.range_us(x, rows) for x in (decision._method, librarys_method(native.precision)))
    if product.chooser.is_accurate and decision._measured_gain:
        ours = (theirs[0] / decision._measured_gain,) * 2
    rates, check_us = estimates.rates, 0.0
    if product.has_tolerance:
        operands = problem.k * (problem.a.matrices * rows + problem.b.matrices * problem.n)
        read = (operands + problem.batch * rows * problem.n) * problem.out_dtype.itemsize
        check_us = _CHECK_LAUNCHES * rates.launch_us + read * 1e-3 / rates.bandwidth_gb_s
    extra_us = (_WITH_GRADIENTS if has_gradients else _EXTRA_LAUNCHES) * rates.launch_us

    def gain(theirs_us: float, ours_us: float) -> float:
        return theirs_us / max(ours_us + check_us, (ours_us + check_us + extra_us) / ESTIMATED_GAIN)

    return Outlook.of(gain(theirs[0], ours[0]), gain(max(theirs), min(ours)))


def _of_padding(product: Decided) -> Outlook:
    """The library does as we would, except that it leaves odd 16-bit matrices to cuBLAS's slow kernels."""
    problem, is_16_bits = product.problem, product.decision._method.traits.input_dtype.itemsize == 2
    rows = product.rows * problem.batch
    if not is_16_bits or product.decision.gpu is None or not (problem.n % 8 or problem.k % 8) or rows <= FEW_ROWS:
        return Outlook.NO_GAIN
    if is_asked_for(product):
        return Outlook.NEEDED
    return Outlook.LIKELY if rows * problem.n * problem.k >= _LEAST_PADDED_WORK else Outlook.NO_GAIN
