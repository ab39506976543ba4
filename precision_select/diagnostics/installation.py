"""What is installed and loaded, and what is missing."""

import contextlib
import ctypes
import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

from ..backends.blas import version_text
from ..backends.choice import DRIVERS
from ..hardware.devices import Survey

_PACKAGES = ("precision-select", "numpy", "cupy-cuda12x", "cupy-cuda13x", "cupy", "nvmath-python", "nvidia-ml-py")
_OLDEST_CAPABILITY_OF_CUDA_13 = (7, 5)


def packages() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def backends() -> dict[str, str | None]:
    """For each driver, why it cannot be loaded; None if it can."""
    failures: dict[str, str | None] = dict.fromkeys(DRIVERS)
    for name, driver in DRIVERS.items():
        try:
            driver.version()
        except Exception as error:  # the bindings raise their own types for a missing library
            failures[name] = " ".join(str(error).split())
    return failures


def loaded_cublas() -> list[dict[str, Any]]:
    """Each cuBLAS file in this process. Only Linux tells which they are."""
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    files = sorted(set(re.findall(r"(/.*/lib(cublas|cublasLt)\.so[.\d]*)$", maps, re.MULTILINE)))
    return [{"name": name, "version": _version_of(path, name), "path": path} for path, name in files]


def _version_of(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError, AttributeError):
        get, parts = getattr(ctypes.CDLL(path), f"{name}GetProperty"), [ctypes.c_int() for _ in range(3)]
        if not any(get(index, ctypes.byref(part)) for index, part in enumerate(parts)):
            return version_text(parts[0].value * 10000 + parts[1].value * 100 + parts[2].value)
    return None


def cuda_extra(found: Survey) -> str | None:
    """The extra that this driver and these cards can run."""
    version = found.nvml.cuda_version or 0
    known = [card.compute_capability for card in found.nvml.cards if card.compute_capability]
    if version >= 13000 and all(capability >= _OLDEST_CAPABILITY_OF_CUDA_13 for capability in known):
        return "cu13"
    return "cu12" if version >= 12000 else None


def problems(found: Survey, backend_failures: dict[str, str | None], loaded: list[dict[str, Any]]) -> list[str]:
    """What is missing or broken, each with its remedy."""
    extra = cuda_extra(found)
    install = f'pip install ".[{extra}]"' if extra else 'pip install ".[cu13]" (".[cu12]" for a CUDA 12 driver)'
    install += " in a clone of precision_select"
    listed = []
    if found.nvml.failure and not found.devices:
        listed.append(
            f"No working NVIDIA driver was found ({found.nvml.failure}). Install one from nvidia.com/drivers, "
            "reboot if it was just updated, or start the container with --gpus all."
        )
    elif found.nvml.failure:
        listed.append(f"NVML is not available ({found.nvml.failure}), so cards are classified by name.")
    elif found.nvml.cuda_version and not extra:
        listed.append("The driver is too old for CUDA 12. Install a newer one from nvidia.com/drivers.")
    if found.cupy_failure:
        listed.append(f"CuPy cannot be imported ({found.cupy_failure}). To run on a GPU: {install}.")
    elif not found.devices and not found.nvml.failure:
        listed.append(
            f"CUDA sees no device ({found.cuda_failure}). Check CUDA_VISIBLE_DEVICES, and that CuPy suits "
            f"the driver: {install}."
        )
    listed += [
        f"The backend {name} cannot be loaded ({failure}). To get it: {install}."
        for name, failure in backend_failures.items()
        if failure
    ]
    if len({library["version"] for library in loaded}) > 1:
        listed.append(
            "cuBLAS files of different versions are loaded, which can break 16-bit products. "
            "Keep one installation, and check LD_LIBRARY_PATH."
        )
    return listed
