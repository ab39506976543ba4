"""The two launches that only FP8 needs."""

import math
from collections.abc import Sequence

from ...device.launches import Extent, Launch, launch, merged
from ...device.views import View, ceil_div

_TRANSPOSED_SIDE = 128
_SCALING_BLOCKS, _SCALING_THREADS = 16, 1024


def transpose_bytes(source: View, target: View) -> Launch:
    """Both are row-major, with room for whole octets each way."""
    views, batch = merged(FROM=source, TO=target)
    bands, strips = ceil_div(source.rows, _TRANSPOSED_SIDE), ceil_div(source.columns, _TRANSPOSED_SIDE)
    return launch(
        "transpose_bytes",
        grid=Extent(math.prod(batch) * bands * strips),
        shape=(*batch, bands, source.columns),
        views=views,
        settings={"rows": source.rows, "strips": strips},
        macros={},
    )


def line_scales(exponents: Sequence[View], scales: Sequence[View]) -> Launch:
    """For `a` and for `b`: a dense column of exponents, and one to be filled with those powers of two."""
    lines = [view.rows for view in scales]
    return launch(
        "line_scales",
        grid=Extent(_SCALING_BLOCKS, 2),
        block=Extent(_SCALING_THREADS),
        shape=(1, 1),
        views=dict(zip(("A_EXPONENTS", "B_EXPONENTS", "A_SCALES", "B_SCALES"), (*exponents, *scales), strict=True)),
        settings={"a_lines": lines[0], "b_lines": lines[1]},
        macros={},
    )
