"""A matrix of shape (n, k) that is stored quantized or already converted."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..arrays import library_of, require_library
from ..arrays.base import NUMPY, Described, Library, Signature
from ..backends.program import Program
from ..backends.resources import DeviceResources, resources_of
from ..cuda.views import Slot, View, ceil_div, round_up, slot_addresses
from ..dtypes import F32, parse_dtype, working_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..planning.weight_plans import dequantize_plan
from ..specs import Shape, dense_strides, swap_last
from .encoding import Encoding
from .host_blocks import dequantize_on_host
from .indexing import checked_index

# gguf's dequantizers hold several temporaries of this size at once.
_HOST_SLAB_BYTES = 32 * 2**20


class Weight:
    """Made by `prepare`, `quantized` or `load_gguf`, and taken by `linear`, `matmul`, `gemm` and `select`."""

    # NumPy and PyTorch should refuse a weight, not read it row by row as a sequence.
    __array_ufunc__ = None

    def __init__(self, data: Any, shape: Shape, encoding: Encoding, exponents: Any = None) -> None:
        """`shape` and `data` are as stored, even when the weight is transposed."""
        self._data, self._encoding, self._exponents = data, encoding, exponents
        self._library = require_library(data, "the data")
        stored = self._library.signature(data)
        # The dtype of a view of blocks is only a label; its elements are reached through the format.
        self._stored = stored._replace(shape=shape, dtype=F32 if encoding.blocks else stored.dtype, detail=encoding)
        seen = self._stored
        if encoding.transposed:
            seen = seen._replace(shape=swap_last(shape), strides=seen.strides and swap_last(seen.strides))
        self._described: Described = seen, self._library.address(data)
        self._exponents_address = 0 if exponents is None else self._library.address(exponents)
        self._transpose: Weight | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Weight, (self._data, self._stored.shape, self._encoding, self._exponents)

    def __repr__(self) -> str:
        prepared = f", prepared for {self._encoding.prepared}" if self._encoding.prepared else ""
        place = "the host" if self._stored.device is None else f"GPU {self._stored.device}"
        return f"<Weight {self.shape} {self._encoding.type}{prepared}, on {place}>"

    @property
    def shape(self) -> Shape:
        return self._described[0][1]

    @property
    def nbytes(self) -> int:
        """The memory that it takes as stored."""
        return self._data.nbytes + (0 if self._exponents is None else self._exponents.nbytes)

    @property
    def T(self) -> "Weight":
        """The transpose, sharing the memory."""
        if self._transpose is None:
            encoding = replace(self._encoding, transposed=not self._encoding.transposed)
            self._transpose = Weight(self._data, self._stored.shape, encoding, self._exponents)
        return self._transpose

    def dequantize(self) -> Any:
        """The values as a new array where the weight is: float32, or wider if they are."""
        return self._values(self._library)

    def __getitem__(self, rows: Any) -> Any:
        """The values of some rows, as for an embedding; of a stack of experts, one expert's `Weight`."""
        if self._encoding.transposed:
            raise BadValueError("only a weight that is not transposed can be indexed; use w[rows].T")
        index = checked_index(rows, self.shape[0], self._stored.device)
        if len(self.shape) > 2:
            if index.ndim:
                raise BadTypeError(must_be("the index of an expert", "one integer", rows))
            return Weight(self._library.contiguous(self._data[int(index)]), self.shape[1:], self._encoding)
        flat, k = index.reshape(-1), self.shape[1]
        exponents = None if self._exponents is None else self._library.take(self._exponents, flat)
        taken = Weight(self._library.take(self._data, flat), (len(flat), k), self._encoding, exponents)
        # Rows named by a tensor come back as a tensor.
        library = library_of(rows) or NUMPY
        is_beside = library is not NUMPY and library.signature(rows).device == self._stored.device
        return taken._values(library if is_beside else self._library).reshape(*index.shape, k)

    def _describe(self) -> Described:
        return self._described

    def _values(self, library: Library) -> Any:
        stored = self._stored
        if stored.device is None:
            values = self._host_values()
            return library.from_numpy(values.astype(working_dtype(values.dtype), copy=not self._encoding.blocks))
        rows, k = math.prod(stored.shape[:-1]), stored.shape[-1]
        view = View(
            Slot.B,
            parse_dtype(stored.dtype, "the dtype"),
            (rows, k),
            stored.strides[-2:],
            format=self._encoding.blocks,
        )
        values = library.empty(stored.shape, working_dtype(view.dtype), stored.device)
        slots = slot_addresses(
            b=self._described[1], out=library.address(values), weight_exponents=self._exponents_address
        )
        _dequantizer(view, self._encoding, resources_of(stored.device)).run(library, slots)
        return values.swapaxes(-1, -2) if self._encoding.transposed else values

    def _host_values(self) -> Any:
        values = self._library.to_numpy(self._data)
        if self._encoding.blocks:
            values = dequantize_on_host(values, self._encoding.blocks)
        return values.swapaxes(-1, -2) if self._encoding.transposed else values

    def _host_slabs(self) -> Iterator[Any]:
        """The values, some columns at a time, so that a large weight is never whole in memory."""
        blocks, (rows, columns) = self._encoding.blocks, self.shape
        if blocks is None or rows * columns == 0:
            yield self._host_values()
            return
        data = self._library.to_numpy(self._data)
        width = ceil_div(_HOST_SLAB_BYTES, rows * F32.itemsize)
        width = width if self._encoding.transposed else round_up(width, blocks.block_values)
        for start in range(0, columns, width):
            if self._encoding.transposed:
                yield dequantize_on_host(data[start : start + width], blocks).T
            else:
                yield dequantize_on_host(data[:, blocks.row_bytes(start) : blocks.row_bytes(start + width)], blocks)


def values_signature(weight: Signature, library: Library) -> Signature:
    """Of the array that `Weight._values` gives on a GPU."""
    dtype, shape = working_dtype(parse_dtype(weight.dtype, "the dtype")), weight.shape
    strides = dense_strides(shape, dtype.itemsize)
    if weight.detail.transposed:
        strides = swap_last(dense_strides(swap_last(shape), dtype.itemsize))
    return Signature(library, shape, strides, dtype, 0, weight.device, False)


@functools.lru_cache(maxsize=256)
def _dequantizer(stored: View, encoding: Encoding, device: DeviceResources) -> Program:
    return Program(dequantize_plan(stored, encoding.prepared, encoding.scaled), device)
