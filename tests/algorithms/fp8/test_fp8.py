"""`f8_f32`: with cuBLASLt's scale for each line, with our last pass in its place, and with no FP8 in cuBLAS at all."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.device.plans import Gemm
from precision_select.dtypes import BF16, F8, F16, F32

from ...emulator import blas
from ...support import (
    EMULATED,
    error,
    everywhere,
    limit,
    mixed_units,
    normal,
    on,
    on_devices,
    on_gpu,
    on_host_and_devices,
    random_weight,
    wide,
)

LIMIT = limit("f8_f32")
both_paths = pytest.mark.parametrize("card", ["H100", "RTX 4090"])


def rounded(lines):
    """Each row is scaled by the power of two that brings its largest value just below 256."""
    exponents = np.frexp(abs(wide(lines)).max(-1, keepdims=True))[1] - 8
    return np.ldexp(np.ldexp(wide(lines), -exponents).astype(F32).astype(F8).astype(float), exponents)


def steps_of(seen):
    return [step.shape if isinstance(step, Gemm) else step.kernel.entry for step in seen.plan.steps]


@everywhere
@both_paths
@pytest.mark.parametrize(("dtype", "order"), [(BF16, "C"), (F32, "F"), (F16, "C")])
def test_each_element_is_that_of_the_rounded_operands(place, card, dtype, order):
    m, n, k = (515, 1040, 1101) if place.is_gpu else (19, 32, 141)
    spread = 1 if dtype == F16 else 12
    x, w = (normal(rows, k) * np.logspace(-spread, spread, rows)[:, None] for rows in (m, n))
    x, w = (np.asarray(values, dtype, order) for values in (x, w))
    bias, sizes = normal(n, dtype=dtype), abs(wide(x)) @ abs(wide(w)).T
    for weight in (place.put(w), ps.prepare(place.put(w), precision="fp8")):
        result = ps.linear(place.put(x), weight, place.put(bias), precision="fp8", gpu=card)
        missed = abs(wide(result) - rounded(x) @ rounded(w).T - wide(bias))
        assert result.dtype == dtype and (missed <= 2**-8 * (sizes + abs(wide(bias)))).all()
    assert weight.nbytes < 1.1 * w.size + 8 * n or place.is_host


@on_devices
@both_paths
def test_only_hopper_needs_no_last_pass(place, card, observed):
    x, w = place.put(normal(40, 64, dtype=BF16), normal(48, 64, dtype=BF16))
    ps.linear(x, ps.prepare(w, precision="fp8"), precision="fp8", gpu=card)
    convert, *others = steps_of(observed[-1])
    gemm = others.pop(card == "H100")
    assert (convert, others) == ("convert_rows", ["line_scales" if card == "H100" else "finish"])
    assert (gemm.input_dtype, gemm.has_scales) == (F8, card == "H100")


@on(EMULATED)
def test_what_cublaslt_refuses_still_runs(place, monkeypatch):
    x, w = normal(20, 64), normal(32, 64)
    expected = wide(ps.linear(*place.put(x, w), precision="fp8"))
    monkeypatch.setattr(blas.lt, "refuses", lambda operation: "A_SCALE_MODE" in operation)
    np.testing.assert_array_equal(wide(ps.linear(*place.put(x, w[:16]), precision="fp8")), expected[:, :16])
    monkeypatch.setattr(blas.lt, "refuses", lambda operation: True)
    with ps.override(backend="auto"), pytest.warns(UserWarning, match="f8_f32 gains no time here"):
        np.testing.assert_array_equal(wide(ps.linear(*place.put(x[:5], w), precision="fp8")), expected[:5])


@on_host_and_devices
@both_paths
def test_mixed_units_a_mean_and_symmetry(place, card):
    a, b = mixed_units(32, 48, 200)
    assert error(ps.matmul(*place.put(a, b), precision="fp8", gpu=card), wide(a) @ wide(b), -1) < LIMIT
    points, spread = 100 + normal(48, 256), np.linalg.norm(normal(48, 256)) ** 2 / 48
    x, same = place.put(points), place.put(points.copy())
    for other in (x, same):
        found = wide(ps.matmul(x, other.T, precision="fp8", gpu=card))
        assert abs(found - wide(points) @ wide(points).T).max() < LIMIT * spread
        assert other is same or (found == found.T).all()


@on_host_and_devices
@pytest.mark.parametrize("ratio", [1e4, 1e5, 1e6, 1e12])
def test_one_feature_in_far_larger_units(place, ratio):
    x, w = normal(200, 32), normal(16, 32)
    x[5, 0], x[6] = 1e-4, 0
    x[:, 0] *= ratio
    w[:, 0] /= ratio
    assert error(ps.linear(*place.put(x, w), precision="fp8"), wide(x) @ wide(w).T) < LIMIT


@on_host_and_devices
def test_a_quantized_weight(place):
    (weight, values), x = random_weight(place, "q4_k", 40, 256), normal(3, 256)
    assert 1e-2 < error(ps.linear(place.put(x), weight, precision="fp8"), wide(x) @ values.T) < LIMIT


@on_gpu
@both_paths
def test_a_long_sum_of_positive_terms_keeps_its_bits(place, card):
    a, b = (rounded(abs(normal(rows, 32768))).astype(F32) for rows in (64, 128))
    assert error(ps.linear(*place.put(a, b), precision="fp8", gpu=card), wide(a) @ wide(b).T) < 2**-8


def select(rows=4096, gpu="H100", dtype="bf16", **keywords):
    return ps.select(ps.Spec((rows, 4096), dtype), ps.Spec((4096, 14336), dtype), gpu=gpu, **keywords)


@pytest.mark.parametrize("gpu", ["H100", "RTX 4090", "RTX 5090", "L40S", "DGX Spark"])
def test_it_is_never_automatic_and_an_override_gives_way_for_few_rows(gpu):
    assert "f8_f32" not in (select(gpu=gpu).precision, select(gpu=gpu, tolerance=0.5).precision)
    assert select(gpu=gpu, tolerance=0.05, precision="fastest").precision == "f8_f32"
    assert select(gpu=gpu, tolerance=0.03, precision="fastest").precision != "f8_f32"
    with ps.override("fp8"):
        many, few = (select(rows, gpu) for rows in (4096, 8))
    assert (many.precision, many.source, few.precision, few.source) == ("f8_f32", "context", "bf16_f32", "shape")
    with ps.override("force:fp8"):
        assert select(8, gpu).precision == select(8, gpu, precision="fp8").precision == "f8_f32"


@pytest.mark.parametrize(
    ("op", "gpu"),
    [("lm_head", "H100"), ("up.gradient", "H100"), ("self_attn.attention", "H100"), ("up", "A100"), ("up", "RTX 3090")],
)
def test_what_an_override_skips_gets_what_it_would_without_it(op, gpu, monkeypatch, recwarn):
    for outer in ("", "tf32", "accurate"):
        with ps.override(outer):
            without = select(gpu=gpu, dtype="f32", op=op)
            for rules in ("fp8", f"{op}=fp8"):
                with ps.override(rules):
                    assert select(gpu=gpu, dtype="f32", op=op) == without
    with ps.override(0.5):
        assert select(gpu=gpu, op=op).precision != "f8_f32"
    assert not recwarn


def test_naming_it_on_an_older_card_is_an_error():
    with pytest.raises(ValueError, match=r"f8_f32 needs compute capability 8\.9, and NVIDIA A100"):
        select(gpu="A100", precision="fp8")
