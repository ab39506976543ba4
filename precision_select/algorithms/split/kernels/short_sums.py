"""Triton kernels that multiply what split_lines.cu has stored. A program takes one tile of one slice of K.

`certify` gives each tile a verdict. `multiply` then runs twice: on FP16 parts for the tiles that are vouched for, and
in another form for the doubted ones. Tensor cores truncate as they add, so they sum only STEP terms at a time.

Tiles are counted through the result, then the slices, and then the inner and outer batch axes. A setting such as
`a_inner` is a stride: in matrices for the operands, and in elements for the result and the addends.
"""

import triton
import triton.language as tl

from ...passes.kernels.tiles import addend, elements, place

VOUCHED, DOUBTED, UNWANTED = (tl.constexpr(value) for value in range(3))
# As in split_lines.cu.
HALVES, THIRDS, WHOLE = (tl.constexpr(value) for value in range(3))
IS_WIDE, HAS_TINY, IS_WHOLE, SELECTS, NOT_FINITE = (tl.constexpr(1 << bit) for bit in range(5))
ROOT, LEAST, NORM, FLAGS = (tl.constexpr(value) for value in range(4))

LOW_SCALE = tl.constexpr(2.0**-11)
LEAST_NORMAL = tl.constexpr(2.0**-14)  # of FP16
HOPELESS = tl.constexpr(2.0**100)  # no scaled `abs(a) @ abs(b)` comes near it
FP32_RUN = tl.constexpr(128)  # the terms in one sum, in the form WHOLE


