"""What one product gets in each of the three ways to use us: a block's default, `fast`, and our own call."""

import contextlib
from typing import Any

from ..accelerating.gains import Outlook, outlook_for
from ..accelerating.verdicts import Native
from ..algorithms.registry import librarys_method
from ..errors import OutOfReachError
from ..hardware.catalogue import nearest_model
from ..policies.request import Baseline, lack
from ..precisions import Precision
from ..runtime import lookup
from ..runtime.routes import Decided
from ..runtime.settings.options import Keywords
from ..specs import Spec
from .json_data import decision_data

_BLOCKS = {"default": Baseline.ACCURATE, "fast": Baseline.FAST}


def described(a: Spec, b: Spec, keywords: Keywords) -> dict[str, Any]:
    """The keys of our own call's decision, and `ways`. Of the keywords, a block knows only the op and the card."""
    own, ways = lookup.decided(a, b, keywords), dict[str, Any].fromkeys(_BLOCKS)
    # The libraries have no quantized weights, and PyTorch refuses operands of two types.
    for name, baseline in _BLOCKS.items() if a.dtype == b.dtype and not own.problem.is_quantized else ():
        with contextlib.suppress(OutOfReachError):  # an override's tolerance may need the call's own result type
            product = lookup.decided(a, b, Keywords(keywords.op, gpu=keywords.gpu, baseline=baseline))
            ways[name] = _way(product, outlook_for(product, Native(_librarys(product), a.dtype)) >= Outlook.LIKELY)
    gpu = own.decision.gpu
    rates_from = "calibration" if own.chooser.request.measured else gpu and nearest_model(gpu)
    return {**decision_data(own.decision), "ways": {**ways, "call": _way(own, True)}, "rates_from": rates_from}


def _librarys(product: Decided) -> Precision:
    precision = product.problem.native_precision
    return Precision.F32_F32 if lack(product.decision.gpu, precision) else precision


def _way(product: Decided, is_ours: bool) -> dict[str, Any]:
    decision, estimates, theirs = product.decision, product.chooser.estimates, librarys_method(_librarys(product))
    method = decision._method if is_ours else theirs
    reason, gain = decision.reason, None
    if method.precision is not decision._method.precision:
        reason = f"{method.precision} because {decision.precision} would gain no time."
    if decision.gpu and not (product.problem.is_quantized or product.problem.is_empty):
        gain = estimates.time_us(theirs, product.rows) / estimates.time_us(method, product.rows)
    return {
        "precision": (decision if is_ours else theirs).precision.value,
        "passed_on": not is_ours,
        "reason": reason,
        "typical_error": method.typical_error(product.problem),
        "expected_error": method.expected_error(product.problem),
        "estimated_gain": gain,
    }
