"""Our values as dictionaries that JSON can hold. Their keys are public."""

from typing import Any

from ..hardware.gpu import Gpu
from ..policies.decisions import Decision


def gpu_data(gpu: Gpu | None) -> dict[str, Any] | None:
    if gpu is None:
        return None
    return {
        "name": gpu.name,
        "brand": gpu.brand,
        "compute_capability": list(gpu.compute_capability),
        "gpu_class": str(gpu.gpu_class),
        "tensor_cores": gpu.tensor_cores,
    }


def decision_data(decision: Decision) -> dict[str, Any]:
    return {
        "precision": decision.precision.value,
        "out_dtype": decision.out_dtype.name,
        "gpu": gpu_data(decision.gpu),
        "expected_error": decision.expected_error,
        "needs_guard": decision.needs_guard,
        "source": decision.source,
        "reason": decision.reason,
    }
