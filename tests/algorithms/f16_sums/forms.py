"""Short FP16 sums as values for `precision=`, and what shows that their kernel has run."""

import pytest

from precision_select.algorithms.f16_sums.launches import TILINGS
from precision_select.algorithms.f16_sums.method import ShortF16Sums
from precision_select.policies.decisions import decision_for
from precision_select.precisions import Precision

TILED = [decision_for(ShortF16Sums(Precision.F16_F16, place)) for place in range(len(TILINGS))]
SHORT, SMALLEST = TILED[0], TILED[-1]
all_tilings = pytest.mark.parametrize("method", TILED, ids=lambda decision: decision._method.name[-7:].strip())


def entries(observation):
    return [step.kernel.entry if hasattr(step, "kernel") else "cuBLAS" for step in observation.plan.steps]
