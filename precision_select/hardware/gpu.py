"""The classifier: a card's name, NVML brand and compute capability give its class."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ..errors import BadTypeError, must_be


class GpuClass(StrEnum):
    GEFORCE = "geforce"
    PROFESSIONAL = "professional"
    SPARK = "spark"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Gpu:
    """A card, as `detect` and `classify` describe it."""

    name: str
    brand: int | None
    compute_capability: tuple[int, int]
    gpu_class: GpuClass
    tensor_cores: bool


def gpu_of(fields: Sequence[Any]) -> Gpu:
    """From its fields in order, as JSON gives them back."""
    name, brand, (major, minor), gpu_class, tensor_cores = fields
    return Gpu(name, brand, (major, minor), GpuClass(gpu_class), tensor_cores)


SPARK_CAPABILITY = (12, 1)
BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    **dict.fromkeys((7, 8, 9, 10, 11, 18), "vGPU"),
    12: "Quadro RTX",
    13: "NVIDIA RTX",
    14: "NVIDIA",
    15: "GeForce RTX",
    16: "Titan RTX",
}
_GEFORCE_BRANDS = (5, 15)

_NAME_RULES = {
    # The Titans up to Pascal were sold as GeForce cards, and NVML brands them so.
    GpuClass.GEFORCE: r"GeForce|\bGTX|\bGT ?\d|\bMX ?\d|\bRTX ?\d0[5-9]0|\bTITAN Xp?\b",
    GpuClass.PROFESSIONAL: r"Quadro|Tesla|TITAN|\bGRID\b|\bNVS\b|\bRTX|\b(G?[BH]|[AKLMPTV])\d{1,4}[A-Z]?\b",
}
# Turing chips without tensor cores. Drivers older than the GTX 16 series call it "Graphics Device".
_TURING_WITHOUT_TENSOR_CORES = r"GTX ?16|\bMX ?\d|\bT(400|500|550|600|1000|1200|2000)\b|CMP ?30HX|Graphics Device"


def class_and_evidence(name: str, brand: int | None, capability: tuple[int, int]) -> tuple[GpuClass, str]:
    if capability == SPARK_CAPABILITY:
        return GpuClass.SPARK, "compute capability 12.1"
    if brand is not None and brand in BRANDS:
        gpu_class = GpuClass.GEFORCE if brand in _GEFORCE_BRANDS else GpuClass.PROFESSIONAL
        return gpu_class, f"NVML brand {brand} ({BRANDS[brand]})"
    no_brand = "NVML gave no brand" if brand is None else f"NVML brand {brand} is not one we know"
    for gpu_class, pattern in _NAME_RULES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return gpu_class, f"the device name; {no_brand}"
    return GpuClass.UNKNOWN, f"the device name matches no rule, and {no_brand}"


def classify(name: str, brand: int | None = None, compute_capability: tuple[int, int] | None = None) -> Gpu:
    """Classify a card from what NVML and CUDA say about it. Needs no GPU."""
    if not isinstance(name, str):
        raise BadTypeError(must_be("name", "a string", name))
    try:
        brand = None if brand is None else operator.index(brand)
    except TypeError:
        raise BadTypeError(must_be("brand", "an NVML brand code or None", brand)) from None
    capability = _parse_capability(compute_capability)
    lacks_them = capability == (7, 5) and re.search(_TURING_WITHOUT_TENSOR_CORES, name, re.IGNORECASE)
    gpu_class, _ = class_and_evidence(name, brand, capability)
    return Gpu(name, brand, capability, gpu_class, capability >= (7, 0) and not lacks_them)


def _parse_capability(value: Any) -> tuple[int, int]:
    try:
        major, minor = map(operator.index, value)
    except (TypeError, ValueError):
        raise BadTypeError(must_be("compute_capability", "two integers, such as (8, 9)", value)) from None
    return major, minor


def most_shared_bytes(capability: tuple[int, int]) -> int:
    """What a block can have, and so about what the blocks on one multiprocessor have between them."""
    kibibytes = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
    return 1024 * kibibytes.get(capability, 99 if capability > (8, 0) else 48)
