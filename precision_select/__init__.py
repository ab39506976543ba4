"""Matrix products in the fastest precision that is safe on this GPU, with the reason."""

from .api import gemm, linear, matmul, select
from .diagnostics.calibrate import calibrate
from .diagnostics.compare import compare
from .errors import PrecisionSelectError
from .hardware.devices import detect
from .hardware.gpu import Gpu, classify
from .policies.problem import Decision
from .precisions import Precision
from .settings import override
from .specs import Spec
from .weights.building import prepare, quantized
from .weights.gguf_file import load_gguf
from .weights.weight import Weight

__all__ = [
    "Decision",
    "Gpu",
    "Precision",
    "PrecisionSelectError",
    "Spec",
    "Weight",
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
