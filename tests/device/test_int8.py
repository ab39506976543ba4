"""`split_f64` on a cuBLAS with the faults of CUDA 13.0."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.device.blas import int8

from ..emulator import blas
from ..support import EMULATED, GPU, GPU_CLASSIC, error, gemms_of, normal, on, wide

INT8 = 72


def operands(place):
    a, b = (wide(normal(*shape)) for shape in ((2, 70, 40), (2, 40, 100)))
    return place.put(a, b), a @ b


@pytest.mark.parametrize("backend", ["cublaslt", "cublas"])
@pytest.mark.parametrize("when", ["asked", "run"])
@pytest.mark.parametrize("limits", [(1, 999), (999, 64), (1, 64)])
def test_what_is_refused_runs_in_parts(emulate, monkeypatch, observed, backend, when, limits):
    multiply, refused = blas.multiply, []

    def refuses(batch, *sides):
        return (batch > limits[0] or max(sides) > limits[1]) and not refused.append(1)

    def refusing(compute_type, types, alpha, a, b, beta, c, d, bias=None):
        if refuses(*d.shape):
            raise type("CUBLASError", (RuntimeError,), {"status": 15})
        multiply(compute_type, types, alpha, a, b, beta, c, d, bias)

    monkeypatch.setattr(int8, "_WIDEST", 64)
    monkeypatch.setattr(blas, "multiply", refusing)
    if when == "asked":
        monkeypatch.setattr(blas.lt, "refuses", lambda gemm: refuses(gemm["BATCH_COUNT"], *gemm["shape"][1:3]))
    placed, exact = operands(emulate())
    with ps.override("split_f64", backend=backend):
        assert error(ps.matmul(*placed), exact) < 2e-15 and refused
        refused.clear()
        assert error(ps.matmul(*placed), exact) < 2e-15 and not refused
    assert {gemm.shape.compute_type for gemm in gemms_of(observed)} == {INT8}


@on(EMULATED, GPU, GPU_CLASSIC)
def test_the_parts_of_a_real_call(place, monkeypatch):
    def refuse_large(step, bind, divisible=int8.divisible):
        def picky(part):
            if part.shape.batch > 1 or max(part.shape.d[:2]) > 64:
                raise int8.RefusedError
            return bind(part)

        return divisible(step, picky)

    monkeypatch.setattr(int8, "_WIDEST", 64)
    monkeypatch.setattr("precision_select.device.bound_plans.divisible", refuse_large)
    placed, exact = operands(place)
    assert error(ps.matmul(*placed, precision="split_f64"), exact) < 2e-15


def test_a_library_that_multiplies_wrongly_is_not_trusted(emulate, monkeypatch, observed):
    multiply = blas.multiply

    def faulty(compute_type, types, alpha, a, b, beta, c, d, bias=None):
        multiply(compute_type, types, alpha, a, b, beta, c, d, bias)
        d[-1, -1, -1] += compute_type == INT8

    monkeypatch.setattr(blas, "multiply", faulty)
    placed, exact = operands(emulate())
    with pytest.warns(UserWarning, match="f64_f64 runs in place of split_f64.* got a small INT8 product wrong"):
        assert error(ps.matmul(*placed, precision="split_f64"), exact) < 1e-15
    assert {gemm.shape.input_dtype for gemm in gemms_of(observed)} == {np.dtype("d")}
