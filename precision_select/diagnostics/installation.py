"""What is installed and loaded, and what is missing."""

import contextlib
import ctypes
import importlib.metadata
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..device.backends import BLAS_APIS
from ..device.blas.interface import version_text
from ..device.triton_compiler import triton_lack, triton_version
from ..dtypes import DType
from ..hardware.cublas_faults import stray_accesses
from ..hardware.cuda_libraries import cublas_version, cupy_cublas, cupy_cuda_major
from ..hardware.devices import Inventory
from ..hardware.gpu import Gpu
from ..policies.request import lack
from ..precisions import TRAITS, Precision

_PACKAGES = ("precision-select", "numpy", "cupy-cuda12x", "cupy-cuda13x", "cupy", "nvmath-python", "nvidia-ml-py")
_OLDEST_CAPABILITY_OF_CUDA_13 = (7, 5)


def packages() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if version := triton_version():
        found["triton"] = version
    return found


def backends() -> dict[str, str | None]:
    """For each of cuBLAS's APIs, why it cannot be loaded; None if it can."""
    failures: dict[str, str | None] = dict.fromkeys(BLAS_APIS)
    for name, api in BLAS_APIS.items():
        try:
            api.version()
        except Exception as error:  # the bindings raise their own types for a missing library
            failures[name] = " ".join(str(error).split())
    return failures


def cupy_libraries() -> dict[str, str]:
    """Why each library that CuPy's linear algebra and random numbers need cannot be loaded, if it cannot."""
    failures = {}
    for name in ("cuSOLVER", "cuSPARSE", "cuRAND"):
        try:
            _load_binding(name.lower())
        except Exception as error:  # the bindings raise their own types for a missing library
            failures[name] = " ".join(str(error).split())
    return failures


def _load_binding(name: str) -> None:
    """CuPy finds the library when its binding is asked for. cuSOLVER and cuSPARSE bring in nvJitLink."""
    cupy_cublas()
    getattr(importlib.import_module("cupy").cuda, name)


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


def cuda_majors() -> dict[str, int]:
    """The CUDA version of each part that loads. The libraries are asked themselves, which works on any system."""

    def nvrtc() -> int:
        from cupy_backends.cuda.libs import nvrtc

        return nvrtc.getVersion()[0]

    def cublas(api: str) -> Callable[[], int]:
        return lambda: BLAS_APIS[api].version() // 10000

    majors = {}
    for name, ask in {
        "CuPy": cupy_cuda_major,
        "NVRTC": nvrtc,
        "cuBLAS": cublas("cublas"),
        "cuBLASLt": cublas("cublaslt"),
    }.items():
        with contextlib.suppress(Exception):  # what cannot be loaded is reported elsewhere
            majors[name] = ask()
    return majors


def cuda_extra(found: Inventory) -> str | None:
    """The extra that this driver and these cards can run."""
    version = found.nvml.cuda_version or 0
    known = [card.compute_capability for card in found.nvml.cards if card.compute_capability]
    if version >= 13000 and all(capability >= _OLDEST_CAPABILITY_OF_CUDA_13 for capability in known):
        return "cu13"
    return "cu12" if version >= 12000 else None


def problems(
    found: Inventory, backend_failures: dict[str, str | None], loaded: list[dict[str, Any]], majors: dict[str, int]
) -> list[str]:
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
    if found.can_run and not backend_failures["cublas"]:
        listed += [
            f"{name} cannot be loaded ({failure}), so CuPy's functions that need it fail. To get it: {install}."
            for name, failure in cupy_libraries().items()
        ]
        faults = (stray_accesses(x.gpu, cublas_version(), dtype) for x in found.devices for dtype in _types_of(x.gpu))
        listed += [f"{fault}. Such products run in a wider type." for fault in dict.fromkeys(faults) if fault]
        recent = (x.gpu for x in found.devices if not lack(x.gpu, Precision.SPLIT_TF32))
        listed += [
            "Accurate float32 products and attention stay at the library's speed, and a GeForce's dense products keep "
            f"FP32 sums, as {why}. To get it: {install}."
            for why in dict.fromkeys(triton_lack(gpu.compute_capability) for gpu in recent)
            if why
        ]
    listed += _too_new(found, majors, install)
    versions = {library["version"] or "" for library in loaded}
    # Major versions have different file names, and keep apart.
    if len(versions) > len({version.partition(".")[0] for version in versions}):
        listed.append(
            "cuBLAS files of different versions are loaded, which can break 16-bit products. "
            "Keep one installation, and check LD_LIBRARY_PATH."
        )
    return listed


def _types_of(gpu: Gpu) -> list[DType]:
    return [TRAITS[precision].input_dtype for precision in Precision if not lack(gpu, precision)]


def _too_new(found: Inventory, majors: dict[str, int], install: str) -> list[str]:
    """Where the wheels of both versions are installed, CUDA 13's are found first."""
    newer = [name for name, major in majors.items() if major >= 13]
    if not newer:
        return []
    cards: list[Any] = [*(device.gpu for device in found.devices), *found.nvml.cards]
    old_cards = [
        card.name for card in cards if (0, 0) < (card.compute_capability or (0, 0)) < _OLDEST_CAPABILITY_OF_CUDA_13
    ]
    if old_cards:
        objection = f"{old_cards[0]} cannot run"
    elif cuda_extra(found) == "cu12":
        objection = f"the driver ({found.nvml.driver_version}) is too old for"
    elif majors.get("CuPy") == 12:
        objection = "CuPy was not built for"
        install = 'pip install ".[cu13]" in place of cupy-cuda12x'
    else:
        return []
    remove = "nvidia-cublas nvidia-cuda-nvrtc nvidia-cuda-runtime" + " cupy-cuda13x" * ("CuPy" in newer)
    cleaning = f"Run pip uninstall {remove}, take CUDA 13 off the library path, and use a CUDA 12 build of PyTorch"
    remedy = f"{cleaning}; {'or' if cuda_extra(found) == 'cu13' else 'then'} {install}"
    return [f"CUDA 13, which {objection}, is the source of {', '.join(newer)} here. {remedy}."]
