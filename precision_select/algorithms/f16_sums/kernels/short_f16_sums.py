"""The Triton kernel of `f16_f16`. Tensor cores sum STEP terms in FP16, and those sums are added in FP32 registers.

A program takes one tile of the result. Operands that were not scaled beforehand may leave FP16's range, so the tile is
then checked, and computed again with FP32 sums if it fails. imitation.py explains the check.

A line is a row of `a` or a column of `b`. A setting such as `a_inner` is a stride in elements.
"""

import triton
import triton.language as tl

from ...passes.kernels.tiles import addend, elements, place, power_of_two

STEP = tl.constexpr(64)
LEAST_NORMAL = tl.constexpr(2.0**-14)  # of FP16
TENSOR_STEP = tl.constexpr(16)  # tensor cores round their sum after so many terms
# Each works on pairs of bfloat16 values. Triton's own code takes about half as many instructions again.
TO_FP16 = tl.constexpr(
    "{ .reg .b32 l, h; mul.lo.u32 l, $1, 65536; and.b32 h, $1, 0xFFFF0000; cvt.rn.f16x2.f32 $0, h, l; }"
)
SUM_OF_SQUARES = tl.constexpr(
    "{ .reg .b32 s; mov.b32 s, 0x80008000; fma.rn.bf16x2 s, $1, $1, s; fma.rn.bf16x2 s, $2, $2, s; "
    "fma.rn.bf16x2 s, $3, $3, s; fma.rn.bf16x2 $0, $4, $4, s; }"
)
MOST_SCALED_SQUARES = tl.constexpr(2.0**14)  # of a line that the guard has scaled


