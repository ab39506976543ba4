"""Deciding for a weight whose activations are not known yet."""

from typing import Any

from ..algorithms.problem import Operand, Problem
from ..arrays import require_library
from ..dtypes import F32, is_complex
from ..errors import BadTypeError, BadValueError, must_be
from ..hardware.devices import require_gpu
from ..policies.estimates import NOMINAL_SIZE
from ..weights.building import prepared, values_dtype
from ..weights.weight import Weight
from .recording.observers import observe
from .recording.recorders import recorders
from .requests import chooser_for, decide
from .settings.options import Keywords, checked_options
from .settings.snapshots import snapshot


def prepare(array: Any, keywords: Keywords) -> Weight:
    if isinstance(array, Weight) and array._stored.device is not None:
        source = array._signature
    else:
        array = array.dequantize() if isinstance(array, Weight) else array
        library = require_library(array, "array")
        array = library.plain(array)
        source = library.signature(array)
    dtype = values_dtype(source)
    if len(source.shape) != 2:
        raise BadValueError(must_be("the shape of array", "(n, k)", source.shape))
    if is_complex(dtype):
        raise BadTypeError(f"the dtype of array must be real, as complex operands are not converted; got {dtype}")
    if source.device is not None:
        require_gpu("preparing a GPU array")
    options = checked_options(snapshot(), keywords._replace(check=False))  # a later miss could not be redone
    # FP32 activations lose the most in conversion.
    activations = Operand(F32 if options.tolerance is not None and dtype.itemsize < F32.itemsize else dtype)
    n, k = source.shape
    result = dtype if options.out_dtype is None else options.out_dtype
    problem = Problem(activations, Operand(dtype), batch=1, m=NOMINAL_SIZE, n=n, k=k, out_dtype=result)
    decision = decide(chooser_for(problem, source.device, options, any_shape=True, is_preparing=True))
    observe(keywords.op, decision, None, options.prints)
    for recorder in tuple(recorders):
        recorder.prepared.add(keywords.op)
    return prepared(array, source, decision._method)
