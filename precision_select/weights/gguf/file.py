"""The weights of a GGUF model, by name."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...arrays.base import NUMPY, Library
from ...arrays.cupy_arrays import cupy_library
from ...errors import BadTypeError, MissingNameError, must_be
from ..encoding import Encoding
from ..places import parse_device
from ..storing import Stored, dequantize_on_host, expanded, from_host
from ..weight import Weight
from .header import PartlyReadableMapping, Unreadable, readable
from .scales import with_scales_applied
from .shards import read_model
from .tensors import TensorEntry


class GgufWeights(Mapping[str, Any]):
    """A model's tensors by name. Each is loaded when first asked for, and then kept."""

    def __init__(self, path: str, device: int | None, apply_scales: bool = False) -> None:
        self._path, self._device = path, device
        self._opened_with = str(Path(path).absolute()), device, apply_scales
        self._header, entries = read_model(path)
        self._entries = with_scales_applied(entries, path) if apply_scales else entries
        self._loaded: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GgufWeights, self._opened_with

    @functools.cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The key-value pairs, as a dict of Python values. Text that is not UTF-8 is an error when it is asked for."""
        values = {key: self._header.item(key) for key in self._header}
        return PartlyReadableMapping(values) if Unreadable in map(type, values.values()) else values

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
            library = NUMPY if self._device is None else cupy_library()
            self._loaded[name] = load_tensor(name, readable(self._entries[name]), library, self._device)
        return self._loaded[name]


def load_tensor(name: str, entry: TensorEntry, library: Library, device: int | None) -> Any:
    if not entry.is_weight:
        values = dequantize_on_host(entry.data, entry.blocks).reshape(entry.shape) if entry.blocks else entry.data
        return library.from_numpy(values, device)
    stored, label = Stored(entry.data, entry.shape, Encoding(entry.type, entry.blocks)), f"tensor {name!r}"
    if not entry.has_whole_blocks:
        stored = expanded(stored, f"{entry.type}'s blocks run across rows of {entry.shape[-1]}", label, device)
    return Weight(*from_host(stored._replace(factors=entry.factors), library, device))


def parse_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(must_be("path", "a file name", path))
    return os.fsdecode(path)


def load_gguf(path: str | os.PathLike[str], device: Any = None, *, apply_scales: bool | None = True) -> GgufWeights:
    """Open a GGUF file as a mapping from names to `Weight`s, or to arrays for 1-D tensors. It also has `.metadata`.

    For a model in shards, `path` is any of them. `device` is "cpu", a GPU's index or "cuda:N". By default it is the
    current GPU, or the CPU if there is none. If the file has a tensor `NAME.scale`, the weight `NAME` includes that
    factor and the tensor is left out. With `apply_scales=False` both stay as they are stored.
    """
    if apply_scales not in (None, True, False):
        raise BadTypeError(must_be("apply_scales", "True or False", apply_scales))
    return GgufWeights(parse_path(path), parse_device(device), apply_scales is None or bool(apply_scales))
