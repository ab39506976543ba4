import subprocess
import sys

import numpy as np
import pytest

import precision_select as ps
from precision_select.dtypes import BF16, C64, C128, F16, F32, F64
from precision_select.runtime import route_building

from .emulator import blas
from .support import (
    EMULATED,
    ROOT,
    error,
    gemms_of,
    limit,
    normal,
    on,
    on_devices,
    on_host_and_devices,
    run_python,
    wide,
)

A = normal(4, 4)


@on_host_and_devices
@pytest.mark.parametrize(
    ("a", "b", "result"),
    [(F16, F16, F16), (BF16, BF16, BF16), (F16, BF16, F32), (F16, F64, F64), (BF16, C64, C64), (C64, F64, C128)],
)
def test_the_results_type_is_numpys_promotion(place, a, b, result):
    a, b = place.put(normal(2, 3, dtype=a), normal(3, 2, dtype=b))
    assert ps.matmul(a, b).dtype == ps.gemm(a, b, place.put(normal(2, dtype=F64))).dtype == result
    assert ps.select(a, b).out_dtype == result


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "message"),
    [
        ((A.tolist(), A), {}, TypeError, "a must be a NumPy, CuPy or PyTorch array, or a Weight; got list"),
        ((A, np.ma.array(A)), {}, TypeError, "b must be .*got MaskedArray"),
        ((A, A.astype(int)), {}, TypeError, "dtype of b must be float16, bfloat16, .*int64"),
        ((A, A, A > 0), {}, TypeError, "dtype of c must be"),
        ((A, A, 7), {}, TypeError, "c must be a NumPy"),
        ((A, A), {"out": A.astype(int)}, TypeError, "dtype of out must be"),
        ((A[0, 0], A), {}, ValueError, "shape of a must be at least one-dimensional"),
        ((A, A[:3]), {}, ValueError, r"b must have 4 rows.*\(3, 4\)"),
        ((normal(2, 4, 4), normal(3, 4, 4)), {}, ValueError, "batch dimensions of a and b must broadcast"),
        ((A, A, normal(2, 4, 4)), {}, ValueError, r"c must be one that broadcasts to \(4, 4\)"),
        ((A, A, A[:3]), {"beta": 0}, ValueError, "shape of c"),
        ((A, A), {"out": normal(1, 4, 4)}, ValueError, r"shape of out must be \(4, 4\); got \(1, 4, 4\)"),
        ((A, A), {"out": np.broadcast_to(A[0], (4, 4))}, ValueError, "out must be writable"),
        ((A, A), {"out": A.copy(), "out_dtype": "f64"}, TypeError, "out_dtype must be the dtype of out"),
        ((A, A), {"out_dtype": "int8"}, TypeError, "out_dtype must be"),
        ((A, A * 1j), {"out_dtype": "f32"}, TypeError, "out_dtype must be complex"),
        ((A, A, A * 1j), {}, TypeError, "dtype of c must be real"),
        ((A, A), {"alpha": 1j}, TypeError, "alpha and beta must be real"),
        ((A, A), {"alpha": "2"}, TypeError, "alpha must be a number"),
        ((A, A), {"beta": A}, TypeError, "beta must be a number"),
        ((A, A), {"op": 3}, TypeError, "op must be a name"),
        ((A, A), {"precision": ["f32"]}, TypeError, "precision must be"),
        ((A, A), {"precision": np.float16}, TypeError, "precision must be f8_f32 .fp8., f16_f16"),
        ((A, A), {"require": "bf16"}, ValueError, "require must be f32_accumulate, f32 or f64; got 'bf16'"),
        ((A, A), {"tolerance": "1e-3"}, TypeError, "tolerance must be a number"),
        ((A, A), {"tolerance": float("nan")}, ValueError, "tolerance must be positive"),
        ((A, A), {"gpu": 0}, TypeError, "gpu must be a class"),
        ((ps.Spec((4, 4), "f32"), A), {}, TypeError, "a must be .*got Spec"),
    ],
)
def test_bad_calls(arguments, keywords, kind, message):
    with pytest.raises(kind, match=message) as raised:
        ps.gemm(*arguments, **keywords)
    assert isinstance(raised.value, ps.PrecisionSelectError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ps.linear(A, A[0]), r"shape of w must be \(n, k\)"),
        (lambda: ps.linear(A, A[:, :3]), r"shape of x must be \(..., 3\)"),
        (lambda: ps.linear(A, A, A), r"shape of bias must be \(4,\)"),
        (lambda: ps.linear(A, A, ps.prepare(A)), "bias must be an array; got a Weight"),
        (lambda: ps.prepare(A[0]), r"shape of array must be \(n, k\)"),
        (lambda: ps.Spec((4, -1), "f32"), "shape must be"),
        (lambda: ps.Spec((4, 4), "q9"), "dtype must be f16, .*q4_k"),
        (lambda: ps.override("fast"), "ps.override must be"),
        (lambda: ps.override(backend="cutlass"), "backend must be auto, cublaslt or cublas"),
    ],
)
def test_other_bad_arguments(call, message):
    with pytest.raises(ps.PrecisionSelectError, match=message):
        call()


