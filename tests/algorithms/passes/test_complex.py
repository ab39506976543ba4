"""Complex operands in the precisions for which cuBLAS has only real types."""

import itertools

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.plain import planner as gemm_plans

from ...support import (
    contract_error,
    error,
    gemms_of,
    limit,
    mixed_units,
    normal,
    on_gpu,
    on_host_and_devices,
    to_host,
    wide,
)

embedded = pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "f16_f32", "split_f32"])


@on_host_and_devices
@embedded
@pytest.mark.parametrize("dtype", "FD")
@pytest.mark.slow
def test_rows_of_any_scale_in_mixed_units_and_each_layout(place, observed, monkeypatch, precision, dtype):
    monkeypatch.setattr(gemm_plans, "PADDING_WORK", 1 if dtype == "F" else 2**27)
    a, b = mixed_units(35, 37, 43, dtype=dtype)
    a = (a * np.exp(1j * normal(35, 43, seed=2)) * np.logspace(-15, 15, 35)[:, None]).astype(dtype)
    b = (b * np.exp(3j * normal(43, 37, seed=3))).astype(dtype)
    for orders in itertools.product("CF", repeat=3):
        left, right, out = place.put(*map(np.asarray, (a, b, np.zeros((35, 37))), [dtype] * 3, orders))
        assert error(ps.matmul(left, right, out, precision=precision), wide(a) @ wide(b), -1) < limit(precision)
    assert place.is_host or {gemm.shape.input_dtype for gemm in gemms_of(observed)} == {
        ps.Precision(precision).input_dtype
    }


@on_host_and_devices
@embedded
def test_a_long_sum_of_large_values_and_what_is_not_finite(place, precision):
    a, b = 1e6 * (1 + 1j + normal(3, 17_000, dtype="F")), 1e6 * normal(17_000, 4, dtype="F")
    a[0, 5] = complex(0, np.inf)
    result = to_host(ps.matmul(*place.put(a, b), precision=precision))
    assert not np.isfinite(result[0]).any() and contract_error(result[1:], a[1:], b) < 2 * limit(precision)


def test_only_a_name_or_fastest_lowers_them():
    x = ps.Spec((4096, 4096), "c64")
    with ps.override("bf16", gpu="H100"):
        assert ps.select(x, x).precision == ps.select(x, x, tolerance=1e-2).precision == "f32_f32"
        assert [ps.select(x, x, precision="fastest", tolerance=t).precision for t in (1e-2, 1e-4)] == [
            "bf16_f32",
            "split_f32",
        ]
    assert ps.select(x, x, precision="fastest", tolerance=1e-2, gpu="RTX 4090").precision == "f16_f16"


@on_host_and_devices
def test_a_folded_operand_is_measured(place):
    a = normal(8, 8, 8, 8, dtype="F")
    with ps.record(measure=True) as recording:
        result = ps.einsum("icjd,cadb->ijab", *place.put(a, a), precision="f16_f32")
    found = error(result, np.einsum("icjd,cadb->ijab", wide(a), a))
    assert found < limit("f16_f32") and 0.5 < recording.rows[0]["error"] / found < 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients(device):
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(256, 256, dtype=torch.complex64, device=device, requires_grad=True) for _ in range(2))
    with ps.override(1e-2, gpu="H100"):
        lowered = ps.matmul(a, b.mH, precision="bf16")
    found, wanted = (torch.autograd.grad((y.abs() ** 2).sum(), (a, b)) for y in (lowered, a @ b.mH))
    assert all(1e-5 < (x - y).norm() / y.norm() < 1e-2 for x, y in zip(found, wanted, strict=True))


@on_gpu
@embedded
def test_a_large_odd_product_with_every_addend(place, precision):
    a, b, c = normal(1027, 1101, dtype="F"), normal(1285, 1101, dtype="F").T, normal(1027, 1285, dtype="F")
    left, right, out = place.put(a, b, c)
    result = ps.gemm(left, right, out, alpha=2j, beta=1 - 8j, out=out, precision=precision)
    assert error(result, 2j * wide(a) @ b + (1 - 8j) * c, -1) < limit(precision)
