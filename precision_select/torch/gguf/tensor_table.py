"""A file's tensors, in the order and the pieces that transformers' models have them."""

from dataclasses import replace
from typing import Any

import torch

from ...arrays.torch_tensors import TORCH
from ...errors import BadValueError
from ...specs import Shape
from ...weights.gguf.file import load_tensor
from ...weights.gguf.header import Unreadable, readable
from ...weights.gguf.shards import Entries
from ...weights.gguf.tensors import TensorEntry

_FOR_QUANTIZED_ACTIVATIONS = ".input_scale"


class TensorTable:
    """It hands each tensor out once, so that any which the model has no place for are noticed."""

    def __init__(self, entries: Entries, paired_head_size: int | None) -> None:
        self._left, self._paired_head_size = dict(entries), paired_head_size

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def unused(self) -> list[str]:
        return [name for name in self._left if not name.endswith(_FOR_QUANTIZED_ACTIVATIONS)]

    def entry(self, name: str) -> TensorEntry:
        return readable(self._left.get(name, Unreadable(f"it has no tensor {name!r}")))

    def take(self, name: str, shape: Shape) -> Any:
        entry = self._removed(name, shape)
        if self._paired_head_size and name.split(".")[-2] in ("attn_q", "attn_k"):
            entry = replace(entry, data=_in_halves(entry.data, self._paired_head_size))
        return load_tensor(name, entry, TORCH, None)

    def values(self, name: str, shape: Shape) -> Any:
        return self.take(name, shape).to(torch.float32, copy=True)

    def split(self, name: str, rows: dict[str, int]) -> None:
        """Put runs of a fused tensor's rows, under these names, in its place."""
        if twice := rows.keys() & self._left.keys():
            raise BadValueError(f"it has both {name!r} and {min(twice)!r}")
        entry, start = self._removed(name, (sum(rows.values()), *self.entry(name).shape[1:])), 0
        for part, count in rows.items():
            self._left[part] = replace(entry, shape=(count, *entry.shape[1:]), data=entry.data[start : start + count])
            start += count

    def _removed(self, name: str, shape: Shape) -> TensorEntry:
        entry = self.entry(name)
        if entry.shape != tuple(shape) or not entry.has_whole_blocks:
            raise BadValueError(f"tensor {name!r} has the shape {entry.shape}, but its metadata say {tuple(shape)}")
        del self._left[name]
        return entry


def _in_halves(rows: Any, head_size: int) -> Any:
    """For Llama, llama.cpp rotates neighbouring rows of a head together, and transformers rows half a head apart."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
