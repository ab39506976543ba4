"""The forms of short sums, as values for `precision=`."""

import pytest

from precision_select.algorithms.split.method import ShortSums
from precision_select.algorithms.split.planner import Redo
from precision_select.policies.decisions import decision_for
from precision_select.precisions import Precision


def short_sums(sums_cross_in_fp16=False, redo=Redo.THIRDS, doubts_all=False):
    return decision_for(ShortSums(Precision.SPLIT_TF32, sums_cross_in_fp16, redo, doubts_all))


USUAL, GEFORCE, WAITING = short_sums(), short_sums(True, Redo.FP32), short_sums(True, Redo.LIBRARY)
both_forms = pytest.mark.parametrize("method", [USUAL, GEFORCE], ids=["usual", "geforce"])
# The last two doubt every tile, so they test the ways for doubted data alone.
all_ways = pytest.mark.parametrize(
    "method",
    [USUAL, GEFORCE, short_sums(doubts_all=True), short_sums(True, Redo.FP32, doubts_all=True)],
    ids=["usual", "geforce", "thirds", "fp32"],
)
