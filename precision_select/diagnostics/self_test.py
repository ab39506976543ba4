"""A quick check that products come out right here."""

from typing import Any

import numpy as np

from .. import api
from ..arrays.base import NUMPY
from ..arrays.cupy_arrays import cupy_library
from ..hardware.gpu import Gpu
from ..policies.request import lack
from ..precisions import Precision
from ..runtime.settings.snapshots import override, restored, snapshot_of
from .compare import errors_against


def self_test(device: int | None, gpu: Gpu | None, backends: list[str]) -> dict[str, Any]:
    """Each precision on each backend against FP64, with values that overflow FP16 unless the guard works."""
    random = np.random.default_rng(0)
    a, b = 1e5 * random.standard_normal((64, 128), np.float32), random.standard_normal((64, 128), np.float32).T
    exact = a.astype(np.float64) @ b
    checks = []
    for backend in backends:
        for precision in (precision for precision in Precision if not lack(gpu, precision)):
            check: dict[str, Any] = {"backend": backend, "precision": precision.value, "error": None, "failure": None}
            try:
                library = NUMPY if device is None else cupy_library()
                operands = [library.from_numpy(x, device) for x in (a, b)]
                # The user's overrides have no part in whether the installation works.
                with restored(snapshot_of((), {})), override(backend=backend if gpu else None):
                    limit = api.select(*operands, precision=precision).expected_error
                    found = errors_against(library.download(api.matmul(*operands, precision=precision)), exact)
                check["error"] = found["error"]
                if found["non_finite_mismatches"] or found["error"] > limit:
                    check["failure"] = f"error {found['error']:.1e}, {found['non_finite_mismatches']} not finite"
            except Exception as error:  # whatever a broken installation raises is the finding
                check["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())}"
            checks.append(check)
    return {"passed": bool(checks) and not any(check["failure"] for check in checks), "checks": checks}
