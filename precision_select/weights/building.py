"""Making weights: over quantized blocks, and from a dense array converted once."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import require_library
from ..arrays.base import Library, Signature
from ..backends.host_probes import sketch_of
from ..backends.host_scaling import round_operand
from ..backends.program import Program
from ..backends.resources import resources_of
from ..cuda.views import EXPONENT, Slot, slot_addresses
from ..dtypes import F32, F64, DType, parse_dtype, unit_roundoff, working_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..formats import Format, parse_format
from ..planning.check_plans import sketch_shape
from ..planning.weight_plans import preparation
from ..precisions import TRAITS, Guard, Method
from ..specs import Shape, parse_shape
from .device_views import value_view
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


def values_dtype(source: Signature) -> DType:
    """That of an array, or of the values of a weight on a GPU."""
    if not isinstance(source.detail, Encoding):
        return parse_dtype(source.dtype, "the dtype of array")
    return working_dtype(value_view(Slot.A, source).dtype)


def prepared(array: Any, source: Signature, method: Method) -> Weight:
    """A real (n, k) array, or a weight on a GPU, converted for a precision."""
    library, dtype, shape, traits = source.library, values_dtype(source), source.shape, TRAITS[method.precision]
    is_lossy = traits.guard_for(dtype) is not Guard.NONE or 2.0**-traits.input_bits > unit_roundoff(dtype)
    encoding = Encoding(dtype, prepared=method.precision, piece=method.piece, sketched=is_lossy)
    if source.device is None:
        original = library.to_numpy(array).astype(dtype)
        values, exponents = round_operand(original, method.precision)
        if exponents is not None:
            values = np.ldexp(values.astype(np.promote_types(dtype, F32)), exponents)
        sketch = library.from_numpy(sketch_of(original)) if is_lossy else None
        return Weight(library.from_numpy(values), shape, encoding, sketch=sketch)
    plan, stored_shape, scaled = preparation(value_view(Slot.A, source), dtype, method.precision, is_lossy)
    data = library.empty(stored_shape, method.precision.input_dtype, source.device)
    exponents = library.empty(shape[:1], EXPONENT, source.device) if scaled else None
    sketch = library.empty(sketch_shape(*shape), F64, source.device) if is_lossy else None
    weight = Weight(data, shape, replace(encoding, scaled=scaled), exponents, sketch)
    is_weight = isinstance(array, Weight)
    slots = slot_addresses(
        a=array._describe()[1] if is_weight else library.address(array),
        a_exponents=array._exponents_address if is_weight else 0,
        b=library.address(data),
        b_exponents=weight._exponents_address,
        sketch=weight._sketch_address,
    )
    Program(plan, resources_of(source.device)).run(library, slots)
    return weight
