"""Making weights: over quantized blocks, and from a dense array converted once."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import require_library
from ..arrays.base import Library
from ..backends import host
from ..backends.program import Program
from ..backends.resources import resources_of
from ..cuda.views import EXPONENT, Slot, View, slot_addresses
from ..dtypes import F32, parse_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..formats import Format, parse_format
from ..planning.weight_plans import preparation
from ..precisions import Method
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


def prepared(array: Any, library: Library, method: Method) -> Weight:
    """A real (n, k) array, converted for a precision."""
    source = library.signature(array)
    dtype, shape = parse_dtype(source.dtype, "the dtype of array"), source.shape
    encoding = Encoding(dtype, prepared=method.precision, piece=method.piece)
    if source.device is None:
        values, exponents = host.round_operand(library.to_numpy(array).astype(dtype), method.precision, -1)
        if exponents is not None:
            values = np.ldexp(values.astype(np.promote_types(dtype, F32)), exponents)
        return Weight(library.from_numpy(values), shape, encoding)
    view = View(Slot.A, dtype, shape, source.strides, base_misalignment=source.misalignment)
    plan, stored_shape, scaled = preparation(view, method.precision)
    data = library.empty(stored_shape, method.precision.input_dtype, source.device)
    exponents = library.empty(shape[:1], EXPONENT, source.device) if scaled else None
    weight = Weight(data, shape, replace(encoding, scaled=scaled), exponents)
    slots = slot_addresses(
        a=library.address(array), b=library.address(data), weight_exponents=weight._exponents_address
    )
    Program(plan, resources_of(source.device)).run(library, slots)
    return weight