@triton.jit
def _wrapped(lines: tl.tensor, count: tl.tensor, ALONG_K: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """Lines that lie side by side are read in whole units, and the last unit may hold some that do not exist."""
    return lines % (count if ALONG_K else tl.cdiv(count, UNIT) * UNIT)


@triton.jit
def _exist(lines: tl.tensor, count: tl.tensor, ALONG_K: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    return tl.full(lines.shape, True, tl.int1) if ALONG_K else _wrapped(lines, count, ALONG_K, UNIT) < count


@triton.jit
def _first_values(
    operand: tl.tensor, offset: tl.tensor, pitch: tl.tensor, lines: tl.tensor, count: tl.tensor,
    ALONG_K: tl.constexpr, UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to the first STEP values of each line, and the distance to the next STEP.

    Past the last line a tile goes on with the first. Those elements are not stored, but they fill up the check.
    """
    start, pitch = tl.multiple_of(operand + offset, 2 * UNIT), pitch // UNIT * UNIT
    if ALONG_K:
        return start + (_wrapped(lines, count, ALONG_K, UNIT)[:, None] * pitch + tl.arange(0, STEP)[None, :]), STEP
    else:
        return start + (
            _wrapped(lines, count, ALONG_K, UNIT)[:, None] + tl.arange(0, STEP)[None, :] * pitch
        ), STEP * pitch


@triton.jit
def _values(first: tl.tensor, distance: tl.tensor, step: tl.tensor, k: tl.tensor, K_UNIT: tl.constexpr) -> tl.tensor:
    if K_UNIT == STEP:
        return tl.load(first + step * distance)
    else:
        return tl.load(first + step * distance, tl.arange(0, STEP)[None, :] < k // K_UNIT * K_UNIT - step * STEP, 0.0)


@triton.jit
def _in_fp16(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(TO_FP16, "=r,r", [values], tl.float16, is_pure=True, pack=2)
    return values


@triton.jit
def _squares(values: tl.tensor, ALONG_K: tl.constexpr, SHARES: tl.constexpr) -> tl.tensor:
    """Each line's sum of squares, in shares. A share's values all lie in one thread, so none has to be passed on."""
    GROUPS: tl.constexpr = SHARES if ALONG_K else STEP // 4 // SHARES
    fours = tl.permute(tl.reshape(values, (values.shape[0], GROUPS, 2, 2, STEP // 4 // GROUPS)), (0, 1, 4, 2, 3))
    even, odd = tl.split(fours)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    if values.dtype == tl.bfloat16:
        sums = tl.inline_asm_elementwise(
            SUM_OF_SQUARES, "=r,r,r,r,r", [first, second, third, fourth], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        sums = tl.sum(tl.sum(fours.to(tl.float32) * fours.to(tl.float32), 4), 3)
    return tl.sum(sums.to(tl.float32), 2 if ALONG_K else 1)


@triton.jit
def _holds(
    sums: tl.tensor, of_rows: tl.tensor, of_columns: tl.tensor, is_row: tl.tensor, is_column: tl.tensor
) -> tl.tensor:
    """Whether all sums are finite, and each row and column is as large as needed.

    An element needs to be as large as what is given for its row and for its column together.
    """
    sizes = tl.where(is_row[:, None] & is_column[None, :], tl.abs(sums), 0.0)
    of_rows, of_columns = tl.where(is_row, of_rows, 0.0), tl.where(is_column, of_columns, 0.0)
    rows, columns = tl.sum(sizes, 1), tl.sum(sizes, 0)
    rows_hold = (rows >= of_rows * tl.sum(is_column.to(tl.float32)) + tl.sum(of_columns)) & (rows < float("inf"))
    columns_hold = columns >= of_columns * tl.sum(is_row.to(tl.float32)) + tl.sum(of_rows)
    return tl.max((is_row & ~rows_hold).to(tl.int32)) + tl.max((is_column & ~columns_hold).to(tl.int32)) == 0


@triton.jit
def sum_in_fp16(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, c: tl.tensor, bias: tl.tensor, a_exponents: tl.tensor,
    b_exponents: tl.tensor, a_terms: tl.tensor, b_terms: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, inner_size: tl.tensor,
    slope: tl.tensor,
    a_outer: tl.tensor, a_inner: tl.tensor, a_row: tl.tensor,
    b_outer: tl.tensor, b_inner: tl.tensor, b_row: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    c_outer: tl.tensor, c_inner: tl.tensor, c_row: tl.tensor,
    bias_outer: tl.tensor, bias_inner: tl.tensor, bias_row: tl.tensor,
    a_exponents_outer: tl.tensor, a_exponents_inner: tl.tensor, a_exponents_row: tl.tensor,
    b_exponents_outer: tl.tensor, b_exponents_inner: tl.tensor, b_exponents_row: tl.tensor,
    a_terms_outer: tl.tensor, a_terms_inner: tl.tensor, a_terms_row: tl.tensor,
    b_terms_outer: tl.tensor, b_terms_inner: tl.tensor, b_terms_row: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr, A_ALONG_K: tl.constexpr, A_UNIT: tl.constexpr,
    A_SCALED: tl.constexpr, B_ALONG_K: tl.constexpr, B_UNIT: tl.constexpr, B_SCALED: tl.constexpr, K_UNIT: tl.constexpr,
    CHECKED: tl.constexpr, CENTRED: tl.constexpr, C: tl.constexpr, BIAS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """out = alpha * a @ b + beta * c + bias, with the exponents and terms of scaled and centred lines as in finish.cu.

    `C` and `BIAS` are "matrix", "row", "column" or empty. Each unit says that memory comes in aligned groups of so
    many values. With a `slope`, the tiles above that diagonal are left out.
    """
    outer, inner, _, top, left = place(tl.program_id(0), m, n, 1, inner_size, ROWS, COLUMNS)
    if (slope > 0) & (left >= slope * (top + ROWS)):
        return
    n, steps = n // UNIT * UNIT, tl.cdiv(k, STEP)  # the first tells the compiler so
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    from_a, a_distance = _first_values(a, outer * a_outer + inner * a_inner, a_row, rows, m, A_ALONG_K, A_UNIT)
    from_b, b_distance = _first_values(b, outer * b_outer + inner * b_inner, b_row, columns, n, B_ALONG_K, B_UNIT)
    A_IS_BF16: tl.constexpr = a.dtype.element_ty == tl.bfloat16
    B_IS_BF16: tl.constexpr = b.dtype.element_ty == tl.bfloat16

    # What a bfloat16 value may lose to underflow is multiplied by the other operand, whose sizes are therefore needed.
    MEASURES_A: tl.constexpr = B_IS_BF16 and not A_SCALED
    MEASURES_B: tl.constexpr = A_IS_BF16 and not B_SCALED
    A_SHARES: tl.constexpr = 8 if A_ALONG_K else 8 * THREADS // ROWS
    B_SHARES: tl.constexpr = 8 if B_ALONG_K else 8 * THREADS // COLUMNS

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    a_squares, b_squares = tl.zeros((ROWS, A_SHARES), tl.float32), tl.zeros((COLUMNS, B_SHARES), tl.float32)
    for step in range(steps):
        x, y = _values(from_a, a_distance, step, k, K_UNIT), _values(from_b, b_distance, step, k, K_UNIT)
        if MEASURES_A:
            a_squares += _squares(x, A_ALONG_K, A_SHARES)
        if MEASURES_B:
            b_squares += _squares(y, B_ALONG_K, B_SHARES)
        sums += tl.dot(_in_fp16(x), _in_fp16(y).T, out_dtype=tl.float16).to(tl.float32)

    if CHECKED:
        of_rows = tl.sqrt(k * (tl.sum(a_squares, 1) + MOST_SCALED_SQUARES * (B_IS_BF16 and A_SCALED)))
        of_columns = tl.sqrt(k * (tl.sum(b_squares, 1) + MOST_SCALED_SQUARES * (A_IS_BF16 and B_SCALED)))
        of_rows += tl.cdiv(k, TENSOR_STEP)
        is_row, is_column = _exist(rows, m, A_ALONG_K, A_UNIT), _exist(columns, n, B_ALONG_K, B_UNIT)
        if not _holds(sums, of_rows * LEAST_NORMAL, of_columns * LEAST_NORMAL, is_row, is_column):
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in tl.range(steps, num_stages=2 if A_IS_BF16 == B_IS_BF16 else 1):
                left_values, right_values = (
                    _values(from_a, a_distance, step, k, K_UNIT),
                    _values(from_b, b_distance, step, k, K_UNIT),
                )
                if A_IS_BF16 != B_IS_BF16:  # TF32 holds both types
                    left_values, right_values = left_values.to(tl.float32), right_values.to(tl.float32)
                sums = tl.dot(left_values, right_values.T, sums)

    in_a, in_b = tl.minimum(rows, m - 1), tl.minimum(columns, n - 1)
    if A_SCALED or B_SCALED:
        exponents = tl.zeros((ROWS, COLUMNS), tl.int32)
        if A_SCALED:
            a_exponents += outer * a_exponents_outer + inner * a_exponents_inner
            exponents += tl.load(a_exponents + in_a * a_exponents_row)[:, None]
        if B_SCALED:
            b_exponents += outer * b_exponents_outer + inner * b_exponents_inner
            exponents += tl.load(b_exponents + in_b * b_exponents_row)[None, :]
        exponents = tl.minimum(tl.maximum(exponents, -252), 252)  # one factor alone could be out of range
        sums = sums * power_of_two(exponents >> 1) * power_of_two(exponents - (exponents >> 1))
    if CENTRED:
        of_a = a_terms + (outer * a_terms_outer + inner * a_terms_inner) + in_a[:, None] * a_terms_row
        of_b = b_terms + (outer * b_terms_outer + inner * b_terms_inner) + in_b[None, :] * b_terms_row
        factor, dot = tl.load(of_a), tl.load(of_a + 1)
        with_terms = tl.fma(factor, tl.load(of_b + 1), tl.fma(dot, tl.load(of_b), sums))
        sums = tl.where((factor != 0) | (dot != 0), with_terms, sums)
    sums *= alpha.to(tl.float32)
    if C != "":
        sums += beta.to(tl.float32) * addend(c, outer * c_outer + inner * c_inner, c_row, rows, columns, m, n, C, UNIT)
    if BIAS != "":
        sums += addend(bias, outer * bias_outer + inner * bias_inner, bias_row, rows, columns, m, n, BIAS, UNIT)
    exists = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(elements(out, outer * out_outer + inner * out_inner, out_row, rows, columns, UNIT), sums, exists)