@on_devices
def test_host_and_device_arrays_do_not_mix(place):
    placed = place.put(A)
    for call in (lambda: ps.matmul(placed, A), lambda: ps.matmul(placed, placed, out=A.copy())):
        with pytest.raises(TypeError, match=r"where a is \(CuPy on GPU 0\); got NumPy on the host: .*cupy.asarray"):
            call()
    with pytest.raises(TypeError, match=r"w must be where x is.*load_gguf"):
        ps.linear(placed, ps.prepare(A))
    with pytest.raises(ValueError, match="not a broadcast view"):
        ps.matmul(placed, placed, out=place.put(np.broadcast_to(A[0], (4, 4))))


@on(EMULATED)
def test_two_devices_do_not_mix(place):
    a, b = place.put(A, A.copy())
    b.data.device_id = 1
    with pytest.raises(ValueError, match=r"\(CuPy on GPU 0\); got CuPy on GPU 1"):
        ps.matmul(a, b)


def test_the_host_imitates_only_when_the_code_asks(monkeypatch):
    a, b = normal(64, 512), normal(512, 64)
    monkeypatch.setenv("PRECISION_SELECT", "bf16")
    monkeypatch.setenv("PRECISION_SELECT_GPU", "geforce")
    assert np.array_equal(ps.matmul(a, b), a @ b) and ps.select(a, b).gpu is None
    assert 1e-3 < error(ps.matmul(a, b, gpu="h100"), wide(a) @ wide(b)) < limit("bf16_f32")
    with ps.override("tf32"):
        assert 1e-4 < error(ps.matmul(a, b), wide(a) @ wide(b)) < limit("tf32_f32")


def test_numpys_odd_arrays_and_scalars():
    swapped = A.astype(">f4")
    np.testing.assert_array_equal(ps.gemm(swapped, A, np.float32(1), alpha=np.float16(2)), 2 * (A @ A) + 1)
    np.testing.assert_array_equal(ps.matmul(A, A, out=swapped, precision="tf32"), ps.matmul(A, A, precision="tf32"))
    assert type(ps.matmul(A[0], A[1])) is np.float32


@on_devices
def test_a_repeated_call_plans_nothing_but_sees_a_changed_variable(place, monkeypatch):
    a, b = place.put(normal(16, 64), normal(64, 16))
    plain = ps.matmul(a, b)
    with monkeypatch.context() as patch:
        patch.setattr(route_building, "_valid_call", None)
        assert error(ps.matmul(*place.put(normal(16, 64), normal(64, 16))), wide(plain)) == 0
    monkeypatch.setenv("PRECISION_SELECT", "bf16")
    assert error(ps.matmul(a, b), wide(plain)) > 1e-3


@pytest.mark.parametrize("missing", ["nvmath", "a kernel", "a kernel with a bias"])
def test_backends_fall_back_or_refuse_with_their_list(emulate, monkeypatch, missing):
    arrays = emulate().put(normal(8, 16), normal(12, 16), normal(12))
    if missing == "nvmath":
        monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    monkeypatch.setattr(blas.lt, "refuses", lambda operation: missing == "a kernel" or "EPILOGUE" in operation)
    x, w, bias = map(wide, arrays)
    assert error(ps.linear(*arrays), x @ w.T + bias) < limit("f32_f32")
    with ps.override(backend="cublaslt"):
        if missing == "a kernel with a bias":
            assert error(ps.linear(*arrays), x @ w.T + bias) < limit("f32_f32")
        else:
            with pytest.raises(RuntimeError, match=r"cublaslt supports cuBLAS 12\.0\.0 or later, with f16->f16"):
                ps.linear(*arrays)


@on_devices
def test_a_bias_is_fused_where_it_can_be(place, observed):
    ps.linear(*place.put(normal(2, 8, 16), normal(12, 16), normal(12)), precision="bf16")
    assert [gemm.shape.has_bias for gemm in gemms_of(observed)] == [True]


def test_importing_and_host_products_load_nothing_heavy():
    code = """
import sys, numpy, precision_select as ps, precision_select.cli
ps.matmul(numpy.ones((2, 2)), numpy.ones((2, 2)), gpu="geforce")
ps.select(ps.Spec((2, 32), "f32"), ps.Spec((32, 2), "q4_0"), gpu="h100")
print(*{"cupy", "pynvml", "nvmath", "torch", "dask", "gguf", "matplotlib"} & set(sys.modules))
"""
    assert run_python(code) == "\n"


def test_require_gpu_turns_a_skip_into_a_failure(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "pytest", "-q", "tests/device/test_faults.py", "-k", "running_out"]
    statuses = [
        subprocess.run(command + extra, cwd=ROOT, capture_output=True).returncode for extra in ([], ["--require-gpu"])
    ]
    assert statuses == [0, 1]
