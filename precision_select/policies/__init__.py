"""Which precision to use, and by which method.

Start with `order.py`, which turns a `Request` into a `Decision`. `choosing.py` compares ways by their times,
which `estimates.py` estimates and `timings.py` measures.
"""

import sys

from . import decisions

# Decisions that an earlier release pickled name their module so.
sys.modules[f"{__name__}.problem"] = decisions
