"""What the Triton kernels share: where a tile lies, and its elements in the result and the addends."""

import triton
import triton.language as tl

GROUP_ROWS = tl.constexpr(1024)  # tiles go down this many rows before they go across, to share operands in the cache


@triton.jit
def place(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, slices: tl.tensor, inner_size: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's indices on the outer and inner batch axes, its slice of K, and its first row and column."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    matrix, within = tile // (down * across), tile % (down * across)
    group: tl.constexpr = GROUP_ROWS // ROWS
    first = within // (group * across) * group
    height, in_group = tl.minimum(down - first, group), within - first * across
    top, left = (first + in_group % height) * ROWS, in_group // height * COLUMNS
    return matrix // slices // inner_size, matrix // slices % inner_size, matrix % slices, top, left


@triton.jit
def elements(
    array: tl.tensor, offset: tl.tensor, row_step: tl.tensor, rows: tl.tensor, columns: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    """Pointers into a row-major matrix. With a `UNIT` over 1, its rows consist of aligned groups of so many values."""
    start = array + offset
    if UNIT > 1:  # the hint would be lost on a parameter
        start, row_step = tl.multiple_of(start, 16), row_step // UNIT * UNIT
    return start + rows[:, None] * row_step + columns[None, :]


@triton.jit
def addend(
    array: tl.tensor, offset: tl.tensor, row_step: tl.tensor, rows: tl.tensor, columns: tl.tensor, m: tl.tensor,
    n: tl.tensor,
    SHAPE: tl.constexpr, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`SHAPE` is "row", "column" or "matrix"."""
    if SHAPE == "row":
        values = tl.load(array + offset + columns, columns < n)[None, :]
    elif SHAPE == "column":
        values = tl.load(array + offset + rows * row_step, rows < m)[:, None]
    else:
        exists = (rows < m)[:, None] & (columns < n)[None, :]
        values = tl.load(elements(array, offset, row_step, rows, columns, UNIT), exists)
    return values.to(tl.float32)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """For an exponent from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
