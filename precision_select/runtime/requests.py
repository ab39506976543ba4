"""Gathering what the policies need from a call's options and the hardware."""

import warnings

from ..algorithms.problem import Problem
from ..algorithms.registry import stored_method
from ..arrays import is_deterministic
from ..arrays.base import Library
from ..caches import cached
from ..hardware.calibration import calibration_of, card_key
from ..hardware.cublas_faults import stray_accesses_on
from ..hardware.devices import inventory
from ..policies.decisions import Decision
from ..policies.order import Chooser
from ..policies.overrides import CLASS
from ..policies.request import Baseline, Request, Situation, lack
from ..policies.timings import timings_of
from ..precisions import TRAITS, Precision
from ..weights.encoding import Encoding
from .settings.options import Options

# The device of two specs that are decided for a named card, and so need no real one.
NO_DEVICE = -1


def situation_of(options: Options, device: int | None, is_prepared: bool = False) -> Situation:
    # Only the code can ask the host to imitate a card; the environment cannot.
    gpu = options.code_gpu or (None if device is None else options.env_gpu)
    real_gpu = calibration = timings = None
    if device is not None and device != NO_DEVICE:
        real_gpu = inventory().devices[device].gpu
    rule = options.code_rule or (options.env_rule if gpu or real_gpu else None)
    if rule and rule.is_coarse:
        is_lacking = lack(gpu, precision := Precision(str(rule.value))) or lack(real_gpu, precision)
        if real_gpu and device is not None:
            is_lacking = is_lacking or stray_accesses_on(device, TRAITS[precision].input_dtype)
        if is_lacking or (options.skips_coarse and not rule.forced):
            rule = options.finer_code_rule or (options.finer_env_rule if gpu or real_gpu else None)
    is_by_catalogue = gpu or (rule and rule.value == CLASS) or is_deterministic()
    if real_gpu and device is not None and not is_by_catalogue and (card := card_key(device)):
        calibration = calibration_of(card, options.cache_folder)
        timings = None if options.is_estimated else timings_of(calibration, device)
    tolerance, fastest = options.tolerance, options.fastest and options.tolerance is not None
    if options.precision or options.accurate or is_prepared:
        fastest = False  # these beat a rule, though a forced rule still removes a built-in floor
    elif rule and rule.tolerance is not None:
        tolerance, fastest = min(rule.tolerance, tolerance or rule.tolerance), options.baseline is not Baseline.FP32
    return Situation(
        **{**options.demands, "tolerance": tolerance, "fastest": fastest},
        rule=rule,
        gpu=gpu or real_gpu,
        real_gpu=real_gpu,
        measured=calibration.rates if calibration else None,
        timings=timings,
    )


def chooser_for(
    problem: Problem,
    device: int | None,
    options: Options,
    weight: Encoding | None = None,
    any_shape: bool = False,
    is_preparing: bool = False,
    library: Library | None = None,
) -> Chooser:
    """Only with the `library` of the arrays may it time anything."""
    prepared = weight.prepared if weight and not weight.thawed else None
    method = options.method or (stored_method(prepared, weight.piece) if weight and prepared else None)
    return Chooser(
        Request(
            **{**vars(situation_of(options, device, prepared is not None)), "method": method},
            problem=problem._replace(
                may_centre=problem.may_centre and options.may_centre, has_free_cast=options.has_free_cast
            ),
            prepared=prepared,
            library=library if options.check else None,
            names_backend=options.backend != "auto",
            any_shape=any_shape,
            is_preparing=is_preparing,
        )
    )


def decide(chooser: Chooser, rows: int | None = None) -> Decision:
    decision, warning = chooser.decide(rows)
    if warning:
        warn_once(warning)
    return decision


@cached()
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
