"""GGUF files, read through the `gguf` package and mapped, not loaded."""

import functools
import itertools
import math
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays.base import NUMPY
from ..arrays.cupy_arrays import cupy_library
from ..dtypes import BF16, F16, F32, F64, DType
from ..errors import (
    BadTypeError,
    BadValueError,
    MissingNameError,
    PrecisionSelectError,
    file_error,
    must_be,
    optional_import,
)
from ..formats import Format, find_format
from ..hardware.devices import current_device, require_gpu, survey
from ..specs import Shape
from ..text import printable
from .building import expanded
from .encoding import Encoding
from .host_blocks import dequantize_on_host
from .weight import Weight

_FLOATS = {"F16": F16, "BF16": BF16, "F32": F32, "F64": F64}
_INTEGERS = {f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class TensorEntry:
    shape: Shape
    type: DType | Format
    data: Any  # mapped; for a quantized tensor, its bytes

    @property
    def is_weight(self) -> bool:
        return len(self.shape) > 1 and (isinstance(self.type, Format) or self.type.kind != "i")


class GgufWeights(Mapping[str, Any]):
    """A file's tensors by name. Each is loaded when first asked for, and then kept."""

    def __init__(self, path: str, device: int | None) -> None:
        self._path, self._device = path, device
        self._reader, self._entries = read_gguf(path)
        self._loaded: dict[str, Any] = {}

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The file's key-value pairs, as Python values."""
        values = {}
        for name, field in self._reader.fields.items():
            try:
                if not name.startswith("GGUF."):  # the reader's own entries for the header
                    values[name] = field.contents()
            except ValueError as error:
                raise BadValueError(printable(f"{self._path}: metadata {name!r} is damaged: {error}")) from error
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            raise MissingNameError(must_be("the name", f"that of a tensor in {self._path}", name))
        if name not in self._loaded:
            self._loaded[name] = self._load(name, self._entries[name])
        return self._loaded[name]

    def _load(self, name: str, entry: TensorEntry) -> Any:
        device, blocks = self._device, entry.type if isinstance(entry.type, Format) else None
        library = NUMPY if device is None else cupy_library()
        if not entry.is_weight:
            return library.from_numpy(dequantize_on_host(entry.data, blocks) if blocks else entry.data, device)
        if blocks and device is not None and not blocks.has_decoder:
            return expanded(entry.data, blocks, entry.shape, library, device, f"tensor {name!r}")
        return Weight(library.from_numpy(entry.data, device), entry.shape, Encoding(entry.type, blocks))


def load_gguf(path: str | os.PathLike[str], device: Any = None) -> GgufWeights:
    """Map a GGUF file: name -> `Weight` (1-D tensors: arrays), with its key-value pairs in `.metadata`.

    `device` is "cpu", a GPU's index or "cuda:N". By default it is the current GPU, or the host without one.
    """
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(must_be("path", "a file name", path))
    return GgufWeights(os.fspath(path), _parse_device(device))


def _parse_device(device: Any) -> int | None:
    if device is None:
        return current_device() if survey().can_run else None
    accepted = '"cpu", "cuda", "cuda:N", the index of a GPU or None'
    # CuPy's devices have an id, and PyTorch's print as their names.
    name = str(getattr(device, "id", device)).strip().lower()
    if name in ("cpu", "host"):
        return None
    if isinstance(device, bool) or not (name == "cuda" or name.removeprefix("cuda:").isdecimal()):
        raise BadValueError(must_be("device", accepted, device))
    count = len(require_gpu(f"device={device!r}").devices)
    index = current_device() if name == "cuda" else int(name.removeprefix("cuda:"))
    if index is None or index >= count:
        raise BadValueError(must_be("device", f"one of the {count} visible GPUs, counted from 0", device))
    return index


def read_gguf(path: str) -> tuple[Any, dict[str, TensorEntry]]:
    """The reader and the checked tensor table."""
    gguf = optional_import("gguf", "reading a GGUF file", "gguf")
    entries: dict[str, TensorEntry] = {}

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """The package's own table building fails without naming the tensor, and its reads pass the end."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if offset + np.dtype(dtype).itemsize * int(count) > self.data.size:
                raise BadValueError(f"the file is truncated: it ends at byte {self.data.size}, inside its header")
            return super()._get(offset, dtype, count, override_order)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            if self.byte_order != "I":
                raise BadValueError("its byte order is not this machine's; convert it with gguf-convert-endian")
            entries.update(_tensor_table(gguf, np.asarray(self.data), int(start), int(self.alignment), fields))

    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise BadValueError("it is a pipe, and a model is mapped, not read: save it to a file first")
            if file.read(4) != b"GGUF":
                raise BadValueError("not a GGUF file: it does not start with the bytes GGUF")
        return Reader(path), entries
    except OSError as error:
        raise file_error(error) from None
    except PrecisionSelectError as error:
        raise BadValueError(printable(f"{path}: {error}")) from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise BadValueError(printable(f"{path}: its header is damaged: {error}")) from error


def _tensor_table(gguf: Any, data: Any, start: int, alignment: int, fields: list[Any]) -> dict[str, TensorEntry]:
    table: dict[str, TensorEntry] = {}
    by_offset = sorted(fields, key=lambda field: int(field.parts[5][0]))  # tensors lie end to end, but for alignment
    following = {id(field): after for field, after in itertools.pairwise(by_offset)}
    for field in fields:
        *_, dimensions, code, offset = field.parts
        label, shape = f"tensor {field.name!r}", tuple(map(operator.index, dimensions[::-1])) or (1,)
        if field.name in table:
            raise BadValueError(f"{label} appears twice")
        kind = _tensor_type(gguf, int(code[0]), label)
        if isinstance(kind, Format):
            kind.check_row(shape[-1], label)
        row_bytes = kind.row_bytes(shape[-1]) if isinstance(kind, Format) else shape[-1] * kind.itemsize
        first = start + int(offset[0])
        size = math.prod(shape[:-1]) * row_bytes
        after = following.get(id(field))
        room = int(after.parts[5][0]) - int(offset[0]) if after else size
        if not size <= room < size + alignment:
            raise BadValueError(
                f"{label} has the wrong block count: shape {shape} in {kind} takes {size} bytes, "
                f"but {after and after.name!r} starts after {room}"
            )
        if first + size > data.size:
            raise BadValueError(f"{label} is truncated: it ends at byte {first + size} of a file of {data.size}")
        stored = data[first : first + size].reshape(*shape[:-1], row_bytes)
        table[field.name] = TensorEntry(shape, kind, stored if isinstance(kind, Format) else stored.view(kind))
    return table


def _tensor_type(gguf: Any, code: int, label: str) -> DType | Format:
    name = next((kind.name for kind in gguf.GGMLQuantizationType if kind == code), None)
    if name is None:
        raise BadValueError(f"{label} has the unknown type {code}")
    found = find_format(name) or {**_FLOATS, **_INTEGERS}.get(name)
    if found is None:
        raise BadValueError(f"{label} has the type {name}, which cannot be dequantized")
    return found
