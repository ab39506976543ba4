"""The header of one GGUF file. Opening it steps over the values; each is decoded only when it is asked for."""

import struct
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np

from ...errors import BadValueError
from ...specs import Shape
from ...text import printable

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_LEAST_BYTES = {**{kind: struct.calcsize(f"<{code}") for kind, code in _NUMBERS.items()}, _STRING: 8, _ARRAY: 12}
_LEAST_PAIR_BYTES, _LEAST_TENSOR_BYTES = 13, 24
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_DEEPEST_ARRAY = MOST_DIMENSIONS = 32


class TensorRecord(NamedTuple):
    name: bytes
    shape: Shape  # rows first
    type: int
    offset: int  # from the start of the data


class Unreadable(NamedTuple):
    """It takes a damaged item's place, so that the file's other items can still be read."""

    because: str


def readable(item: Any) -> Any:
    if isinstance(item, Unreadable):
        raise BadValueError(printable(item.because))
    return item


def name_of(stored: bytes) -> str:
    return stored.decode(errors="backslashreplace")


class _PartlyReadableList(Sequence[Any]):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        found = self._items[index]
        return list(map(readable, found)) if isinstance(index, slice) else readable(found)


class PartlyReadableMapping(Mapping[str, Any]):
    def __init__(self, items: dict[str, Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Any:
        return readable(self.item(key))

    def item(self, key: str) -> Any:
        """The value, or an `Unreadable`."""
        return self._items[key]


class _Cursor:
    def __init__(self, content: mmap, position: int) -> None:
        self._content, self.position = content, position

    def skip(self, size: int) -> int:
        """Step over some bytes, and return where they start."""
        if self.position + size > len(self._content):
            raise BadValueError(f"the file is truncated: it ends at byte {len(self._content)}, inside its header")
        self.position += size
        return self.position - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._content, self.skip(struct.calcsize(f"<{code}")))[0]

    def string(self) -> bytes:
        return self._content[self.skip(self.number("Q")) : self.position]

    def count(self, of_what: str, least_bytes: int, code: str = "Q") -> int:
        count = self.number(code)
        if count * least_bytes > len(self._content) - self.position:
            raise BadValueError(
                f"the file is damaged or truncated: it ends at byte {len(self._content)}, inside its header, "
                f"which counts {count} {of_what}"
            )
        return count

    def kind(self, label: str) -> int:
        if (kind := self.number("I")) not in _LEAST_BYTES:
            raise BadValueError(f"its header is damaged: {label} has the unknown type {kind}")
        return kind

    def array_head(self, label: str) -> tuple[int, int]:
        kind = self.kind(label)
        return kind, self.count(f"items in {label}", _LEAST_BYTES[kind])

    def skip_values(self, kind: int, count: int, label: str, depth: int = 0) -> None:
        if kind == _ARRAY:
            if depth > _DEEPEST_ARRAY:
                raise BadValueError(f"its header is damaged: {label} has arrays more than {_DEEPEST_ARRAY} deep")
            for _ in range(count):
                self.skip_values(*self.array_head(label), label, depth + 1)
        elif kind == _STRING:
            content, position, length_at = self._content, self.position, _LENGTH.unpack_from
            try:
                for _ in range(count):
                    position += 8 + length_at(content, position)[0]
            except (struct.error, OverflowError):
                position += 8
            self.skip(position - self.position)
        else:
            self.skip(count * _LEAST_BYTES[kind])

    def values(self, kind: int, count: int, label_of: Callable[[int], str]) -> tuple[list[Any], bool]:
        """The values, and whether all are readable. They were skipped at opening, so they are known to be there."""
        if kind in _NUMBERS:
            start = self.skip(count * _LEAST_BYTES[kind])
            return np.frombuffer(self._content, f"<{_NUMBERS[kind]}", count, start).tolist(), True
        if kind == _ARRAY:
            return [self._array(label_of(index)) for index in range(count)], True
        content, end, length_at = self._content, self.position, _LENGTH.unpack_from
        strings: list[Any] = [None] * count
        are_readable = True
        for index in range(count):
            start = end + 8
            end = start + length_at(content, end)[0]
            try:
                strings[index] = content[start:end].decode()
            except UnicodeDecodeError:
                strings[index] = Unreadable(f"{label_of(index)} is not UTF-8: {content[start:end][:64]!r}")
                are_readable = False
        self.position = end
        return strings, are_readable

    def _array(self, label: str) -> Sequence[Any]:
        items, are_readable = self.values(*self.array_head(label), lambda index: f"{label}[{index}]")
        return items if are_readable else _PartlyReadableList(items)


class Header(PartlyReadableMapping):
    """The key-value pairs, and where the tensors are. Errors at opening leave the path to the caller."""

    def __init__(self, path: str, content: mmap) -> None:
        self.path, self.content = path, content
        cursor = _Cursor(content, len(b"GGUF"))
        _check_version(cursor.number("I"))
        tensors, pairs = cursor.count("tensors", _LEAST_TENSOR_BYTES), cursor.count("keys", _LEAST_PAIR_BYTES)
        super().__init__({})  # for each key, its value's type and position
        for _ in range(pairs):
            key = name_of(cursor.string())
            label = f"metadata {key[:200]!r}"
            if key in self._items:
                raise BadValueError(f"{label} appears twice")
            kind = cursor.kind(label)
            self._items[key] = kind, cursor.position
            cursor.skip_values(kind, 1, label)
        self.tensors = [_tensor_record(cursor) for _ in range(tensors)]
        self.alignment = self.item("general.alignment") if "general.alignment" in self else _DEFAULT_ALIGNMENT
        if type(self.alignment) is not int or self.alignment <= 0 or self.alignment.bit_count() != 1:
            raise BadValueError("its header is damaged: general.alignment is not a power of two")
        self.data_start = cursor.position + -cursor.position % self.alignment

    def item(self, key: str) -> Any:
        kind, position = self._items[key]
        (value,), _ = _Cursor(self.content, position).values(kind, 1, lambda _: f"{self.path}: metadata {key!r}")
        return value

    def places_in(self, key: str, wanted: Container[str]) -> list[int]:
        """Where a list of strings has any of these. Strings that are not UTF-8 are passed over."""
        value = self.item(key) if key in self else []
        items = value._items if isinstance(value, _PartlyReadableList) else value if isinstance(value, list) else []
        return [place for place, item in enumerate(items) if isinstance(item, str) and item in wanted]


def _check_version(version: int) -> None:
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise BadValueError("its byte order is not this machine's; convert it with gguf-convert-endian")
    if version not in _VERSIONS:
        raise BadValueError(f"it has version {version} of GGUF; versions 2 and 3 can be read")


def _tensor_record(cursor: _Cursor) -> TensorRecord:
    name = cursor.string()
    rank = cursor.count(f"dimensions of tensor {name_of(name[:200])!r}", _LENGTH.size, "I")
    if rank > MOST_DIMENSIONS:
        raise BadValueError(f"its header is damaged: tensor {name_of(name[:200])!r} has {rank} dimensions")
    sizes = [cursor.number("Q") for _ in range(rank)]
    return TensorRecord(name, tuple(sizes[::-1]) or (1,), cursor.number("I"), cursor.number("Q"))
