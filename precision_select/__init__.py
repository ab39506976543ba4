"""Faster matrix products on an NVIDIA GPU, at the accuracy that you choose.

Start with `api.py`. docs/architecture.md has the layers, our words, and one call followed from file to file.
"""

import sys as _sys
from typing import Any as _Any

from .accelerating.blocks import accelerate
from .accelerating.processes import load_ipython_extension as load_ipython_extension
from .accelerating.processes import unload_ipython_extension as unload_ipython_extension
from .api import einsum, gemm, linear, matmul, prepare, select, tensordot
from .diagnostics.calibrate import calibrate
from .diagnostics.compare import compare
from .diagnostics.record import record
from .diagnostics.tuning.search import tune
from .errors import PrecisionSelectError
from .hardware.devices import detect
from .hardware.gpu import Gpu, classify
from .policies.decisions import Decision
from .precisions import Precision
from .runtime.front_ends import LOADERS as _LOADERS
from .runtime.settings.scopes import BEFORE_ENTRY as _BEFORE_ENTRY
from .runtime.settings.snapshots import override
from .specs import Spec
from .version import __version__
from .versions import lack_of as _lack_of
from .weights.building import quantized
from .weights.gguf.file import load_gguf
from .weights.weight import Weight


# These import with statements, and not through importlib, because torch.compile has to follow them.
def _eager_front_end() -> _Any:
    from .torch.products import multiply

    return multiply


def _compiled_front_end() -> _Any:
    from .torch import compiling

    return compiling


def _notice_checkpoints() -> None:
    # PyTorch lacks that attribute while it is still being imported.
    if hasattr(_sys.modules.get("torch"), "compiler") and not _lack_of("torch"):
        from .arrays.torch_internals import may_be_checkpointed

        if may_be_checkpointed():
            from .torch.recomputation import notice_checkpoints

            notice_checkpoints()


_LOADERS.update(eager=_eager_front_end, compiled=_compiled_front_end)
_BEFORE_ENTRY.append(_notice_checkpoints)

__all__ = [
    "Decision",
    "Gpu",
    "Precision",
    "PrecisionSelectError",
    "Spec",
    "Weight",
    "__version__",
    "accelerate",
    "calibrate",
    "classify",
    "compare",
    "detect",
    "einsum",
    "gemm",
    "linear",
    "load_gguf",
    "matmul",
    "override",
    "prepare",
    "quantized",
    "record",
    "select",
    "tensordot",
    "tune",
]
