"""Launches that bring attention's inputs within FP16's range, channel by channel, and its result back.

Arrays are (..., key heads, heads that share one, rows, channels). A key head's factors are four rows: for the queries,
the keys, the values and the result.
"""

import math
from collections.abc import Sequence

from ...device.launches import THREADS, Extent, Launch, Reserve, launch, merged, source_name, team_size, type_name
from ...device.views import View, ceil_div, round_up
from ...dtypes import F32

# Powers of two. What is kept under the first stays finite in FP16 after any rounding.
TOP = 15
# It leaves room for dropout's factor, and the gradient of the result can then be small.
LARGEST_VALUE = 10
# The keys' gradient is a sum over all queries, and the queries' only an average over the keys. Keys that are this much
# larger than the queries shrink the first, so that one scale for the backward pass suits both.
KEYS_LEAD = 6
REACH = 100  # of any scale, so that it and its inverse are normal float32 numbers

MOST_CHANNELS = THREADS
_MOST_BANDS = 32


def narrow_heads(
    sources: Sequence[View],
    targets: Sequence[View],
    factors: View,
    damping: View,
    reserve: Reserve,
    used: View | None = None,
) -> list[Launch]:
    """For the queries, keys and values, whose channels must be whole octets. `used` has a byte for each key."""
    sizes, rows = [reserve(F32, (*x.shape[:-2], _bands(x)[0], x.columns)) for x in sources], (None, used, used)
    steps = [_by_bands("measure_channels", *views) for views in zip(sources, sizes, rows, strict=True)]
    steps.append(_choose(sizes, factors))
    for kind, (source, target) in enumerate(zip(sources, targets, strict=True)):
        steps.append(_scale(source, factors, kind, rows[kind], target, None if kind else damping))
    return steps


def widen_heads(source: View, target: View, factors: View) -> Launch:
    return _scale(source, factors, 3, None, target, None)


def _bands(source: View) -> tuple[int, int]:
    """How many, and the rows of each: at least four turns of a block's teams."""
    rows = round_up(ceil_div(source.rows, _MOST_BANDS), 4 * THREADS // team_size(source.columns // 8, 32))
    return ceil_div(source.rows, rows), rows


def _scale(source: View, factors: View, kind: int, used: View | None, target: View, damping: View | None) -> Launch:
    channels = factors.cut(-2, kind, kind + 1).broadcast((*source.shape[:-2], 2, source.columns))
    return _by_bands("scale_channels", source, channels, used, target, damping)


def _by_bands(
    entry: str, source: View, channels: View, used: View | None, target: View | None = None, damping: View | None = None
) -> Launch:
    views, batch = merged(FROM=source, CHANNELS=channels, TO=target, DAMPING=damping, USED=used)
    bands, band_rows = _bands(source)
    team = team_size(source.columns // 8, 32)
    return launch(
        "scale_channels",
        entry=entry,
        grid=Extent(math.prod(batch) * bands),
        shape=(*batch, bands, source.columns),
        views=views,
        settings={"rows": source.rows, "band_rows": band_rows, "team_bits": team.bit_length() - 1},
        macros={
            "SOURCE": source_name(source),
            "TARGET": type_name((target or channels).dtype),
            "DAMPS": int(damping is not None),
            "HAS_UNUSED": int(used is not None),
        },
    )


def _choose(sizes: Sequence[View], factors: View) -> Launch:
    """The bands of all heads that share a key head lie one after another."""
    queries, keys, values = (x._replace(shape=(*x.shape[:-3], 1, *x.shape[-2:])) for x in sizes)
    views, batch = merged(QUERIES=queries, KEYS=keys, VALUES=values, FACTORS=factors)
    return launch(
        "choose_scales",
        grid=Extent(math.prod(batch)),
        block=Extent(round_up(factors.columns, 32)),
        shape=(*batch, 1, factors.columns),
        views=views,
        settings={"query_bands": sizes[0].shape[-3] * queries.rows, "key_bands": keys.rows},
        macros={"TOP": TOP, "LARGEST_VALUE": LARGEST_VALUE, "KEYS_LEAD": KEYS_LEAD, "REACH": REACH},
    )
