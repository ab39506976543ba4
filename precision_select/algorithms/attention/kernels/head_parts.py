"""Triton kernels that turn attention's float32 operands into pairs of FP16 parts.

Each channel of a key head is scaled by a power of two, until its largest value is just under 2^TOP. Where two operands
are multiplied along their channels, as the queries and the keys are, the product of their scales has to be the same in
each channel. So in a channel whose terms are small, both share a *deficit*, and stay that much further below the top.

A key head is *doubted* if its parts cannot hold its data. It is then computed from the float32 operands.
"""

import triton
import triton.language as tl

from ...passes.kernels.tiles import elements, power_of_two

TOP = tl.constexpr(15)
REACH = tl.constexpr(48)  # of the channels' exponents, so that products of scales stay within float32's range
MOST_DEFICIT = tl.constexpr(28)  # beyond it, that channel's gradients would lose bits
LEAST_FULL = tl.constexpr(2.0**-3)  # under it, a scaled value's low part is subnormal
BANDS = tl.constexpr(16)  # of rows, which are measured side by side
# The rows of a key head's table: each operand's scales, the values' largest sizes, and what undoes the two products.
QUERIES, KEYS, VALUES, GRADIENTS, LARGEST_VALUES, SCORE_UNIT, GRADIENT_UNIT = (tl.constexpr(row) for row in range(7))
TABLE_ROWS = tl.constexpr(8)


@triton.jit
def float32_rows(
    array: tl.tensor, offset: tl.tensor, row_step: tl.tensor, lines: tl.tensor, count: tl.tensor, width: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With zeros past the last row and the last channel."""
    channels = tl.arange(0, WIDTH)
    exists = (lines < count)[:, None] & (channels < width // UNIT * UNIT)[None, :]
    return tl.load(elements(array, offset, row_step, lines, channels, UNIT), exists, 0.0)


@triton.jit
def fp16_parts(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def measure_channels(
    x: tl.tensor, largest: tl.tensor, heads: tl.tensor, count: tl.tensor, width: tl.tensor,
    x_outer: tl.tensor, x_inner: tl.tensor, x_row: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Each channel's largest size, in one band of one head's rows."""
    head, band = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS
    offset, sizes = head // heads * x_outer + head % heads * x_inner, tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(band * ROWS, count, BANDS * ROWS):
        values = float32_rows(x, offset, x_row, first + tl.arange(0, ROWS), count, width, WIDTH, UNIT)
        sizes = tl.maximum(sizes, tl.abs(values))
    tl.store(largest + tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH), tl.max(sizes, 0))


@triton.jit
def _largest(bands: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Over the bands of this key head's `heads` heads."""
    sizes, places = (
        tl.zeros((BANDS, WIDTH), tl.float32),
        tl.arange(0, BANDS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :],
    )
    for head in range(heads):
        sizes = tl.maximum(
            sizes, tl.load(bands + (tl.program_id(0).to(tl.int64) * heads + head) * (BANDS * WIDTH) + places)
        )
    return tl.max(sizes, 0)


@triton.jit
def _exponent(size: tl.tensor) -> tl.tensor:
    """Of the next power of two."""
    return tl.minimum(tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 126, -REACH), REACH)


@triton.jit
def _scale_pair(
    table: tl.tensor, x: tl.tensor, y: tl.tensor,
    X: tl.constexpr, Y: tl.constexpr, PRODUCT: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Fill three rows of the table from two operands' largest sizes. It says which channels' gradients lose bits."""
    of_x, of_y, channels = _exponent(x), _exponent(y), tl.arange(0, WIDTH)
    top = tl.max(of_x + of_y)
    deficit = top - of_x - of_y
    share = tl.where(x == 0, deficit, tl.where(y == 0, 0, deficit // 2))  # zeros lose nothing
    tl.store(table + X * WIDTH + channels, power_of_two(tl.maximum(TOP - of_x - share, -126)))
    tl.store(table + Y * WIDTH + channels, power_of_two(tl.maximum(TOP - of_y - deficit + share, -126)))
    tl.store(table + PRODUCT * WIDTH, power_of_two(top - 2 * TOP))
    is_tiny = ((x > 0) & (x < 2.0**-REACH)) | ((y > 0) & (y < 2.0**-REACH))
    return is_tiny | ((deficit > MOST_DEFICIT) & (x > 0) & (y > 0))


@triton.jit
def choose_scales(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, gradient: tl.tensor, tables: tl.tensor,
    earlier_doubts: tl.tensor, doubts: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, group: tl.tensor,
    WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """The table of one key head, from what `measure_channels` found. The queries will be multiplied by alpha too."""
    table = tables + tl.program_id(0).to(tl.int64) * (TABLE_ROWS * WIDTH)
    queries = _largest(query, group, WIDTH) * tl.abs(alpha.to(tl.float32))
    keys, values = _largest(key, 1, WIDTH), _largest(value, 1, WIDTH)
    gradients = _largest(gradient, group, WIDTH) if BACKWARD else tl.zeros((WIDTH,), tl.float32)
    loses_bits = _scale_pair(table, queries, keys, QUERIES, KEYS, SCORE_UNIT, WIDTH)
    loses_bits |= _scale_pair(table, gradients, values, GRADIENTS, VALUES, GRADIENT_UNIT, WIDTH)
    tl.store(table + LARGEST_VALUES * WIDTH + tl.arange(0, WIDTH), values)
    is_doubted = ~(tl.maximum(tl.maximum(queries, keys), tl.maximum(values, gradients)) < 2.0**REACH)
    if BACKWARD:
        is_doubted |= loses_bits | (tl.load(earlier_doubts + tl.program_id(0)) != 0)
    tl.store(doubts + tl.program_id(0), tl.max(is_doubted.to(tl.int32)))


@triton.jit
def split_rows(
    x: tl.tensor, parts: tl.tensor, scales: tl.tensor, doubts: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, heads: tl.tensor, group: tl.tensor, count: tl.tensor, tiles: tl.tensor,
    width: tl.tensor, checks_rows: tl.tensor,
    x_outer: tl.tensor, x_inner: tl.tensor, x_row: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `parts` has the high parts and then the low ones. `scales` points at this operand's row of the tables.

    If it `checks_rows`, it doubts a head with a row that is too small for all its bits.
    """
    # Backwards, to start with what measuring has left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head, lines, channels = program // tiles, program % tiles * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    values = float32_rows(x, head // heads * x_outer + head % heads * x_inner, x_row, lines, count, width, WIDTH, UNIT)
    scale = tl.load(scales + (head // group).to(tl.int64) * (TABLE_ROWS * WIDTH) + channels)
    values = values * alpha.to(tl.float32) * scale[None, :]
    high, low = fp16_parts(values)
    start = tl.multiple_of(parts + program.to(tl.int64) * (ROWS * 2 * WIDTH), 16)
    places = start + (tl.arange(0, ROWS)[:, None] * (2 * WIDTH) + channels[None, :])
    tl.store(places, high)
    tl.store(places + WIDTH, low)
    if checks_rows != 0:
        largest = tl.max(tl.abs(values), 1)
        if tl.max(((largest > 0) & (largest < LEAST_FULL)).to(tl.int32)) > 0:
            tl.store(doubts + head // group, 1)
