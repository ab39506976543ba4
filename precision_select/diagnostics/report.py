"""The state of this machine: its cards, what typical operations get on them, and whether it all works."""

import contextlib
import os
from typing import Any, NamedTuple

from ..errors import OutOfReachError
from ..hardware.calibration import cache_folder, calibration_of, card_key, read_record
from ..hardware.catalogue import CLASS_MODELS, parse_gpu
from ..hardware.devices import inventory
from ..hardware.gpu import Gpu, class_and_evidence
from ..runtime.settings.options import Keywords
from ..runtime.settings.snapshots import parse_settings, snapshot, variables_in
from ..specs import Spec
from . import installation
from .json_data import gpu_data
from .self_test import self_test
from .ways import described


class _Typical(NamedTuple):
    description: str
    m: int
    n: int
    k: int
    a: str = "f32"
    b: str = "f32"
    op: str | None = None

    @property
    def specs(self) -> tuple[Spec, Spec]:
        return Spec((self.m, self.k), self.a), Spec((self.k, self.n), self.b)


_TYPICAL = (
    _Typical("float32, 8192 x 8192 x 8192", 8192, 8192, 8192),
    _Typical("float32, 16 x 14336 x 4096", 16, 14336, 4096),
    _Typical("float32, 64 x 64 x 64", 64, 64, 64),
    _Typical("float16, 8192 x 8192 x 8192", 8192, 8192, 8192, a="f16", b="f16"),
    _Typical("q4_k weight, 2048 tokens", 2048, 14336, 4096, b="q4_k"),
    _Typical("q4_k weight, 1 token", 1, 14336, 4096, b="q4_k"),
    _Typical("lm_head, 4096 tokens", 4096, 32000, 4096, op="lm_head"),
    _Typical("router, 4096 tokens", 4096, 64, 4096, op="router"),
    _Typical("bfloat16, 8192 x 8192 x 8192", 8192, 8192, 8192, a="bf16", b="bf16"),
    _Typical("float64, 8192 x 8192 x 8192", 8192, 8192, 8192, a="f64", b="f64"),
)
# These change cuBLAS's numerics behind our back.
_FOREIGN_PREFIXES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULAT")


def report(gpu: str | None = None) -> dict[str, Any]:
    """With `gpu`, the operations are also shown as on that card; with no card at all, as on each class."""
    saved = snapshot()
    settings, found = parse_settings(saved), inventory()
    models = [] if found.devices else list(CLASS_MODELS.values())
    as_if = [parse_gpu(gpu, "--gpu")] if gpu is not None else [parse_gpu(model, "gpu") for model in models]
    backend_failures = installation.backends() if found.can_run else {}
    working = [name for name, failure in backend_failures.items() if not failure]

    gpus = []
    for index, device in enumerate(found.devices):
        with _current(index) if found.can_run else contextlib.nullcontext():
            gpus.append(
                {
                    "index": index,
                    "bus_id": device.bus_id,
                    **_card(device.gpu),
                    "calibrated": bool((key := card_key(index)) and calibration_of(key, settings.cache_folder).rates),
                    "operations": typical_operations(None if found.can_run else settings.env_gpu or device.gpu),
                    "self_test": self_test(index, device.gpu, working) if found.can_run else None,
                }
            )
    host_test = None if found.can_run else self_test(None, None, ["host"])
    passed = all(test["passed"] for test in (host_test, *(entry["self_test"] for entry in gpus)) if test)
    majors = installation.cuda_majors() if found.cupy_failure is None else {}
    loaded = installation.loaded_cublas()
    return {
        "gpus": gpus,
        "as_if": [{**_card(card), "operations": typical_operations(card)} for card in as_if],
        "overrides": variables_in(saved),
        "cublas_variables": {name: text for name, text in os.environ.items() if name.startswith(_FOREIGN_PREFIXES)},
        "calibration": _stored_calibration(settings.cache_folder),
        "driver_version": found.nvml.driver_version,
        "packages": installation.packages(),
        "libraries": loaded,
        "problems": installation.problems(found, backend_failures, loaded, majors),
        "host_self_test": host_test,
        "verdict": "failed" if not passed else "ok" if found.can_run else "host only",
    }


def typical_operations(gpu: Gpu | str | None) -> list[dict[str, Any]]:
    """An operation is left out if an override's tolerance is beyond its result's type."""
    operations = []
    for typical in _TYPICAL:
        with contextlib.suppress(OutOfReachError):
            found = described(*typical.specs, Keywords(typical.op, gpu=gpu))
            operations.append({"operation": typical.description, **found})
    return operations


def _card(gpu: Gpu) -> dict[str, Any]:
    return {"gpu": gpu_data(gpu), "evidence": class_and_evidence(gpu.name, gpu.brand, gpu.compute_capability)[1]}


def _current(index: int) -> contextlib.AbstractContextManager[Any]:
    import cupy

    return cupy.cuda.Device(index)


def _stored_calibration(setting: str | None) -> dict[str, Any]:
    folder, files = cache_folder(setting), []
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("calibration-*.json")):
            try:
                files.append({"path": str(path), "record": read_record(path), "failure": None})
            except (OSError, ValueError) as error:
                files.append({"path": str(path), "record": None, "failure": str(error)})
    return {"folder": str(folder), "files": files}
