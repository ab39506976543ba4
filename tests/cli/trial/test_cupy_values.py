import pytest

from ...support import run_python

# The array has no memory behind it, and its `get` makes up a value. The rest is CuPy's own.
PRINTING = """
import cupy, numpy, pathlib, sys
from precision_select.accelerating.patches import Patches
from precision_select.cli.trial.inside import cupy_values, watcher
from precision_select.cli.trial.pools import read_run

x = cupy.ndarray((1,), "f", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(8, 4, None, 0), 0))
cupy.ndarray.get = lambda *arguments, **keywords: numpy.ones(1, "f")
folder = pathlib.Path(sys.argv[1])
cupy_values.install(Patches(), "cupy", watcher.Watcher(folder, True, False))
"{} {}".format(x, x), bool(x)
print([(taker.arguments, [len(takes) for takes in pool.values()]) for taker, pool in read_run(folder).pools.items()])
"""


def test_cupys_own_calls_of_get_are_ordinary_ones_and_a_truth_value_is_none(tmp_path):
    pytest.importorskip("cupy")
    assert run_python(PRINTING, str(tmp_path)).strip() == "[(2, [2])]"
