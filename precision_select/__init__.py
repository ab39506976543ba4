"""Matrix products in the fastest precision that is safe on this GPU, with the reason."""

import importlib as _importlib

from .api import gemm, linear, matmul, prepare, select
from .diagnostics.calibrate import calibrate
from .diagnostics.compare import compare
from .errors import PrecisionSelectError
from .hardware.devices import detect
from .hardware.gpu import Gpu, classify
from .policies.problem import Decision
from .precisions import Precision
from .runtime.route_building import FRONT_ENDS as _FRONT_ENDS
from .runtime.settings import override
from .specs import Spec
from .version import __version__
from .weights.building import quantized
from .weights.gguf_file import load_gguf
from .weights.weight import Weight

_FRONT_ENDS["PyTorch"] = lambda: _importlib.import_module(".torch.gradients", __name__).step_in

__all__ = [
    "Decision",
    "Gpu",
    "Precision",
    "PrecisionSelectError",
    "Spec",
    "Weight",
    "__version__",
    "calibrate",
    "classify",
    "compare",
    "detect",
    "gemm",
    "linear",
    "load_gguf",
    "matmul",
    "override",
    "prepare",
    "quantized",
    "select",
]
