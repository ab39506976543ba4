"""Triton kernels for attention and its gradients. They never hold more of the scores than one tile.

Each runs twice: on the FP16 parts of head_parts.py, and then `WHOLE`, on the float32 operands of the doubted heads.
Tensor cores sum one step's terms, and those sums are added in FP32 registers. Scores are in powers of two: alpha is
softmax's scale times log2(e), and goes into the queries.

`MASK` is "boolean", "added", "finite" or empty. With "finite", a finite added value never counts as minus infinity.
A setting such as `key_inner` is a stride in elements: for the batch, the heads and the rows.
"""

import triton
import triton.language as tl

from ...passes.kernels.tiles import elements, power_of_two
from .head_parts import (
    GRADIENT_UNIT,
    GRADIENTS,
    KEYS,
    LARGEST_VALUES,
    QUERIES,
    SCORE_UNIT,
    TABLE_ROWS,
    VALUES,
    float32_rows,
    fp16_parts,
)

LOG2_E, LN_2, INFINITY = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453), tl.constexpr(float("inf"))
WEIGHT_SCALE = tl.constexpr(2.0**15)  # brings weights of at most 1 to FP16's top
MOST_RISE = tl.constexpr(24.0)  # a step's weights are scaled up by at most so many powers of two
# A scaled value is off by up to 2^-25. These keep that under 2^-20 of a score or of 1, and of a query's result.
SCORE_MARGIN, RESULT_MARGIN = tl.constexpr(2.0**11), tl.constexpr(2.0**-15)
REFERENCE, SHARE, DELTA = (tl.constexpr(row) for row in range(3))  # the rows of a head's statistics


