"""When the faults in NVIDIA's release notes strike, by card and by cuBLAS's version. The numbers are NVIDIA's own.

A version is written as 130100 for 13.1.0. The faults of INT8 products are in device/blas/int8.py.
"""

from ..caches import cached
from ..dtypes import BF16, F8, F16, DType
from .calibration import card_key
from .devices import inventory
from .gpu import Gpu, GpuClass

SPLIT_K_ALGORITHM = 66
FIRST_WITH_SOUND_BIAS = 120804  # before it, a fused bias is wrong in a result of one row or one column (5104822)
_FIRST_WITHOUT_STRAY_ACCESSES = 130300
# Seen on an H200 with cuBLAS 13.1, in 1,500 shapes that it split: a stage always held this many bytes of a line, a
# split had 1,280 terms at least, and there were never more splits than multiprocessors. We allow for shorter splits.
_STAGE_BYTES, _LEAST_SPLIT_TERMS = 128, 256


def has_split_k_fault(gpu: Gpu, version: int) -> bool:
    """Whether algorithm 66 gives wrong sums where `is_wrong_split` holds (6580689)."""
    return gpu.compute_capability[0] in (9, 10, 11) and 120603 <= version < 130800


def is_wrong_split(k: int, splits: int, stage: int) -> bool:
    """`stage` is the number of terms that the kernel loads at a time."""
    return splits > 1 and k % splits != 0 and k // splits % stage == 0


@cached()
def may_split_wrongly(k: int, dtype: DType, multiprocessors: int) -> bool:
    """For a product whose algorithm we cannot see, as one of classic cuBLAS or of PyTorch."""
    most = min(k // _LEAST_SPLIT_TERMS, multiprocessors)
    return any(is_wrong_split(k, splits, _STAGE_BYTES // dtype.itemsize) for splits in range(2, most + 1))


def sound_length(k: int, dtype: DType, multiprocessors: int) -> int:
    """The most terms, up to `k`, that are never split wrongly. If it is less than `k`, it is whole stages."""
    while may_split_wrongly(k, dtype, multiprocessors):
        k -= (k - 1) % (_STAGE_BYTES // dtype.itemsize) + 1
    return k


def stray_accesses(gpu: Gpu, version: int, dtype: DType) -> str | None:
    """Why cuBLAS must not get inputs of this type, if it must not (5846563). NVIDIA names no shapes."""
    affected = {GpuClass.SPARK: (F16, BF16), GpuClass.GEFORCE: (F8,)}.get(gpu.gpu_class, ())
    if dtype not in affected or version >= _FIRST_WITHOUT_STRAY_ACCESSES:
        return None
    inputs = "FP8" if dtype == F8 else "16-bit"
    return f"cuBLAS before 13.3 may access memory illegally with {inputs} inputs on {gpu.name}; upgrade nvidia-cublas"


def stray_accesses_on(device: int, dtype: DType) -> str | None:
    """The same for one of this machine's cards, with the cuBLAS that is loaded."""
    card = card_key(device)
    return stray_accesses(inventory().devices[device].gpu, card.cublas_version, dtype) if card else None
