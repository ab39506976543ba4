"""How a fused product is shared among blocks and warps.

The first choices were the fastest of several hundred on an H100. Those after them are for less shared memory.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...device.views import VECTOR_BYTES, View, ceil_div, round_up
from ...dtypes import F16
from ...formats import WITH_CODEBOOKS, Format
from ...hardware.gpu import most_shared_bytes

_EXPANDED = Format("expanded", 8, 32)  # as in device/kernels/sources.cuh
_TOKEN_COUNTS = (16, 32, 48, 64, 96, 128)  # each is a kernel to compile
_FULL_GRID = 512  # of the smallest blocks, which then hide each other's waiting
_BUSY_THREADS = 256  # on one multiprocessor, for some to work while others wait
_SMALL_WEIGHT = 2**24
_SHORTEST_SLICE = 1024
SLICE_GROUP = 16  # a thread adds slices one after another, so over two such groups are added in two passes
_LONGEST_UNSLICED = 4096  # for few tokens; up to here the last pass would cost more than slices save
_SHORT_ROW = 256
# For each lane to take whole bytes: the bit of a column that chooses between a byte's two codes.
_NIBBLE_BITS = {"q4_k": 5, "q5_k": 5, "q8_0": None, **dict.fromkeys(WITH_CODEBOOKS)}
_USUAL_NIBBLE_BIT = 4
# In these, lanes that sit side by side already have the most in common.
_SIDE_BY_SIDE = ("q2_k", "q3_k", "q6_k", "nvfp4", "tq1_0", "tq2_0", _EXPANDED.name)


class Tiling(NamedTuple):
    """See kernels/fused.cuh and kernels/streaming.cuh."""

    tokens: int
    row_warps: int
    depth_warps: int
    tiles: int
    step: int
    chunk: int
    stages: int = 2
    low_bit: int = 3
    high_bit: int = 4
    least_blocks: int = 1  # on one multiprocessor, which limits the registers
    slices: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.depth_warps

    def chunk_alignment(self, weight: View) -> int:
        return math.gcd(weight.start_alignment, weight.strides[-1], (weight.format or _EXPANDED).row_bytes(self.chunk))

    def shared_bytes(self, x: View, weight: View) -> int:
        covered = (weight.format or _EXPANDED).row_bytes(self.chunk) + VECTOR_BYTES - self.chunk_alignment(weight)
        pitch = (ceil_div(covered, VECTOR_BYTES) | 1) * VECTOR_BYTES
        weight_stages = ceil_div(self.stages - 1, self.chunk // self.step) + 1
        of_weight = round_up(weight_stages * self.rows * pitch, 128)
        of_results = self.depth_warps * min(self.tokens, 16) * (self.rows + 4) * 4
        return max(of_weight + self.stages * self.tokens * self.step * x.dtype.itemsize, of_results)


def tiling_for(x: View, weight: View, tensor_cores: bool, capability: tuple[int, int]) -> Tiling:
    """For x @ weight, with x as the kernel reads it."""
    format, room = weight.format or _EXPANDED, most_shared_bytes(capability)
    is_streaming = not tensor_cores or x.rows <= 16
    choices = _for_few(x, weight, tensor_cores) if is_streaming else _for_many(x, weight)
    if x.columns <= _SHORT_ROW:
        choices = itertools.chain([_for_short_rows(x, tensor_cores)], choices)
    whole = (choice._replace(chunk=max(choice.chunk, format.block_values)) for choice in choices)
    sizes = {tiling: tiling.shared_bytes(x, weight) for tiling in whole}
    fitting = (tiling for tiling, size in sizes.items() if size * ceil_div(_BUSY_THREADS, tiling.threads) < room)
    tiling = next(fitting, min(sizes, key=sizes.__getitem__))
    # Lanes that are far apart keep more in registers, which FP32 sums for several tokens need themselves.
    is_crowded = not tensor_cores and x.rows > 4
    if format.name not in _SIDE_BY_SIDE and not is_crowded:
        tiling = _with_lanes_apart(tiling, _NIBBLE_BITS.get(format.name, _USUAL_NIBBLE_BIT))
    is_whole = is_streaming and x.columns <= _LONGEST_UNSLICED
    return tiling if is_whole else tiling._replace(slices=_slices(tiling, x, weight))


def _token_count(rows: int, most: int = _TOKEN_COUNTS[-1]) -> int:
    each = ceil_div(rows, ceil_div(rows, most))
    return next(count for count in _TOKEN_COUNTS if count >= each)


def _for_short_rows(x: View, tensor_cores: bool) -> Tiling:
    """There is too little of K for warps to share, so each takes rows of its own."""
    tokens = _token_count(x.rows, most=64) if tensor_cores else x.rows
    return Tiling(tokens, row_warps=4, depth_warps=1, tiles=1, step=64, chunk=64, least_blocks=4)


def _for_few(x: View, weight: View, tensor_cores: bool) -> Iterator[Tiling]:
    """Blocks of 16 rows, whose four warps share K."""
    tokens = _token_count(x.rows) if tensor_cores else x.rows
    is_light = (weight.format or _EXPANDED).row_bytes(1024) <= 1024 * 5 // 8
    steps_and_stages = [(512, 2), (256, 2), (128, 2)]
    if ceil_div(weight.columns, 16) < _FULL_GRID and x.columns > 1024:
        steps_and_stages.insert(0, (1024, 2) if is_light else (512, 3))
    elif is_light and tokens in (3, 4):
        steps_and_stages.insert(0, (512, 3))
    for step, stages in steps_and_stages:
        least_blocks = 1 if tokens > 6 else 7 if tokens <= 2 and step <= 512 else 4
        yield Tiling(tokens, 1, depth_warps=4, tiles=1, step=step, chunk=step, stages=stages, least_blocks=least_blocks)


def _for_many(x: View, weight: View) -> Iterator[Tiling]:
    """Taller blocks, since each reads all of x."""
    tokens, fewer = _token_count(x.rows), _token_count(x.rows, most=64)
    is_small = weight.rows * weight.columns <= _SMALL_WEIGHT
    has_costly_guard = x.dtype == F16 and weight.format and weight.format.block_values == 256  # in registers
    tiles = 1 if tokens <= 64 or has_costly_guard else 2
    if is_small:
        step = 512 if tokens == 32 else 256
        yield Tiling(fewer, row_warps=2, depth_warps=4, tiles=1, step=step, chunk=step)
    if tokens == 32:
        yield Tiling(tokens, row_warps=2, depth_warps=2, tiles=1, step=256, chunk=256)
    elif tokens <= 64:
        yield Tiling(tokens, row_warps=4, depth_warps=1, tiles=1, step=256, chunk=256)
    elif tiles == 2:
        yield Tiling(tokens, row_warps=2, depth_warps=2, tiles=2, step=128, chunk=256)
    yield Tiling(tokens, row_warps=4, depth_warps=1, tiles=1, step=128, chunk=256)
    in_short_steps = Tiling(tokens, row_warps=4, depth_warps=1, tiles=1, step=64, chunk=128)
    tall = [] if is_small else list(_tall(tokens, tiles))
    yield from (in_short_steps, *tall) if tokens == 96 else (*tall, in_short_steps)
    yield in_short_steps._replace(tokens=fewer)
    yield Tiling(fewer, row_warps=2, depth_warps=2, tiles=1, step=64, chunk=64)


def _tall(tokens: int, tiles: int) -> Iterator[Tiling]:
    """Where two blocks do not fit, one of twice the height may, as it holds x only once."""
    step = 128 if tokens <= 64 else 64
    for chunk, stages in itertools.product((256, 128), (3, 2)):
        yield Tiling(tokens, 8 // tiles, depth_warps=tiles, tiles=tiles, step=step, chunk=chunk, stages=stages)


def _with_lanes_apart(tiling: Tiling, nibble_bit: int | None) -> Tiling:
    """Give the lanes of a row columns that are as far apart as can be, so that each lane reads few scales."""
    share = tiling.step // tiling.depth_warps
    free = [bit for bit in range(3, share.bit_length() - 1) if bit != nibble_bit]
    return tiling._replace(low_bit=free[-2], high_bit=free[-1]) if len(free) > 1 else tiling


def _slices(tiling: Tiling, x: View, weight: View) -> int:
    """The number of slices that K is cut into, where the weight has too few rows to fill the card."""
    blocks = ceil_div(weight.columns, tiling.rows) * ceil_div(x.rows, tiling.tokens)
    wanted = _FULL_GRID // (4 if tiling.threads == _BUSY_THREADS else 1 if tiling.tokens == 32 else 2)
    count = max(1, min(wanted // blocks, x.columns // _SHORTEST_SLICE))
    chunks = ceil_div(x.columns, tiling.chunk)
    needed = ceil_div(chunks, ceil_div(chunks, count))
    return needed if needed <= 2 * SLICE_GROUP else round_up(needed, SLICE_GROUP)
