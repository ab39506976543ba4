"""An algorithm needs nothing but its own folder and a place in the list."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.registry import ALGORITHMS, algorithm_for, stored_method
from precision_select.dtypes import F64

from ..support import gemms_of, normal, on_host_and_devices, to_host, wide
from .toy import Widened


@pytest.fixture
def toy():
    ALGORITHMS.insert(0, Widened)
    yield
    ALGORITHMS.remove(Widened)


@on_host_and_devices
def test_a_toy_algorithm_is_chosen_run_recorded_and_compared(toy, place, slow_h100, observed):
    a, b = place.put(normal(24, 200), normal(200, 40))
    with ps.record() as recording:
        result = ps.matmul(a, b, op="up", precision="accurate", gpu=slow_h100)
    assert observed[0].decision.reason.endswith("this means is estimated to be the fastest; it is a toy.")
    assert place.is_host or [gemm.shape.input_dtype for gemm in gemms_of(observed)] == [F64]
    np.testing.assert_array_equal(to_host(result), (wide(a) @ wide(b)).astype("f"))
    (row,) = recording.rows
    assert (row["op"], row["precision"], row["calls"]) == ("up", "split_tf32", 1)
    if "emulated" not in place.name:  # `compare` times on a device
        (row,) = (x for x in ps.compare(a, b, gpu=slow_h100)["precisions"] if x["precision"] == "split_tf32")
        assert row["error"] < 4e-8 < row["expected_error"] < 7e-8


@pytest.mark.parametrize("precision", ps.Precision)
def test_each_method_is_restored_from_what_is_stored_of_it(precision):
    square = ps.Spec((5000, 5000), "f32")
    problem = ps.runtime.lookup.decided(square, square, ps.api.Keywords(gpu="H100")).problem
    algorithm = algorithm_for(precision)
    for method in (*algorithm.candidates(problem, precision, None, False), *algorithm.accurate_candidates(problem)):
        assert stored_method(precision, method.stored_number, method.certified) == method
