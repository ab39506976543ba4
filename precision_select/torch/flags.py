"""How PyTorch itself multiplies each type, under the flags that the program has set."""

from typing import Any

import torch

from ..arrays import torch_internals as internals
from ..dtypes import SHORT_NAMES
from ..precisions import Precision, native_precision

PRECISIONS = {getattr(torch, dtype.name): native_precision(dtype) for dtype in SHORT_NAMES}


def pytorch_precision(dtype: Any, is_on_card: bool) -> Precision:
    """The flags do nothing on the host, unless a card is imitated there."""
    precision = PRECISIONS[dtype]
    if is_on_card and precision is Precision.F32_F32 and internals.fp32_precision() == "tf32":
        return Precision.TF32_F32
    if is_on_card and precision is Precision.F16_F32 and internals.accumulates_in_fp16():
        return Precision.F16_F16
    return precision


def has_narrow_reductions(dtype: Any) -> bool:
    """Whether cuBLAS may add the parts of a cut K in this type. By default it may in both 16-bit ones."""
    flags = torch.backends.cuda.matmul
    if dtype is torch.float16:
        return flags.allow_fp16_reduced_precision_reduction
    return dtype is torch.bfloat16 and flags.allow_bf16_reduced_precision_reduction
