"""How a fused product is shared among blocks and warps."""

import math
from typing import NamedTuple

from ..formats import Format
from .views import VECTOR_BYTES, View, ceil_div, round_up

EXPANDED = Format("expanded", 8, 32)


class Tiling(NamedTuple):
    """See kernels/fused.cuh and kernels/streaming.cuh."""

    tokens: int
    row_warps: int
    depth_warps: int
    tiles: int
    step: int
    chunk: int
    stages: int
    low_bit: int = 3
    high_bit: int = 4
    slices: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.depth_warps

    def chunk_alignment(self, weight: View) -> int:
        return math.gcd(weight.start_alignment, weight.strides[-1], (weight.format or EXPANDED).row_bytes(self.chunk))

    def shared_bytes(self, x: View, weight: View) -> int:
        covered = (weight.format or EXPANDED).row_bytes(self.chunk) + VECTOR_BYTES - self.chunk_alignment(weight)
        pitch = (ceil_div(covered, VECTOR_BYTES) | 1) * VECTOR_BYTES
        weight_stages = ceil_div(self.stages - 1, self.chunk // self.step) + 1
        of_weight = round_up(weight_stages * self.rows * pitch, 128)
        of_results = self.depth_warps * min(self.tokens, 16) * (self.rows + 4) * 4
        return max(of_weight + self.stages * self.tokens * self.step * x.dtype.itemsize, of_results)


def tiling_for(x: View, weight: View, tensor_cores: bool, capability: tuple[int, int]) -> Tiling:
    tokens = x.rows if not tensor_cores else min(max(8, 1 << (x.rows - 1).bit_length()), 128)
    if not weight.format:
        return Tiling(min(tokens, 32), 1, 4, 1, 128, 128, 2)
    return Tiling(tokens, 1, 4, 2, 256, 256, 2) if tokens <= 32 else Tiling(tokens, 2, 2, 2, 128, 256, 2)
