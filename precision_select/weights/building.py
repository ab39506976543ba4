"""Making weights: over quantized blocks, and from a dense array converted once."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..deciding import Keywords, decide_call
from ..dtypes import F32, is_complex, parse_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..execution import host
from ..execution.launches import EXPONENT
from ..execution.views import Slot, View
from ..execution.weight_programs import prepare_program
from ..formats import Format, parse_format
from ..hardware.devices import require_gpu
from ..hardware.gpu import Gpu
from ..libraries import Library, Signature, require_library
from ..policies.order import NOMINAL_SIZE
from ..policies.problem import Decision, Operand, Problem
from ..settings import parse_settings, snapshot
from ..specs import Shape, parse_shape
from .encoding import Encoding
from .host_blocks import dequantize_on_host
from .weight import Weight


def quantized(blocks: Any, format: Any, shape: Iterable[int]) -> Weight:
    """A weight of shape (n, k), or a stack (experts, n, k), over GGUF blocks (uint8), which it does not copy."""
    library = require_library(blocks, "blocks")
    parsed, sizes = parse_format(format, "format"), parse_shape(shape, "shape")
    if len(sizes) < 2:
        raise BadValueError(must_be("shape", "(n, k) or (experts, n, k)", sizes))
    if str(blocks.dtype).removeprefix("torch.") != "uint8":
        raise BadTypeError(f"the dtype of blocks must be uint8; got {blocks.dtype}")
    parsed.check_row(sizes[-1], f"the shape {sizes}")
    stored = (*sizes[:-1], parsed.row_bytes(sizes[-1]))
    given = tuple(blocks.shape)
    # Rows of another length mean a wrong shape, even where the totals agree.
    wrong_rows = len(given) > 1 and given[-1] not in (stored[-1], parsed.block_bytes)
    if math.prod(given) != math.prod(stored) or wrong_rows:
        count = math.prod(stored) // parsed.block_bytes
        raise BadValueError(
            f"blocks must hold {count} {parsed} blocks of {parsed.block_bytes} bytes for shape {sizes}, flat or "
            f"of shape {stored}; got {math.prod(given) / parsed.block_bytes:g} blocks in shape {given}"
        )
    data = library.contiguous(blocks).reshape(stored)
    device = library.signature(data).device
    if device is not None and not parsed.has_decoder:
        return expanded(library.download(data), parsed, sizes, library, device, "this weight")
    return Weight(data, sizes, Encoding(parsed, blocks=parsed))


def expanded(blocks: Any, format: Format, shape: Shape, library: Library, device: int, name: str) -> Weight:
    """A GPU weight for a format that has no decoder, dequantized on the host."""
    warnings.warn(
        f"{format} has no GPU decoder, so {name} is dequantized once on the host and takes "
        f"{math.prod(shape) * F32.itemsize / 2**20:.1f} MiB of GPU memory as float32 "
        f"instead of {blocks.nbytes / 2**20:.1f} MiB",
        stacklevel=3,
    )
    return Weight(library.from_numpy(dequantize_on_host(blocks, format), device), shape, Encoding(format))


def prepare(
    array: Any,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
) -> Weight:
    """Convert, pad and scale a dense (n, k) weight once, for the precision that `select`'s keywords give.

    The weight keeps no reference to `array`. `out_dtype` only tells `tolerance` what the results will be.
    """
    if isinstance(array, Weight):
        array = array.dequantize()
    library = require_library(array, "array")
    array = library.plain(array)
    fields, address = library.describe(array)
    source = Signature(*fields)
    dtype, shape = parse_dtype(source.dtype, "the dtype of array"), tuple(source.shape)
    if len(shape) != 2:
        raise BadValueError(must_be("the shape of array", "(n, k)", shape))
    if is_complex(dtype):
        raise BadTypeError(f"the dtype of array must be real, as complex operands are not converted; got {dtype}")
    if source.device is not None:
        require_gpu("preparing a GPU array")
    result = dtype if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    # Activations are unknown here; FP32 ones lose the most in conversion.
    activations = Operand(F32 if tolerance is not None and dtype.itemsize < F32.itemsize else dtype)
    problem = Problem(activations, Operand(dtype), 1, NOMINAL_SIZE, *shape, result)
    keywords = Keywords(op, require, tolerance, precision, gpu, out_dtype)
    decision = decide_call(problem, source.device, keywords, parse_settings(snapshot()), any_shape=True)
    chosen, piece = decision.precision, decision._piece

    if source.device is None:
        values, exponents = host.round_operand(library.to_numpy(array).astype(dtype), chosen, -1)
        if exponents is not None:
            values = np.ldexp(values.astype(np.promote_types(dtype, F32)), exponents)
        return Weight(library.from_numpy(values), shape, Encoding(dtype, prepared=chosen, piece=piece))
    view = View(Slot.A, dtype, shape, source.strides, 0, source.misalignment)
    program, stored_shape, scaled = prepare_program(view, chosen, source.device)
    data = library.empty(stored_shape, chosen.input_dtype, source.device)
    exponents = library.empty(shape[:1], EXPONENT, source.device) if scaled else None
    weight = Weight(data, shape, Encoding(dtype, prepared=chosen, piece=piece, scaled=scaled), exponents)
    program.run(library, [address, weight._describe()[1], 0, 0, 0, weight._exponents_address, 0])
    return weight
