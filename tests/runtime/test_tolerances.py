"""A tolerance is measured, on data that no estimate could foresee."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.checks import imitation as host_probes
from precision_select.algorithms.checks.verdicts import MOST_ROUNDS, ProbeTotals, missed_by
from precision_select.dtypes import BF16, C64, C128, F16, F32, F64
from precision_select.precisions import PROBES
from precision_select.runtime.device_routes import DeviceRoute
from precision_select.runtime.host_routes import HostRoute

from ..algorithms.plain.test_layouts import random_case
from ..support import (
    EMULATED,
    GPU,
    UNCENTRED,
    contract_error,
    mixed_units,
    normal,
    on,
    on_devices,
    on_gpu,
    on_host_and_devices,
    random_weight,
    to_host,
    wide,
)


def two_values(rows, k):
    ones = np.random.default_rng(0).random((rows, k)) < 0.3
    return ((ones - ones.mean(1, keepdims=True)) / ones.std(1, keepdims=True)).astype(F32)


def one_huge_term(rows, k):
    a = np.ones((rows, k), F32)
    a[:, 0] = 33000
    return a


# How to make the operands for M = N and K, a tolerance, and K on a GPU.
HARD = {
    "two values": (lambda side, k: (two_values(side, k), 100 + normal(k, side)), 1e-2, 4096),
    "two values, long": (lambda side, k: (two_values(side, k), 100 + normal(k, side)), 2e-3, 100_000),
    "mixed units": (lambda side, k: mixed_units(side, side, k), 1e-4, 2048),
    "a huge term": (lambda side, k: (one_huge_term(side, k), np.full((k, side), 1.00146, F32)), 2e-5, 5000),
}


@pytest.fixture
def probes(monkeypatch):
    """Whether each probe of the test was a careful one."""
    made = []
    for kind in (DeviceRoute, HostRoute):
        monkeypatch.setattr(kind, "probe", lambda *x, probe=kind.probe: made.append(x[-2]) or probe(*x))
    return made


@on_host_and_devices
@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("gpu", ["H100", "RTX 4090"])
@pytest.mark.parametrize("precision", [None, "fastest"])
def test_hard_data_is_within_its_tolerance(place, case, gpu, precision):
    make, tolerance, k = HARD[case]
    a, b = make(1024, k) if place.is_gpu else make(8, min(k, 5000))
    with ps.override(None if place.is_gpu else "class"):  # small products would otherwise run in FP32
        result = ps.matmul(*place.put(a, b), tolerance=tolerance, gpu=gpu, precision=precision)
    assert contract_error(result, a, b) <= tolerance


@on_host_and_devices
@pytest.mark.parametrize("line", ["row", "column"])
@pytest.mark.parametrize("at", [0, 13, -1])
def test_one_line_at_fault_is_enough(place, observed, line, at):
    side = 1024 if place.is_gpu else 24
    a, b = normal(side, 2048) * np.float32(0.01), 100 + normal(2048, side)
    a[at] = two_values(1, 2048)
    a, b = (a, b) if line == "row" else (b.T, a.T)
    with ps.override("bf16"):
        assert contract_error(ps.matmul(*place.put(a, b), op=UNCENTRED, tolerance=1e-2, check=False), a, b) > 1e-2
        assert contract_error(ps.matmul(*place.put(a, b), op=UNCENTRED, tolerance=1e-2), a, b) <= 1e-2
    assert "was measured at" in observed[-1].decision.reason


@on_host_and_devices
@pytest.mark.parametrize("target", ["a", "b", "c", "another array"])
def test_a_redone_product_may_be_written_over_an_input(place, target):
    side = 1024 if place.is_gpu else 128
    a, b, c = two_values(side, side), 100 + normal(side, side), normal(side, side, seed=1)
    placed = dict(zip(("a", "b", "c", "another array"), place.put(a, b, c, c.copy().T), strict=True))
    with ps.override("bf16"):
        result = ps.gemm(placed["a"], placed["b"], placed["c"], beta=2, out=placed[target], tolerance=8e-3)
    assert result is placed[target] and contract_error(result, a, b, 2 * wide(c)) <= 1e-3


@on_host_and_devices
def test_a_site_starts_from_what_it_needed_before(place, observed):
    hard, easy, b = place.put(two_values(8, 2048), normal(9, 2048), 100 + normal(2048, 8))

    def site(a):
        ps.matmul(a, b, tolerance=1e-2)
        return observed[-1].decision.precision

    with ps.override("bf16"):
        assert site(easy) == "bf16_f32" != site(hard)
        assert site(hard) == site(easy) != "bf16_f32" and "here before" in observed[-2].decision.reason
        ps.matmul(easy, b, tolerance=1e-2)
        assert observed[-1].decision.precision == ps.select(hard, b, tolerance=1e-2).precision == "bf16_f32"


@on_host_and_devices
@pytest.mark.parametrize("how", ["named", "prepared x", "prepared w", "on the left", "the other way round"])
def test_a_miss_that_cannot_be_redone_is_an_error_with_its_figure(place, how):
    hard, offset = two_values(16, 2048), 100 + normal(16, 2048)
    x, w = (hard, offset) if how in ("named", "prepared x") else (offset, hard)
    placed, dense, out = place.put(x, w, np.full((16, 16), 7, F32))
    weight = ps.prepare(dense.T if how == "the other way round" else dense, precision="bf16")
    call = {
        "named": lambda **more: ps.linear(placed, dense, precision="bf16", **more),
        "on the left": lambda **more: ps.matmul(weight, placed.T, **more).T,
        "the other way round": lambda **more: ps.matmul(placed, weight, **more),
    }.get(how, lambda **more: ps.linear(placed, weight, **more))
    with pytest.raises(ValueError, match=r"bf16_f32 was measured at [\d.]+, over tolerance=0.01") as raised:
        call(tolerance=1e-2, out=out)
    measured, true = float(str(raised.value).split(" at ")[1].split(",")[0]), contract_error(call(), x, w.T)
    assert true / 3 < measured < 3 * true and np.all(to_host(out) == 7)


@on_host_and_devices
@pytest.mark.parametrize("precision", ps.Precision)
def test_prepared_and_quantized_weights_pass_on_ordinary_data(place, probes, precision):
    quantized, values = random_weight(place, "q4_k", 40, 256)
    for weight in (quantized, ps.prepare(quantized, precision=precision)):
        for w, exact in ((weight.T, values.T), (weight, values)):
            for x in (normal(1, len(exact)), normal(2, 5, len(exact))):
                tolerance = ps.select(place.put(x), w, precision=precision).expected_error
                result = ps.matmul(place.put(x), w, precision=precision, tolerance=tolerance)
                assert contract_error(result, x, exact) <= tolerance
    assert probes or precision == "f64_f64"


@on_host_and_devices
@pytest.mark.parametrize("first", range(0, 60, 20))
@pytest.mark.slow
def test_the_probes_measure_the_error_in_any_layout(place, monkeypatch, first):
    found = []

    def measure_only(probe, tolerance, rounds, has_quick, narrows_range):
        found[:] = [probe(True, round) for round in range(2)] + [probe(False, 0)] * has_quick

    monkeypatch.setattr("precision_select.runtime.checking.missed_by", measure_only)
    monkeypatch.setattr("precision_select.algorithms.method.Method.proved_error", lambda *_: np.inf)
    for seed in range(first, first + 20):
        a, b, c, _, alpha, beta, precision, dtype = random_case(seed, [1, 2, 8, 13, 33, 70, 150])
        result = ps.gemm(*place.put(a, b, c), alpha=alpha, beta=beta, precision=precision, out_dtype=dtype, tolerance=1)
        miss = np.linalg.norm(wide(result) - alpha * (wide(a) @ wide(b)) - (0 if c is None else beta * wide(c)))
        size, terms = np.linalg.norm(wide(result)), abs(alpha) ** 2 * np.sum(abs(wide(a)) ** 2 @ abs(wide(b)) ** 2)
        for totals, noise in zip(found, (1e-14, 1e-14, 2e-6), strict=False):
            assert (totals.result_squares, totals.term_squares) == pytest.approx((size**2, terms), rel=1e-4), seed
            noise *= size + terms**0.5
            assert miss / 5 - noise <= np.mean(totals.residuals) ** 0.5 <= 3 * miss + noise, seed


@on_devices
def test_the_host_and_the_kernels_have_the_same_probes(place):
    w = normal(21, 35)
    sketch = ps.prepare(w, precision="bf16")._sketch
    np.testing.assert_allclose(to_host(ps.prepare(place.put(w), precision="bf16")._sketch), sketch, atol=1e-12)
    assert np.var(host_probes.random_planes(0, 10**5)[:PROBES]) == pytest.approx(1, abs=0.01)


@on_host_and_devices
@pytest.mark.parametrize("where", ["a", "b", "bias", "a row of c"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_lines_that_are_not_finite_hide_no_miss_and_cause_none(place, observed, where, value):
    for is_hard in (False, True):
        a, b, addend = two_values(9, 1024) if is_hard else normal(9, 1024), 100 + normal(1024, 12), normal(12)
        {"a": a[4], "b": b[:, 3]}.get(where, addend)[3] = value
        x, y, z = place.put(a, b, addend)
        with ps.override("bf16"):
            result = ps.linear(x, y.T, z, tolerance=1e-2) if where == "bias" else ps.gemm(x, y, z, tolerance=1e-2)
        rows, columns = np.arange(9) != 4, np.arange(12) != 3
        assert contract_error(to_host(result)[rows][:, columns], a[rows], b[:, columns], addend[columns]) <= 1e-2
        assert (observed[-1].decision.precision != "bf16_f32") == is_hard and not np.isfinite(to_host(result)[4, 3])


@on_host_and_devices
@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e35, 1e-35), (1e-41, 1e30), (1e-20, 1e-17), (1e18, 1e17), (0, 1)])
def test_any_float32_magnitude_is_measured(place, observed, a_scale, b_scale):
    for a, expected in ((normal(8, 1024), True), (two_values(8, 1024), False)):
        a, b = (wide(a) * a_scale).astype(F32), ((3000 + wide(normal(1024, 8))) * b_scale / 3000).astype(F32)
        with ps.override("f16_f32"):
            result = ps.matmul(*place.put(a, b), tolerance=1.1e-3)
        assert contract_error(result, a, b) <= 1.1e-3 if a_scale else not to_host(result).any()
        assert (observed[-1].decision.precision == "f16_f32") == (expected or not a_scale)


@on_host_and_devices
@pytest.mark.parametrize("scale", [1, 1e60, 1e-60, 1e250, 1e-250])
@pytest.mark.parametrize("dtype", [F64, C128])
def test_fastest_goes_under_float64_only_where_its_range_allows(place, observed, scale, dtype):
    a, b = normal(16, 64, dtype=dtype), normal(64, 16, dtype=dtype)
    result = ps.matmul(*place.put(a * scale, b), precision="fastest", tolerance=1e-4, gpu="RTX 4090", op="solver")
    assert result.dtype == dtype and contract_error(wide(result) / scale, a, b) <= 1e-4
    result = ps.matmul(*place.put(a * scale, b), precision="fastest", tolerance=1e-4)
    assert contract_error(wide(result) / scale, a, b) <= 1e-4
    if place.is_host:
        assert observed[-1].decision.precision == ("f32_f32" if scale == 1 else "f64_f64")


@on_host_and_devices
def test_a_named_precision_under_float64_passes_zeros_but_not_what_it_cannot_hold(place):
    a, b = normal(8, 64, dtype=F64), normal(64, 8, dtype=F64)
    assert not to_host(ps.matmul(*place.put(0 * a, b), precision="f32", tolerance=1e-3)).any()
    for scale in (1e-250, 1e60):
        with pytest.raises(ValueError, match="beyond the range in which f32_f32 can be held"):
            ps.matmul(*place.put(scale * a, b), precision="f32", tolerance=1e-3)


@on_host_and_devices
def test_a_result_that_its_type_cannot_hold_well_enough_is_an_error(place, observed):
    a, b = place.put(normal(8, 64) * np.float32(1e-4), normal(64, 8) * np.float32(1e-4))
    with pytest.raises(ValueError, match=r"f64_f64 was measured at .* a wider result than float16"):
        ps.matmul(a, b, tolerance=1e-2, out_dtype=F16, op="projection")
    ps.matmul(*place.put(normal(8, 64), normal(64, 8)), tolerance=1e-2, out_dtype=F16, op="projection")
    assert observed[-1].decision.precision == "f32_f32"  # an attempt that failed is not remembered


@on_host_and_devices
def test_no_check_runs_without_need(place, probes):
    a = place.put(normal(16, 16))
    ps.matmul(a, a, precision="bf16")
    ps.matmul(a, a, precision="bf16", tolerance=1e-2, check=False)
    ps.matmul(a, a, precision="f64", tolerance=1e-3, out_dtype=F64)  # proved
    assert not probes
    ps.matmul(a, a, precision="bf16", tolerance=1e-2)
    assert probes[0] == place.is_host


@on_gpu
def test_a_captured_product_goes_by_the_upper_estimate(place, observed, probes):
    import cupy

    a, b = normal(4096, 4096), normal(4096, 4096, seed=1)
    with cupy.cuda.Stream(non_blocking=True) as stream, ps.override(tolerance=5e-3, gpu="H100"):
        placed = place.put(a, b)
        ps.matmul(*placed)
        stream.begin_capture()
        result = ps.matmul(*placed)
        stream.end_capture().launch(stream)
        assert contract_error(result[:64], a[:64], b) < 1e-3
    assert probes == [False] and [seen.decision.expected_error <= 5e-3 for seen in observed] == [False, True]


@on(EMULATED, GPU)
def test_a_check_serves_any_m(place, observed):
    b = 100 + normal(512, 9)
    for rows, a in ((70, normal(70, 512)), (129, normal(129, 512)), (77, two_values(77, 512))):
        with ps.override("bf16"):
            assert contract_error(ps.matmul(*place.put(a, b), tolerance=8e-3), a, b) <= 8e-3
        assert (observed[-1].decision.precision == "bf16_f32") == (rows != 77)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"gpu": "H100"}, "bf16_f32"),
        ({"gpu": "RTX 4090"}, "f16_f16"),
        ({"gpu": "RTX 4090", "check": False}, "f16_f32"),
        ({"gpu": "RTX 4090", "require": "f32_accumulate"}, "bf16_f32"),
        ({"gpu": "RTX 4090", "op": "router"}, "f32_f32"),
        ({"gpu": "RTX 4090", "dtype": F64}, "f16_f16"),
        ({"gpu": "RTX 4090", "dtype": F64, "tolerance": 1e-9}, "split_f64"),
        ({"gpu": "H100", "dtype": C64}, "bf16_f32"),
        ({"gpu": "H100", "dtype": BF16}, "bf16_f32"),
    ],
)
def test_fastest_starts_from_the_typical_error(keywords, expected):
    keywords = {"tolerance": 5e-3, **keywords}
    square = ps.Spec((4096, 4096), keywords.pop("dtype", F32))
    assert ps.select(square, square, precision="fastest", **keywords).precision == expected


def test_fastest_needs_a_tolerance_and_a_bare_one_mentions_it():
    square = ps.Spec((4096, 4096), F64)
    with pytest.raises(ValueError, match="needs a tolerance"):
        ps.select(square, square, precision="fastest")
    with pytest.raises(TypeError, match="check must be True or False; got 'no'"):
        ps.select(square, square, check="no")
    decision = ps.select(square, square, tolerance=1e-3, gpu="RTX 4090")
    assert decision.precision == "f64_f64" and "fastest" in decision.reason


@pytest.mark.parametrize(
    ("directions", "error", "least", "most"),
    [(1, 0.3, 0.999, 1), (1, 1, 0, 0.03), (1, 2, 0, 0.001), (1000, 0.8, 0.999, 1), (1000, 1, 0, 0)],
)
def test_how_often_an_error_passes(directions, error, least, most):
    random = np.random.default_rng(0)

    def probe(careful, round):
        return ProbeTotals(list(error**2 * random.chisquare(directions, PROBES) / directions), 0, 1, 0, 0)

    passes = [missed_by(probe, 1, MOST_ROUNDS, False, False) is None for _ in range(4000)]
    assert least <= np.mean(passes) <= most


@on_host_and_devices
@pytest.mark.parametrize("mask", ["causal", "NaN", "a huge finite part", "bias of a prepared weight"])
def test_infinities_in_what_is_added_hide_no_error(place, mask):
    side = 512 if place.is_gpu else 24
    a, b, c = two_values(side, 2048), 100 + normal(2048, side), np.zeros((side, side), F32)
    c[np.triu_indices(side)] = np.nan if mask == "NaN" else -np.inf
    c[-1, 0] = 1e12 * (mask == "a huge finite part")
    finite, placed = np.isfinite(c), place.put(a, b, c)

    def miss(**keywords):
        result = to_host(ps.gemm(*placed, beta=1, op=UNCENTRED, tolerance=1e-2, **keywords))
        assert np.array_equal(np.isfinite(result), finite)
        exact = (wide(a) @ wide(b) + c)[finite]
        terms = np.sqrt(np.square(wide(a)).sum(0) @ np.square(wide(b)).sum(1))
        return np.linalg.norm(result[finite] - exact) / max(np.linalg.norm(exact), terms)

    with ps.override("bf16"):
        if mask == "bias of a prepared weight":
            with pytest.raises(ValueError, match="was measured at"):
                ps.linear(placed[0], ps.prepare(placed[1].T), placed[2][side // 2], tolerance=1e-2)
        elif mask == "a huge finite part":  # beside which the product's error is nothing
            assert miss(precision="bf16") < 1e-6
        else:
            assert miss() <= 1e-2 < miss(check=False)
            with ps.record(measure=True) as recording:
                assert miss(check=False) / 2 < recording.rows[0]["error"] < 3 * miss(check=False)


@on_host_and_devices
@pytest.mark.parametrize("dtype", [F16, BF16, F32, C64])
def test_ordinary_data_passes_under_a_causal_mask(place, dtype):
    a, b = normal(2, 24, 64).astype(dtype), normal(2, 64, 24, seed=1).astype(dtype)
    a[0, 3, 5] = np.nan
    c = np.triu(np.full((24, 24), -np.inf), 1).astype(dtype)
    decision = ps.select(*place.put(a, b), precision="f32")
    result = ps.gemm(*place.put(a, b, c), beta=1, precision="f32", tolerance=decision.expected_error)
    assert np.isfinite(to_host(result)).sum() == 2 * 300 - 4


@on_host_and_devices
@pytest.mark.parametrize("k", [16, 256])
@pytest.mark.parametrize("gpu", [None, "H100"])
def test_products_that_underflow_are_redone_or_refused(place, k, gpu):
    a, b = (normal(*shape) * np.float32(1e-22) for shape in ((24, k), (k, 24)))
    with pytest.raises(ValueError, match="a wider result than float32 may reach it"):
        ps.matmul(*place.put(a, b), tolerance=1e-4, gpu=gpu)
    assert contract_error(ps.matmul(*place.put(a, b), tolerance=1e-4, gpu=gpu, out_dtype=F64), a, b) <= 1e-4
    scaled = ps.gemm(*place.put(a, b), alpha=2.0**100, tolerance=1e-4, gpu=gpu)
    assert contract_error(wide(to_host(scaled)) / 2.0**100, a, b) <= 1e-4
    assert not to_host(ps.matmul(*place.put(0 * a, b), tolerance=1e-4, gpu=gpu)).any()