@triton.jit
def _verdict(
    verdicts: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A pointer to the verdict on the tile that holds an element. `matrix` counts the slices too."""
    return verdicts + (
        (matrix * tl.cdiv(m, ROWS) + tl.minimum(row, m - 1) // ROWS) * tl.cdiv(n, COLUMNS) + column // COLUMNS
    )


@triton.jit
def _first_parts(
    parts: tl.tensor, matrix: tl.tensor, count: tl.tensor, lines: tl.tensor, pitch: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Pointers to the first STEP values of some of a matrix's `count` lines, which lie `pitch` values apart."""
    start = tl.multiple_of(parts + matrix * count * pitch, 16)
    return start + (tl.minimum(lines, count - 1)[:, None] * pitch + tl.arange(0, STEP)[None, :])


@triton.jit
def _record(records: tl.tensor, matrix: tl.tensor, count: tl.tensor, lines: tl.tensor) -> tl.tensor:
    return records + (matrix * count + tl.minimum(lines, count - 1)) * 4


@triton.jit
def _factors(record: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `_needed` multiplies for each line. A flag counts as 0 or 1."""
    flags, root = tl.load(record + FLAGS).to(tl.int32, bitcast=True), tl.load(record + ROOT)
    is_finite = (flags & NOT_FINITE) == 0
    return (
        tl.where((flags & HAS_TINY) != 0, 2.0**-14, 0.0),
        tl.where(is_finite, tl.load(record + NORM), 0.0),
        tl.where((flags & IS_WIDE) != 0, 1.0, 0.0),
        tl.where((flags & IS_WHOLE) != 0, 1.01 * 2.0**12 / root / root, 0.0),
        tl.where((flags & SELECTS) != 0, HOPELESS, 0.0),
        tl.where(is_finite, 0.0, HOPELESS),
    )


@triton.jit
def _needed(of_a: tl.tensor, of_b: tl.tensor, terms: tl.tensor, CROSS_IN_FP16: tl.constexpr) -> tl.tensor:
    """For each element, how large its scaled `abs(a) @ abs(b)` has to be. imitation.py explains the terms."""
    tiny_a, norm_a, wide_a, whole_a, selects_a, broken_a = _factors(of_a[:, None])
    tiny_b, norm_b, wide_b, whole_b, selects_b, broken_b = _factors(of_b[None, :])
    needed = broken_a + broken_b + tiny_a * norm_b + norm_a * tiny_b + selects_a * wide_b + wide_a * selects_b
    needed += tl.maximum(wide_a, wide_b) * whole_a * whole_b
    if CROSS_IN_FP16:
        least = tl.load(of_a + LEAST)[:, None] * tl.load(of_b + LEAST)[None, :]
        needed += tl.where(least < LEAST_NORMAL, terms * 2.0**-18, 0.0)
    return needed


@triton.jit
def certify(
    a: tl.tensor, b: tl.tensor, a_lines: tl.tensor, b_lines: tl.tensor, verdicts: tl.tensor, any_doubted: tl.tensor,
    m: tl.tensor, n: tl.tensor, steps: tl.tensor, slices: tl.tensor, inner_size: tl.tensor, slope: tl.tensor,
    stride: tl.tensor, patience: tl.tensor,
    a_outer: tl.tensor, a_inner: tl.tensor,
    b_outer: tl.tensor, b_inner: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, CROSS_IN_FP16: tl.constexpr,
) -> None:  # fmt: skip
    """Add up `abs(a) @ abs(b)` until it is as large as needed, which for most tiles takes no step or one.

    The steps are taken `stride` apart, so that the first few are spread over K. After `patience` steps a tile is
    doubted if many of its elements are still too small, and with none every tile is. With a `slope`, the tiles above
    that diagonal are unwanted.
    """
    outer, inner, slice_index, top, left = place(tl.program_id(0), m, n, slices, inner_size, ROWS, COLUMNS)
    in_a, in_b = outer * a_outer + inner * a_inner + slice_index, outer * b_outer + inner * b_inner + slice_index
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    of_a, of_b = _record(a_lines, in_a, m, rows), _record(b_lines, in_b, n, columns)
    flags_a, flags_b = tl.load(of_a + FLAGS), tl.load(of_b + FLAGS)
    flags = tl.maximum(tl.max(flags_a.to(tl.int32, bitcast=True)), tl.max(flags_b.to(tl.int32, bitcast=True)))
    is_wanted = (slope == 0) | (left < slope * (top + ROWS))
    is_doubted = is_wanted & (patience == 0)
    if is_wanted & (patience > 0) & ((flags >= HAS_TINY) | CROSS_IN_FP16):
        lacking = _needed(of_a, of_b, steps * STEP, CROSS_IN_FP16)
        high_a = _first_parts(a, in_a, m, rows, steps * (2 * STEP), STEP)
        high_b = _first_parts(b, in_b, n, columns, steps * (2 * STEP), STEP)
        most, done = tl.max(lacking), steps * 0
        goes_on = (most > 0) & (most < HOPELESS)
        while goes_on:
            stop = tl.minimum(tl.maximum(tl.minimum(4 * done, patience), 2 * done) + 1, steps)
            for step in range(done, stop):
                offset = step * stride % steps * (2 * STEP)
                lacking = tl.dot(-tl.abs(tl.load(high_a + offset)), tl.abs(tl.load(high_b + offset)).T, lacking)
            count, done = tl.sum((lacking > 0).to(tl.int32)), stop
            most = count.to(tl.float32)
            goes_on = (count > 0) & (done < steps) & ((done < patience) | (count < ROWS * COLUMNS // 4))
        is_doubted = most > 0
    verdict = _verdict(verdicts, (outer * inner_size + inner) * slices + slice_index, top, left, m, n, ROWS, COLUMNS)
    tl.store(verdict, tl.where(is_wanted, is_doubted.to(tl.int32), UNWANTED).to(tl.int8))
    if is_doubted:
        tl.store(any_doubted, 1)


@triton.jit
def _sum_halves(
    a: tl.tensor, b: tl.tensor, zeros: tl.tensor, steps: tl.tensor, STEP: tl.constexpr, CROSS: tl.constexpr
) -> tl.tensor:
    """The cross terms are 2^11 times smaller than the others, so even a long or an FP16 sum of them loses little."""
    sums, short, cross = zeros, zeros, zeros
    for _ in range(steps):
        high_a, high_b, low_a, low_b = tl.load(a), tl.load(b).T, tl.load(a + STEP), tl.load(b + STEP).T
        if CROSS == "long":
            cross = tl.dot(high_a, low_b, tl.dot(low_a, high_b, cross))
            # The step before is promoted here, while Hopper's tensor cores work on the cross terms.
            sums += short
            short = tl.dot(high_a, high_b)
        else:
            kind: tl.constexpr = tl.float16 if CROSS == "fp16" else tl.float32
            small = tl.dot(high_a, low_b, tl.dot(low_a, high_b, out_dtype=kind), out_dtype=kind)
            sums += tl.dot(high_a, high_b, small.to(tl.float32) * LOW_SCALE)
        a += 2 * STEP
        b += 2 * STEP
    if CROSS == "long":
        sums += tl.fma(cross, LOW_SCALE, short)
    return sums


@triton.jit
def _sum_thirds(a: tl.tensor, b: tl.tensor, zeros: tl.tensor, steps: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The largest products have a sum of their own, so that a difference of two values is exact where FP32's is."""
    sums = zeros
    for _ in range(steps):
        high_a, middle_a, low_a = tl.load(a), tl.load(a + STEP), tl.load(a + 2 * STEP)
        high_b, middle_b, low_b = tl.load(b).T, tl.load(b + STEP).T, tl.load(b + 2 * STEP).T
        small = tl.dot(middle_a, middle_b, tl.dot(high_a, low_b, tl.dot(low_a, high_b)))
        small = tl.dot(high_a, middle_b, tl.dot(middle_a, high_b, small))
        # An infinity times a part that is zero has made NaN. `maximum` drops that, and the large sum has the truth.
        # Triton would fold a plain addition into the product before it, and let the tensor cores truncate.
        sums += tl.fma(tl.dot(high_a, high_b), 1.0, tl.maximum(small, -3e38))
        a += 3 * STEP
        b += 3 * STEP
    return sums


@triton.jit
def _sum_whole(
    a: tl.tensor, b: tl.tensor, zeros: tl.tensor, steps: tl.tensor, a_pitch: tl.tensor, b_pitch: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums, short = zeros, zeros
    for step in range(steps):
        short = tl.dot(tl.load(a), tl.load(b), short, input_precision="ieee")
        if tl.cast(step + 1, tl.int32) % (FP32_RUN // STEP) == 0:
            sums, short = sums + short, zeros
        a += STEP * a_pitch
        b += STEP * b_pitch
    return sums + short


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, a_lines: tl.tensor, b_lines: tl.tensor, verdicts: tl.tensor, any_doubted: tl.tensor,
    out: tl.tensor, c: tl.tensor, bias: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, m: tl.tensor, n: tl.tensor, steps: tl.tensor, slices: tl.tensor,
    inner_size: tl.tensor, tiles: tl.tensor, b_padded: tl.tensor,
    a_outer: tl.tensor, a_inner: tl.tensor,
    b_outer: tl.tensor, b_inner: tl.tensor,
    slice_step: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    c_outer: tl.tensor, c_inner: tl.tensor, c_row: tl.tensor,
    bias_outer: tl.tensor, bias_inner: tl.tensor, bias_row: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, VERDICT_ROWS: tl.constexpr, FORM: tl.constexpr,
    CROSS: tl.constexpr, C: tl.constexpr, BIAS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """out = alpha * a @ b + beta * c + bias. `C` and `BIAS` are "matrix", "row", "column" or empty.

    The rows of `out`, and of an addend that is a matrix, consist of aligned groups of `UNIT` values.
    A tile has one verdict, or one for each of its halves.
    """
    first = tl.program_id(0)
    if FORM == HALVES:
        stop, apart = first + 1, 1
    else:  # mostly there is nothing to do, so a few programs share all tiles
        stop, apart = tl.where(tl.load(any_doubted) != 0, tiles, 0), tl.num_programs(0)
    n = n // UNIT * UNIT  # it tells the compiler so
    for tile in range(first, stop, apart):
        outer, inner, slice_index, top, left = place(tile, m, n, slices, inner_size, ROWS, COLUMNS)
        matrix, own = (outer * inner_size + inner) * slices + slice_index, VOUCHED if FORM == HALVES else DOUBTED
        has_upper = tl.load(_verdict(verdicts, matrix, top, left, m, n, VERDICT_ROWS, COLUMNS)) == own
        has_lower = tl.load(_verdict(verdicts, matrix, top + ROWS - 1, left, m, n, VERDICT_ROWS, COLUMNS)) == own
        if has_upper | has_lower:
            in_a = outer * a_outer + inner * a_inner + slice_index
            in_b = outer * b_outer + inner * b_inner + slice_index
            rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            if FORM == WHOLE:
                # What is read past the last line reaches only elements that are not stored.
                a_pitch, b_pitch, k = tl.cdiv(m, 4) * 4, b_padded // 4 * 4, tl.arange(0, STEP)
                from_a = tl.multiple_of(a + in_a * steps * STEP * a_pitch, 16) + (rows[:, None] + k[None, :] * a_pitch)
                from_b = tl.multiple_of(b + in_b * steps * STEP * b_pitch, 16)
                from_b += columns[None, :] + k[:, None] * b_pitch
                sums = _sum_whole(from_a, from_b, sums, steps, a_pitch, b_pitch, STEP)
            else:
                pitch = steps * (STEP * (2 if FORM == HALVES else 3))
                from_a = _first_parts(a, in_a, m, rows, pitch, STEP)
                from_b = _first_parts(b, in_b, n, columns, pitch, STEP)
                if FORM == HALVES:
                    sums = _sum_halves(from_a, from_b, sums, steps, STEP, CROSS)
                    root = tl.load(_record(a_lines, in_a, m, rows) + ROOT)[:, None]
                    root *= tl.load(_record(b_lines, in_b, n, columns) + ROOT)[None, :]
                    sums = sums * root * root
                else:
                    sums = _sum_thirds(from_a, from_b, sums, steps, STEP)
            sums *= alpha.to(tl.float32)
            if C != "":
                offset = outer * c_outer + inner * c_inner + slice_index * slice_step
                sums += beta.to(tl.float32) * addend(c, offset, c_row, rows, columns, m, n, C, UNIT)
            if BIAS != "":
                offset = outer * bias_outer + inner * bias_inner
                sums += addend(bias, offset, bias_row, rows, columns, m, n, BIAS, UNIT)
            offset = outer * out_outer + inner * out_inner + slice_index * slice_step
            is_own = (rows < m) & tl.where(rows < top + VERDICT_ROWS, has_upper, has_lower)
            exists = is_own[:, None] & (columns < n)[None, :]
            tl.store(elements(out, offset, out_row, rows, columns, UNIT), sums, exists)
