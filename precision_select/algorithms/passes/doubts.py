"""Telling the host how much of a result a certificate doubts."""

import math

from ...device.launches import Extent, Launch, launch
from ...device.views import Slot, View, dense_view
from ...dtypes import F32

_THREADS = 1024


def count_doubts(verdicts: View) -> Launch:
    """`verdicts` is dense, with a byte for each tile that is 1 if it is doubted. Their share goes to slot TOTALS."""
    return launch(
        "count_doubts",
        grid=Extent(1),
        block=Extent(_THREADS),
        shape=(1, 1),
        views={"DOUBTS": verdicts.first_matrix(), "SHARE": dense_view(Slot.TOTALS, F32, (1, 1))},
        settings={"tiles": math.prod(verdicts.shape)},
        macros={"THREADS": _THREADS},
    )
