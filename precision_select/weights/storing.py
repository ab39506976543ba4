"""The arrays that a weight consists of, and how they are made for the host or a GPU."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.checks.imitation import sketch_of
from ..algorithms.checks.planner import sketch_shape
from ..algorithms.host.scaling import round_operand
from ..algorithms.quantized.weight_plans import preparation
from ..arrays.base import Library, Signature
from ..device.bound_plans import BoundPlan
from ..device.resources import resources_of
from ..device.views import EXPONENT, Addresses, Slot
from ..dtypes import F32, F64, I8, parse_dtype
from ..errors import optional_import
from ..formats import Format
from ..specs import Shape
from .device_views import value_view
from .encoding import Encoding


class Stored(NamedTuple):
    """The arguments of `Weight`."""

    data: Any
    shape: Shape
    encoding: Encoding
    exponents: Any = None
    sketch: Any = None
    factors: tuple[float, ...] = ()


def from_host(stored: Stored, library: Library, device: int | None) -> Stored:
    """Move a weight that is not prepared from NumPy to another library or device."""
    return stored._replace(data=library.from_numpy(stored.data, device))


def expanded(stored: Stored, because: str, name: str, device: int | None) -> Stored:
    """NumPy's blocks, dequantized."""
    assert stored.encoding.blocks
    warnings.warn(
        f"{because}, so {name} is dequantized once on the host and takes "
        f"{math.prod(stored.shape) * F32.itemsize / 2**20:.1f} MiB of {'' if device is None else 'GPU '}memory "
        f"as float32 instead of {stored.data.nbytes / 2**20:.1f} MiB",
        stacklevel=4,
    )
    values = dequantize_on_host(stored.data, stored.encoding.blocks).reshape(stored.shape)
    return stored._replace(data=values, encoding=replace(stored.encoding, blocks=None))


def prepared_on_host(original: Any, library: Library, encoding: Encoding) -> Stored:
    assert encoding.prepared
    values, exponents = round_operand(original, encoding.prepared)
    if exponents is not None:
        values = np.ldexp(values.astype(np.promote_types(original.dtype, F32)), exponents)
    sketch = library.from_numpy(sketch_of(original)) if encoding.sketched else None
    return Stored(library.from_numpy(values), original.shape, replace(encoding, scaled=False), sketch=sketch)


def prepared_on_device(source: Signature, address: int, exponents_address: int, encoding: Encoding) -> Stored:
    """`source` is an array or a weight."""
    library, shape, device, precision = source.library, source.shape, source.device, encoding.prepared
    assert precision and device is not None
    dtype = parse_dtype(encoding.type, "the dtype")
    plan, stored_shape, scaled = preparation(value_view(Slot.A, source), dtype, precision, encoding.sketched)
    data = library.empty(stored_shape, I8 if encoding.is_in_bytes else precision.input_dtype, device)
    exponents = library.empty(shape[:1], EXPONENT, device) if scaled else None
    sketch = library.empty(sketch_shape(*shape), F64, device) if encoding.sketched else None
    filled = {Slot.B: data, Slot.B_EXPONENTS: exponents, Slot.SKETCH: sketch}
    addresses: Addresses = {slot: library.address(array) for slot, array in filled.items() if array is not None}
    BoundPlan(plan, resources_of(device)).run(
        library, {Slot.A: address, Slot.A_EXPONENTS: exponents_address, **addresses}
    )
    return Stored(data, shape, replace(encoding, scaled=scaled), exponents, sketch)


def prepared_again(values: Any, library: Library, device: int | None, encoding: Encoding) -> Stored:
    """From NumPy's copy of a prepared weight's values, as the host and a GPU store them differently. No sketch."""
    assert encoding.prepared
    bare, dtype = replace(encoding, sketched=False), parse_dtype(encoding.type, "the dtype")
    # Rounding may have taken a value past its original type, but not where that is the input type.
    values = values.astype(dtype) if dtype == encoding.prepared.input_dtype else values
    if device is None:
        return prepared_on_host(values, library, bare)
    array = library.from_numpy(values, device)
    stored = prepared_on_device(library.signature(array), library.address(array), 0, replace(bare, type=values.dtype))
    return stored._replace(encoding=replace(stored.encoding, type=dtype))


def dequantize_on_host(blocks: Any, format: Format) -> Any:
    """float32 values, for an array whose last axis holds whole blocks."""
    gguf = optional_import("gguf", f"dequantizing {format} on the host", "gguf")
    shape = (*blocks.shape[:-1], blocks.shape[-1] // format.block_bytes * format.block_values)
    if blocks.size == 0:
        return np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):
        return gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[format.name.upper()])