@triton.jit
def _rows(
    array: tl.tensor, offset: tl.tensor, row_step: tl.tensor, first: tl.tensor, count: tl.tensor, width: tl.tensor,
    factor: tl.tensor,
    LINES: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Some rows' high and low parts, which are padded and have the `factor` already; or their values twice."""
    if WHOLE:
        values = float32_rows(array, offset, row_step, first + tl.arange(0, LINES), count, width, WIDTH, 1) * factor
        return values, values
    else:
        start = tl.multiple_of(array + (offset + tl.cast(first, tl.int64) * (2 * WIDTH)), 16)
        places = start + (tl.arange(0, LINES)[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :])
        return tl.load(places), tl.load(places + WIDTH)


@triton.jit
def _product(
    high_a: tl.tensor, low_a: tl.tensor, high_b: tl.tensor, low_b: tl.tensor,
    WHOLE: tl.constexpr, SWAPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The small terms come first. With the operands `SWAPPED` they keep their order, so each score keeps its bits."""
    if WHOLE:
        return tl.dot(high_a, high_b, input_precision="ieee")
    elif SWAPPED:
        return tl.dot(high_a, high_b, tl.dot(low_a, high_b, tl.dot(high_a, low_b)))
    else:
        return tl.dot(high_a, high_b, tl.dot(high_a, low_b, tl.dot(low_a, high_b)))


@triton.jit
def _weighted(weights: tl.tensor, scale: tl.tensor, high: tl.tensor, low: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """weights @ rows. On parts the weights are first multiplied by a scale, which the result keeps."""
    if WHOLE:
        return _product(weights, weights, high, low, WHOLE, False)
    else:
        high_weights, low_weights = fp16_parts(weights * scale)
        return _product(high_weights, low_weights, high, low, WHOLE, False)


@triton.jit
def _masked(
    scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, is_edge: tl.tensor, mask: tl.tensor, offset: tl.tensor,
    row_step: tl.tensor, column_step: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    MASK: tl.constexpr, MASK_UNIT: tl.constexpr, MASK_HAS_ROWS: tl.constexpr, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` count queries and `columns` keys, each along one axis. A tile at an edge may hold keys that none sees.

    A `MASK_UNIT` says that the mask's rows are dense, and consist of aligned groups of so many values.
    """
    if MASK != "":
        if MASK_UNIT > 0:
            start = tl.multiple_of(mask + offset, MASK_UNIT * (1 if MASK == "boolean" else 4))
            places, exists = start + columns, columns < keys // MASK_UNIT * MASK_UNIT
            row_step = row_step // MASK_UNIT * MASK_UNIT
        else:
            places, exists = mask + offset + columns * column_step, columns < keys
        if MASK_HAS_ROWS:
            places, exists = places + rows * row_step, exists & (rows < queries)
        given = tl.load(places, exists, 0)
        if MASK == "boolean":
            scores = tl.where(given != 0, scores, -INFINITY)
        else:
            added = given * LOG2_E
            if MASK == "finite":
                added = tl.where((added < -3e38) & (given > -INFINITY), -3e38, added)
            scores = tl.where(added == -INFINITY, -INFINITY, scores + added)
    if is_edge:
        scores = tl.where(columns < (tl.minimum(rows + 1, keys) if CAUSAL else keys), scores, -INFINITY)
    return scores


@triton.jit
def _store(
    array: tl.tensor, offset: tl.tensor, row_step: tl.tensor, values: tl.tensor, lines: tl.tensor, count: tl.tensor,
    width: tl.tensor,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.arange(0, values.shape[1])
    exists = (lines < count)[:, None] & (channels < width // UNIT * UNIT)[None, :]
    tl.store(elements(array, offset, row_step, lines, channels, UNIT), values, exists)


@triton.jit
def attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, mask: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    tables: tl.tensor, doubts: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    width: tl.tensor, value_width: tl.tensor, tiles: tl.tensor, statistics_row: tl.tensor, stores_out: tl.tensor,
    query_outer: tl.tensor, query_inner: tl.tensor, query_row: tl.tensor,
    key_outer: tl.tensor, key_inner: tl.tensor, key_row: tl.tensor,
    value_outer: tl.tensor, value_inner: tl.tensor, value_row: tl.tensor,
    mask_outer: tl.tensor, mask_inner: tl.tensor, mask_row: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    mask_column: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr, MASK: tl.constexpr,
    MASK_UNIT: tl.constexpr, MASK_HAS_ROWS: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """The results of ROWS queries, and their statistics: a key's weight is 2^(score - reference) times the share."""
    head, top = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * ROWS  # long causal ones first
    if WHOLE:  # noqa: SIM102  (the first condition is the compiler's, and the second the GPU's)
        if tl.load(doubts + head // group) == 0:
            return
    batch, own, shared = head // heads, head % heads, head % heads // group
    rows, channels = top + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    table = tables + (head // group).to(tl.int64) * (TABLE_ROWS * WIDTH)
    unit = 1.0 if WHOLE else tl.load(table + SCORE_UNIT * WIDTH)
    high_q, low_q = _rows(
        query, batch * query_outer + own * query_inner, query_row, top, queries, width, alpha.to(tl.float32), ROWS,
        WIDTH, WHOLE,
    )  # fmt: skip
    in_key, in_value = batch * key_outer + shared * key_inner, batch * value_outer + shared * value_inner
    in_mask = batch * mask_outer + own * mask_inner

    sums, total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    most, reference = total - INFINITY, total - INFINITY
    seen_by_all = tl.minimum(keys, top + 1) if CAUSAL else keys
    for first in range(0, tl.minimum(keys, top + ROWS) if CAUSAL else keys, STEP):
        high_k, low_k = _rows(key, in_key, key_row, first, keys, width, 1.0, STEP, WIDTH, WHOLE)
        scores = _product(high_q, low_q, high_k.T, low_k.T, WHOLE, False) * unit
        columns, is_edge = first + tl.arange(0, STEP), first + STEP > seen_by_all
        scores = _masked(
            scores, rows[:, None], columns[None, :], is_edge, mask, in_mask, mask_row, mask_column, queries, keys, MASK,
            MASK_UNIT, MASK_HAS_ROWS, CAUSAL,
        )  # fmt: skip
        # Each step's weights fill FP16's range. References are whole numbers, so changing one is exact.
        largest = tl.ceil(tl.max(scores, 1))
        most = tl.maximum(most, largest)
        earlier, reference = reference, most if WHOLE else tl.maximum(largest, most - MOST_RISE)
        finite = tl.where(reference == -INFINITY, 0.0, reference)
        change, weights = tl.exp2(earlier - finite), tl.exp2(scores - finite[:, None])
        total = tl.fma(total, change, tl.sum(weights, 1))
        high_v, low_v = _rows(value, in_value, value_row, first, keys, value_width, 1.0, STEP, WIDTH, WHOLE)
        # Triton would fold a plain addition into the product, and let the tensor cores truncate the long sum.
        sums = tl.fma(sums, change[:, None], _weighted(weights, WEIGHT_SCALE, high_v, low_v, WHOLE))

    has_keys = (most > -INFINITY) | (total != 0)  # the largest of NaNs is minus infinity too
    results = sums * tl.where(has_keys, tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), total), 0.0)[:, None]
    if not WHOLE:
        results = results * (1 / WEIGHT_SCALE) * (1 / tl.load(table + VALUES * WIDTH + channels))[None, :]
        size, least = (
            tl.sum(tl.abs(results), 1),
            RESULT_MARGIN * tl.sum(tl.load(table + LARGEST_VALUES * WIDTH + channels)),
        )
        holds = (size >= least) & (size < INFINITY) & (unit * (WIDTH * SCORE_MARGIN) <= tl.maximum(tl.abs(most), 1.0))
        if tl.max((has_keys & ~holds & (rows < queries)).to(tl.int32)) > 0:
            tl.store(doubts + head // group, 1)
    if stores_out != 0:
        _store(out, batch * out_outer + own * out_inner, out_row, results, rows, queries, value_width, UNIT)
    places = statistics + head.to(tl.int64) * 3 * statistics_row + rows
    tl.store(places + REFERENCE * statistics_row, tl.where(has_keys, most, 0.0), rows < queries)
    share = tl.where(has_keys, tl.div_rn(tl.exp2(most - reference), total), 0.0)
    tl.store(places + SHARE * statistics_row, share, rows < queries)


@triton.jit
def sum_deltas(
    out: tl.tensor, gradient: tl.tensor, saved: tl.tensor, statistics: tl.tensor, heads: tl.tensor, queries: tl.tensor,
    value_width: tl.tensor, tiles: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    gradient_outer: tl.tensor, gradient_inner: tl.tensor, gradient_row: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the statistics, padded with weights of 0, and add each query's delta: its result times its gradient."""
    head, rows = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    batch, own = head // heads, head % heads
    results = float32_rows(out, batch * out_outer + own * out_inner, out_row, rows, queries, value_width, WIDTH, UNIT)
    offset = batch * gradient_outer + own * gradient_inner
    deltas = tl.sum(results * float32_rows(gradient, offset, gradient_row, rows, queries, value_width, WIDTH, UNIT), 1)
    source, target = (
        saved + head.to(tl.int64) * 3 * queries + rows,
        statistics + head.to(tl.int64) * 3 * tiles * ROWS + rows,
    )
    tl.store(target + REFERENCE * tiles * ROWS, tl.load(source + REFERENCE * queries, rows < queries, INFINITY))
    tl.store(target + SHARE * tiles * ROWS, tl.load(source + SHARE * queries, rows < queries, 0.0))
    tl.store(target + DELTA * tiles * ROWS, deltas)


@triton.jit
def _score_gradients(weights: tl.tensor, of_weights: tl.tensor, deltas: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    of_scores = weights * (of_weights - deltas)
    return tl.where(weights == 0, 0.0, of_scores) if WHOLE else of_scores  # a masked slot may have made an infinity


@triton.jit
def _add_weighted(
    sums: tl.tensor, of_scores: tl.tensor, high: tl.tensor, low: tl.tensor, WHOLE: tl.constexpr
) -> tl.tensor:
    """Add the scores' gradients times some rows. They have no bound that is near enough, so each line gets a scale."""
    if WHOLE:
        return tl.fma(_weighted(of_scores, 1.0, high, low, WHOLE), 1.0, sums)
    else:
        exponent = tl.maximum((tl.max(tl.abs(of_scores), 1).to(tl.int32, bitcast=True) >> 23) - 141, -126)
        short = _weighted(of_scores, power_of_two(-exponent)[:, None], high, low, WHOLE)
        return tl.fma(short, power_of_two(exponent)[:, None], sums)


@triton.jit
def differentiate_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, gradient: tl.tensor, mask: tl.tensor, of_query: tl.tensor,
    statistics: tl.tensor, tables: tl.tensor, doubts: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    width: tl.tensor, value_width: tl.tensor, tiles: tl.tensor, statistics_row: tl.tensor,
    query_outer: tl.tensor, query_inner: tl.tensor, query_row: tl.tensor,
    key_outer: tl.tensor, key_inner: tl.tensor, key_row: tl.tensor,
    value_outer: tl.tensor, value_inner: tl.tensor, value_row: tl.tensor,
    gradient_outer: tl.tensor, gradient_inner: tl.tensor, gradient_row: tl.tensor,
    mask_outer: tl.tensor, mask_inner: tl.tensor, mask_row: tl.tensor,
    of_query_outer: tl.tensor, of_query_inner: tl.tensor, of_query_row: tl.tensor,
    mask_column: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr, MASK: tl.constexpr,
    MASK_UNIT: tl.constexpr, MASK_HAS_ROWS: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
    FOR_QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of ROWS queries. A query's scores' gradients should add up to 0; the rest corrects its delta."""
    head, top = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * ROWS
    if (tl.load(doubts + head // group) != 0) != WHOLE:
        return
    batch, own, shared = head // heads, head % heads, head % heads // group
    rows, table = top + tl.arange(0, ROWS), tables + (head // group).to(tl.int64) * (TABLE_ROWS * WIDTH)
    unit = 1.0 if WHOLE else tl.load(table + SCORE_UNIT * WIDTH)
    gradient_unit = 1.0 if WHOLE else tl.load(table + GRADIENT_UNIT * WIDTH)
    high_q, low_q = _rows(
        query, batch * query_outer + own * query_inner, query_row, top, queries, width, alpha.to(tl.float32), ROWS,
        WIDTH, WHOLE,
    )  # fmt: skip
    high_g, low_g = _rows(
        gradient, batch * gradient_outer + own * gradient_inner, gradient_row, top, queries, value_width, 1.0, ROWS,
        WIDTH, WHOLE,
    )  # fmt: skip
    places = statistics + head.to(tl.int64) * 3 * statistics_row + rows[:, None]
    reference, share = tl.load(places + REFERENCE * statistics_row), tl.load(places + SHARE * statistics_row)
    deltas = tl.load(places + DELTA * statistics_row)
    in_key, in_value = batch * key_outer + shared * key_inner, batch * value_outer + shared * value_inner
    in_mask = batch * mask_outer + own * mask_inner

    sums, residues = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    seen_by_all = tl.minimum(keys, top + 1) if CAUSAL else keys
    for first in range(0, tl.minimum(keys, top + ROWS) if CAUSAL else keys, STEP):
        high_k, low_k = _rows(key, in_key, key_row, first, keys, width, 1.0, STEP, WIDTH, WHOLE)
        high_v, low_v = _rows(value, in_value, value_row, first, keys, value_width, 1.0, STEP, WIDTH, WHOLE)
        scores = _product(high_q, low_q, high_k.T, low_k.T, WHOLE, False) * unit
        of_weights = _product(high_g, low_g, high_v.T, low_v.T, WHOLE, False) * gradient_unit
        columns, is_edge = first + tl.arange(0, STEP), first + STEP > seen_by_all
        scores = _masked(
            scores, rows[:, None], columns[None, :], is_edge, mask, in_mask, mask_row, mask_column, queries, keys, MASK,
            MASK_UNIT, MASK_HAS_ROWS, CAUSAL,
        )  # fmt: skip
        of_scores = _score_gradients(tl.exp2(scores - reference) * share, of_weights, deltas, WHOLE)
        residues += tl.sum(of_scores, 1)
        if FOR_QUERIES:
            sums = _add_weighted(sums, of_scores, high_k, low_k, WHOLE)

    tl.debug_barrier()  # several warps may have read one delta
    tl.store(places + DELTA * statistics_row, deltas + residues[:, None])
    if FOR_QUERIES:
        if not WHOLE:
            sums *= (1 / tl.load(table + KEYS * WIDTH + tl.arange(0, WIDTH)))[None, :]
        sums *= (alpha * LN_2).to(tl.float32)
        _store(of_query, batch * of_query_outer + own * of_query_inner, of_query_row, sums, rows, queries, width, UNIT)


@triton.jit
def differentiate_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, gradient: tl.tensor, mask: tl.tensor, of_key: tl.tensor,
    of_value: tl.tensor, statistics: tl.tensor, tables: tl.tensor, doubts: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    width: tl.tensor, value_width: tl.tensor, tiles: tl.tensor, statistics_row: tl.tensor,
    query_outer: tl.tensor, query_inner: tl.tensor, query_row: tl.tensor,
    key_outer: tl.tensor, key_inner: tl.tensor, key_row: tl.tensor,
    value_outer: tl.tensor, value_inner: tl.tensor, value_row: tl.tensor,
    gradient_outer: tl.tensor, gradient_inner: tl.tensor, gradient_row: tl.tensor,
    mask_outer: tl.tensor, mask_inner: tl.tensor, mask_row: tl.tensor,
    of_key_outer: tl.tensor, of_key_inner: tl.tensor, of_key_row: tl.tensor,
    of_value_outer: tl.tensor, of_value_inner: tl.tensor, of_value_row: tl.tensor,
    mask_column: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr, MASK: tl.constexpr,
    MASK_UNIT: tl.constexpr, MASK_HAS_ROWS: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
    FOR_KEYS: tl.constexpr, FOR_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of ROWS keys, of their values, or of both. Here the scores have the keys along their first axis."""
    key_head, left = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    if (tl.load(doubts + key_head) != 0) != WHOLE:
        return
    batch, shared = key_head // (heads // group), key_head % (heads // group)
    columns, table = left + tl.arange(0, ROWS), tables + key_head.to(tl.int64) * (TABLE_ROWS * WIDTH)
    unit = 1.0 if WHOLE else tl.load(table + SCORE_UNIT * WIDTH)
    gradient_unit = 1.0 if WHOLE else tl.load(table + GRADIENT_UNIT * WIDTH)
    high_k, low_k = _rows(
        key, batch * key_outer + shared * key_inner, key_row, left, keys, width, 1.0, ROWS, WIDTH, WHOLE
    )
    high_v, low_v = _rows(
        value, batch * value_outer + shared * value_inner, value_row, left, keys, value_width, 1.0, ROWS, WIDTH, WHOLE
    )

    key_sums, value_sums = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    start = left if CAUSAL else 0
    steps = tl.maximum(tl.cdiv(queries - start, STEP), 0)
    for step in range(group * steps):
        own, first = shared * group + step // steps, start + step % steps * STEP
        high_q, low_q = _rows(
            query, batch * query_outer + own * query_inner, query_row, first, queries, width, alpha.to(tl.float32),
            STEP, WIDTH, WHOLE,
        )  # fmt: skip
        high_g, low_g = _rows(
            gradient, batch * gradient_outer + own * gradient_inner, gradient_row, first, queries, value_width, 1.0,
            STEP, WIDTH, WHOLE,
        )  # fmt: skip
        rows = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        places = statistics + (batch * heads + own).to(tl.int64) * 3 * statistics_row + rows
        scores = _product(high_k, low_k, high_q.T, low_q.T, WHOLE, True) * unit
        is_edge = first < left + ROWS if CAUSAL else False
        scores = _masked(
            scores, rows[None, :], columns[:, None], is_edge, mask, batch * mask_outer + own * mask_inner, mask_row,
            mask_column, queries, keys, MASK, MASK_UNIT, MASK_HAS_ROWS, CAUSAL,
        )  # fmt: skip
        reference, share = tl.load(places + REFERENCE * statistics_row), tl.load(places + SHARE * statistics_row)
        weights = tl.exp2(scores - reference[None, :]) * share[None, :]
        if FOR_VALUES:
            short = _weighted(weights, WEIGHT_SCALE, high_g, low_g, WHOLE)
            value_sums = tl.fma(short, 1.0 if WHOLE else 1 / WEIGHT_SCALE, value_sums)
        if FOR_KEYS:
            of_weights = _product(high_v, low_v, high_g.T, low_g.T, WHOLE, True) * gradient_unit
            deltas = tl.load(places + DELTA * statistics_row)[None, :]
            key_sums = _add_weighted(
                key_sums, _score_gradients(weights, of_weights, deltas, WHOLE), high_q, low_q, WHOLE
            )

    if not WHOLE:
        key_sums *= (1 / tl.load(table + QUERIES * WIDTH + tl.arange(0, WIDTH)))[None, :]
        value_sums *= (1 / tl.load(table + GRADIENTS * WIDTH + tl.arange(0, WIDTH)))[None, :]
    if FOR_KEYS:
        _store(
            of_key, batch * of_key_outer + shared * of_key_inner, of_key_row, key_sums * LN_2, columns, keys, width,
            UNIT,
        )  # fmt: skip
    if FOR_VALUES:
        _store(
            of_value, batch * of_value_outer + shared * of_value_inner, of_value_row, value_sums, columns, keys,
            value_width, UNIT,
        )  # fmt: skip
