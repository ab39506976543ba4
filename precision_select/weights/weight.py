"""A matrix of shape (n, k) that is stored quantized or already converted."""

import itertools
import math
import uuid
import weakref
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..algorithms.checks.imitation import part_of_sketch
from ..algorithms.host.lines import Lines
from ..arrays import library_of, require_library
from ..arrays.base import NUMPY, Described, Library
from ..arrays.cupy_arrays import CupyLibrary, cupy_library
from ..device.resources import resources_of
from ..device.views import Slot
from ..dtypes import F32, working_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..specs import Shape, swap_last
from .device_values import DeviceValues
from .device_views import value_view
from .encoding import Encoding
from .indexing import checked_index
from .places import parse_device
from .storing import Stored, dequantize_on_host, from_host, prepared_again

# A traced product can hold only tensors and text, so it names a weight by a handle that no other process has.
by_handle: weakref.WeakValueDictionary[str, "Weight"] = weakref.WeakValueDictionary()
_handles = map(f"{uuid.uuid4().hex}-{{}}".format, itertools.count())


class Weight:
    """Made by `prepare`, `quantized` or `load_gguf`, and taken by `linear`, `matmul`, `gemm` and `select`.

    `w[rows]` gives the values of some rows, and `stack[expert]` one expert's `Weight`.
    """

    # NumPy and PyTorch should refuse a weight, not read it row by row as a sequence.
    __array_ufunc__ = None

    def __init__(
        self,
        data: Any,
        shape: Shape,
        encoding: Encoding,
        exponents: Any = None,
        sketch: Any = None,
        factors: tuple[float, ...] = (),
    ) -> None:
        """`shape` and `data` are as stored, even when the weight is transposed.

        `factors` multiply the values: one for all, or one for each expert.
        """
        self._data, self._exponents, self._sketch, self._factors = data, exponents, sketch, factors
        self._library = require_library(data, "the data")
        stored = self._library.signature(data)
        # The dtype of blocks or of FP8 is only a label; their elements are reached through the encoding.
        is_label = encoding.blocks or (encoding.is_in_bytes and stored.device is not None)
        self._stored = stored._replace(shape=shape, dtype=F32 if is_label else stored.dtype)
        self._exponents_address = 0 if exponents is None else self._library.address(exponents)
        self._sketch_address = 0 if sketch is None else self._library.address(sketch)
        self._see_as(replace(encoding, has_factor=bool(factors)), self._library.address(data))
        self._transpose: Weight | None = self.T  # now, as compiled code could not make it

    def _see_as(self, encoding: Encoding, address: int) -> None:
        self._encoding = encoding
        seen = self._stored = self._stored._replace(detail=encoding)
        if encoding.transposed:
            seen = seen._replace(shape=swap_last(seen.shape), strides=seen.strides and swap_last(seen.strides))
        self._signature, self._address = seen, address
        # Kept, so that they live as long as this one for a trace that names them.
        self._transpose = None
        self._unbound: Weight | None = None
        self._handle = next(_handles)
        by_handle[self._handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Weight, tuple(self._parts())

    def __repr__(self) -> str:
        prepared = f", prepared for {self._encoding.prepared}" if self._encoding.prepared else ""
        place = "the host" if self._stored.device is None else f"GPU {self._stored.device}"
        return f"<Weight {self.shape} {self._encoding.type}{prepared}, on {place}>"

    @property
    def shape(self) -> Shape:
        """(n, k), or (experts, n, k)."""
        return self._signature.shape

    @property
    def nbytes(self) -> int:
        """The memory that it takes as stored."""
        return self._data.nbytes + (0 if self._exponents is None else self._exponents.nbytes)

    @property
    def data(self) -> NoReturn:
        # Tools that change a layer's weight in place ask for this, as PEFT does to merge an adapter.
        raise AttributeError("a Weight cannot be changed or merged into; dequantize() gives a copy of its values")

    @property
    def T(self) -> "Weight":
        """The transpose, sharing the memory."""
        if self._transpose is None:
            self._transpose = self._seen_as(replace(self._encoding, transposed=not self._encoding.transposed))
        return self._transpose

    def dequantize(self) -> Any:
        """The values as a new array on the weight's device: float32, or wider if they are."""
        return self._values(self._library)

    def to(self, device: Any) -> "Weight":
        """The same weight on "cpu", "cuda:N" or the GPU of that index. It is not copied if it is there already."""
        if (target := parse_device(device)) == self._stored.device:
            return self
        own, encoding = self._library, self._encoding
        # NumPy has no device and CuPy has no host.
        is_one_sided = own is NUMPY or isinstance(own, CupyLibrary)
        library = own if not is_one_sided else NUMPY if target is None else cupy_library()
        if encoding.prepared is None:
            stored = self._parts()._replace(data=own.download(self._data))
            return Weight(*from_host(stored, library, target))
        values = self._data if self._stored.device is None else self._on_device(own).whole(self._stored.shape)
        stored = prepared_again(own.download(values), library, target, encoding)
        sketch = None if self._sketch is None else library.from_numpy(own.download(self._sketch), target)
        encoding = replace(stored.encoding, sketched=encoding.sketched)
        return Weight(*stored._replace(encoding=encoding, sketch=sketch, factors=self._factors))

    def __getitem__(self, rows: Any) -> Any:
        """The values of some rows, as for an embedding; of a stack of experts, one expert's `Weight`."""
        if self._encoding.transposed:
            raise BadValueError("only a weight that is not transposed can be indexed; use w[rows].T")
        index = checked_index(rows, self.shape[0], self._stored.device)
        if len(self.shape) > 2:
            if index.ndim:
                raise BadTypeError(must_be("the index of an expert", "one integer", rows))
            factors = (self._factors[int(index)],) if len(self._factors) > 1 else self._factors
            return Weight(self._data[int(index)], self.shape[1:], self._encoding, factors=factors)
        # Rows named by a tensor come back as a tensor.
        library = library_of(rows) or NUMPY
        if library is NUMPY or library.signature(rows).device != self._stored.device:
            library = self._library
        if self._stored.device is not None:
            return self._on_device(library, self._factors).rows(index)
        values = self._host_values(self._library.to_numpy(self._data)[index.ravel()])
        return library.from_numpy(values.reshape(*index.shape, self.shape[1]))

    def _parts(self) -> Stored:
        return Stored(self._data, self._stored.shape, self._encoding, self._exponents, self._sketch, self._factors)

    def _describe(self) -> Described:
        return self._signature, self._address

    def _seen_as(self, encoding: Encoding) -> "Weight":
        other = object.__new__(Weight)
        vars(other).update(vars(self))
        other._see_as(encoding, self._address)
        return other

    def _thawed(self) -> "Weight":
        """The same values, bound to no precision."""
        if self._encoding.prepared and self._unbound is None:
            self._unbound = self._seen_as(replace(self._encoding, thawed=True, sketched=False))
        return self if self._unbound is None else self._unbound

    def _values(self, library: Library) -> Any:
        if self._stored.device is None:
            values = library.from_numpy(self._host_values(self._library.to_numpy(self._data)))
        else:
            values = self._on_device(library, self._factors).whole(self._stored.shape)
        return values.swapaxes(-1, -2) if self._encoding.transposed else values

    def _on_device(self, library: Library, factors: tuple[float, ...] = ()) -> DeviceValues:
        stored = self._stored
        assert stored.device is not None
        tall = stored._replace(
            shape=(math.prod(stored.shape[:-1]), stored.shape[-1]),
            strides=stored.strides[-2:],
            detail=replace(self._encoding, transposed=False),
        )
        device = resources_of(stored.device)
        return DeviceValues(value_view(Slot.B, tall), self._address, self._exponents_address, device, library, factors)

    def _decoded(self, data: Any) -> Any:
        return dequantize_on_host(data, self._encoding.blocks) if self._encoding.blocks else data

    def _host_values(self, data: Any) -> Any:
        values = self._decoded(data)
        values = values.astype(working_dtype(values.dtype), copy=not self._encoding.blocks)
        if self._factors:
            values *= np.reshape(self._factors, (-1,) + (1,) * (values.ndim - 1)).astype(values.dtype)
        return values

    def _host_lines(self) -> Lines:
        """Its rows, or its columns if it is transposed. The weight's factor is not applied."""
        data, encoding, blocks = self._library.to_numpy(self._data), self._encoding, self._encoding.blocks

        def read(start: int, stop: int) -> Any:
            if not encoding.transposed:
                return self._decoded(data[start:stop])
            columns = slice(blocks.row_bytes(start), blocks.row_bytes(stop)) if blocks else slice(start, stop)
            return self._decoded(data[:, columns]).T

        return Lines(
            self.shape,
            F32 if blocks else data.dtype,
            read,
            is_expanded=True,
            is_encoded=encoding.is_quantized or encoding.prepared is not None,
            unit=blocks.block_values if blocks and encoding.transposed else 1,
        )

    def _host_sketch(self, along_rows: bool) -> Any:
        return part_of_sketch(self._library.to_numpy(self._sketch), self._stored.shape, along_rows)
