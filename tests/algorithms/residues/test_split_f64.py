"""`split_f64` against sums in extended precision."""

import itertools
import json
import math
import re
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.plain.method import Gemms
from precision_select.algorithms.product import Product
from precision_select.algorithms.residues import moduli
from precision_select.algorithms.residues import planner as residue_plans
from precision_select.algorithms.residues.method import Residues
from precision_select.cli import main
from precision_select.device import compiler
from precision_select.device.plans import Gemm
from precision_select.device.views import Slot, dense_view
from precision_select.dtypes import C128, F16, F32, F64, unit_roundoff
from precision_select.precisions import Precision

from ...device.test_compilation import CUPY_ADDS
from ...support import (
    EMULATED,
    GPU,
    GPU_CLASSIC,
    HOST,
    by_method,
    everywhere,
    gemms_of,
    normal,
    on,
    on_gpu,
    on_host_and_devices,
    plan_of,
    slow,
    to_host,
    wide,
)
from ..plain.test_layouts import random_case


def exact_product(a, b):
    """Each value is cut into pieces whose products FP64 holds exactly, and those are summed without rounding."""
    if a.dtype.kind == "c":
        parts = (np.hstack([a.real, sign * a.imag]) for sign in (-1, 1))
        re, im = map(exact_product, parts, (np.vstack([b.real, b.imag]), np.vstack([b.imag, b.real])))
        return re + 1j * im

    def halves(x):
        mantissa, exponent = np.frexp(x)
        high = np.ldexp(np.rint(np.ldexp(mantissa, 26)), exponent - 26)
        return high, x - high

    left, right = halves(a), halves(b.T)
    sums = [
        math.fsum(np.concatenate([x[i] * y[j] for x in left for y in right]).tolist())
        for i, j in itertools.product(range(len(a)), range(b.shape[1]))
    ]
    return np.reshape(sums, (len(a), -1))


def measure(result, a, b, exact):
    uncancelled = np.sqrt(np.sum((abs(a) ** 2).sum(0) * (abs(b) ** 2).sum(1)))
    return np.linalg.norm(to_host(result) - exact) / max(np.linalg.norm(exact), uncancelled)


def split(place, a, b, **keywords):
    return to_host(ps.matmul(*place.put(a, b), precision="split_f64", **keywords))


def standardised(rows):
    return (rows - rows.mean(1, keepdims=True)) / 1.7


def operands(kind, m, n, k, dtype="d"):
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype, seed=1)
    units = 2.0 ** np.random.default_rng(0).integers(-30, 31, k)
    return {
        "normal": lambda: (a, b),
        "positive": lambda: (abs(a).astype(dtype), abs(b).astype(dtype)),
        "spread": lambda: (a * np.exp(4 * normal(m, k, seed=2)), b * np.exp(4 * normal(k, n, seed=3))),
        "mixed units": lambda: (a * units, b / units[:, None]),
        "repeated": lambda: (np.full_like(a, 0.1), np.full_like(b, 1 / 3)),
        "two values": lambda: (standardised(np.where(a.real > 0.8, 3.7, -1).astype(dtype)), b + 100),
        "a large mean": lambda: (a - a.mean(1, keepdims=True), b + 1e6),
        "diagonal": lambda: (np.eye(m, k, dtype=dtype) * units, b),
    }[kind]()


KINDS = ["normal", "positive", "spread", "mixed units", "repeated", "two values", "a large mean", "diagonal"]


@on_host_and_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "dtype"), [(1, "d"), (300, "d"), *slow((4096, "d"), (1000, "D"))])
def test_it_has_fp64s_error(place, kind, k, dtype):
    a, b = operands(kind, 9, 7, k, dtype)
    exact = exact_product(a, b)
    for orders in ("CC", "FF"):
        result = split(place, *map(np.asarray, (a, b), (dtype, dtype), orders))
        assert np.array_equal(result, exact) or measure(result, a, b, exact) < 1e-15


@on(HOST, GPU)
@pytest.mark.parametrize("kind", KINDS[:6])
def test_a_long_k(place, kind):
    a, b = operands(kind, 3, 2, 300_000)
    assert measure(split(place, a, b), a, b, exact_product(a, b)) < 1e-15


@pytest.mark.xdist_group("large")
@on(GPU, GPU_CLASSIC)
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(9001, 5003, 8192, "d"), (2500, 1000, 20_000, "D")])
def test_a_product_in_bands_tiles_and_pieces(place, m, n, k, dtype):
    import cupy

    from ..plain.test_large import allocations

    random = cupy.random.default_rng(0)
    a, b = (random.standard_normal((*shape, 2)).view("D")[..., 0] for shape in ((m, k), (k, n)))
    a, b = (a, b) if dtype == "D" else (a.real, b.real.copy())
    with allocations(cupy) as sizes:
        result = ps.matmul(a, b, precision="split_f64")
    # The result has a few spare rows, and a first call also tests INT8 on a small product.
    assert max(sizes) <= 2**31 and sum(sizes) - max(sizes) - result.nbytes <= 2**20
    assert float(abs(result - a @ b).max()) < 1e-14 * k  # native FP64's own error
    left, right = a[-4:].get(), b[:, -4:].get()
    assert measure(result[-4:, -4:], left, right, exact_product(left, right)) < 1e-15


@everywhere
def test_small_integers_are_exact(place):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("d") for shape in ((20, 500), (500, 30)))
    assert np.array_equal(split(place, a, b), a @ b) and np.array_equal(
        split(place, a * 1j, b + 1j), (a * 1j) @ (b + 1j)
    )


@on_host_and_devices
@pytest.mark.parametrize("count", moduli.COUNTS)
def test_each_count_of_moduli_at_the_largest_sums(place, count):
    """Parallel lines reach the bound that the scales are chosen by."""
    a = normal(40, dtype="d") * 2 ** np.linspace(0, 1, 24)[:, None] * np.resize([1, -1], (24, 1))
    named = ps.select(a, a.T, precision="split_f64")
    decision = ps.select(a, a.T, precision=by_method(named.precision, count))
    result = ps.matmul(*place.put(a, a.T), precision=decision)
    assert measure(result, a, a.T, exact_product(a, a.T)) < decision.expected_error
    assert (
        f"{count} moduli" in decision.reason
        and math.gcd(math.prod(moduli.MODULI[: count - 1]), moduli.MODULI[count - 1]) == 1
    )


@on_host_and_devices
def test_any_magnitude_row_by_row(place):
    a, b = normal(7, 64, dtype="d"), normal(64, 5, dtype="d")
    rows, units = np.array([[-900], [-500], [-30], [0], [30], [500], [900]]), np.resize([-990, 0, 990, 500], 64)
    exact = exact_product(a, b)
    for left, right, undone in (
        (np.ldexp(a, rows), np.ldexp(b, -90), 90 - rows),
        (np.ldexp(a, units), np.ldexp(b, -units[:, None]), 0),
        (np.ldexp(a, 995), np.ldexp(b, -995), 0),
    ):
        missed = np.ldexp(split(place, left, right), undone) - exact
        assert (np.linalg.norm(missed, axis=1) / np.linalg.norm(exact, axis=1)).max() < 2e-15
    tiny, huge = np.full((1, 4), 3 * 5e-324), np.full((4, 1), 2.0**1023)
    assert split(place, tiny, huge)[0, 0] == Fraction(12, 2**51) and split(place, tiny, tiny.T)[0, 0] == 0
    assert split(place, huge.T, huge)[0, 0] == np.inf


@on_host_and_devices
def test_a_line_that_meets_only_zeros_sets_no_scale(place):
    a, b = operands("normal", 5, 6, 40)
    a[:, 3], b[3], a[:, 7], b[7] = 0, 1e300, 1e300, 0
    assert np.linalg.norm(split(place, a, b) - exact_product(a, b)) < 1e-14


@on_host_and_devices
@pytest.mark.parametrize("order", "CF")
def test_it_is_not_finite_just_where_numpy_is_not(place, order, monkeypatch):
    monkeypatch.setattr(residue_plans, "piece_length", lambda columns: 512)
    a, b = (np.asarray(x, order=order) for x in operands("normal", 6, 5, 900))
    a[0, 3], a[1, 600], a[2, 10], a[2, 800], b[700, 4], b[3, 0] = np.inf, np.nan, np.inf, -np.inf, -np.inf, 0
    with np.errstate(all="ignore"):
        expected = (a[:, :, None] * b).sum(1)
        assert np.allclose(split(place, a, b), expected, rtol=0, atol=1e-12, equal_nan=True)
        assert np.array_equal(np.isfinite(split(place, a, b * (1 + 1j))), np.isfinite(expected))


@on(EMULATED, GPU)
@pytest.mark.parametrize("dtype", [F32, F64, C128])
@pytest.mark.parametrize("order", "CF")
def test_infinities_of_either_sign_all_over_a_batch(place, dtype, order):
    random = np.random.default_rng(0)

    def spoiled(*shape):
        values = random.choice([0, 1, -2, np.inf, -np.inf, np.nan], (*shape, 2), p=[0.1, 0.5, 0.3975, 1e-3, 1e-3, 5e-4])
        return np.asarray(values.view(C128)[..., 0] if dtype == C128 else values[..., 0].astype(dtype), order=order)

    a, b = spoiled(2, 70, 150), spoiled(2, 150, 260)
    result = to_host(ps.matmul(*place.put(a, b), precision="split_f64"))
    with np.errstate(all="ignore"):

        def product(x, y):
            return np.einsum("bik,bkj->bij", x, y)

        assert np.array_equal(
            result.real, product(a.real, b.real) - (product(a.imag, b.imag) if dtype == C128 else 0), True
        )
        assert dtype != C128 or np.array_equal(result.imag, product(a.real, b.imag) + product(a.imag, b.real), True)
    assert all(kind(result.real).mean() > 0.01 for kind in (np.isnan, np.isposinf, np.isneginf, np.isfinite))


@on(EMULATED, GPU)
@pytest.mark.slow
def test_random_layouts_in_little_memory(place, monkeypatch):
    sizes = {"MOST_BYTES": 300_000, "_LEFT_BYTES": 20_000, "_RESULT_BYTES": 8192, "_SURVEY_BYTES": 2000, "_TILE": 16}
    for name, value in sizes.items():
        monkeypatch.setattr(residue_plans, name, value)
    monkeypatch.setattr(residue_plans, "piece_length", lambda columns: 32)
    for seed in range(25):
        a, b, c, out, alpha, beta, _, dtype = random_case(seed, [1, 5, 37, 70])
        exact = alpha * (wide(a) @ wide(b)) + (0 if c is None else beta * wide(c))
        *placed, out = place.put(a, b, c, out)
        result = ps.gemm(*placed, alpha=alpha, beta=beta, out=out, out_dtype=dtype, precision="split_f64")
        assert np.allclose(wide(result), exact, rtol=2 * unit_roundoff(dtype), atol=1e-13 + 1e-7 * (dtype == F16)), seed


@pytest.mark.parametrize("dtypes", [(F64, F64), (F64, F32), (C128, C128)])
@pytest.mark.parametrize(
    "shape",
    [
        (8192,) * 3,
        (40_000,) * 3,
        (10**7, 8, 64),
        (8, 10**7, 64),
        (300, 300, 10**6),
        (10**5, 10**5, 3),
        (7, 4000, 4000, 4000),
        (10**6, 4, 4, 4),
    ],
)
@pytest.mark.slow
def test_extra_memory_is_at_most_2_gib(shape, dtypes):
    *batch, m, n, k = shape
    a, b = (dense_view(slot, dtypes[0], (*batch, *size)) for slot, size in ((Slot.A, (m, k)), (Slot.B, (k, n))))
    plan = plan_of(Residues(Precision.SPLIT_F64, 16), Product(a, b, dense_view(Slot.OUT, dtypes[1], (*batch, m, n))))
    assert plan.scratch_bytes + 33 * 2**20 <= 2**31
    assert sum(
        g.shape.batch * g.shape.d.rows * g.shape.d.columns * g.shape.k for g in plan.steps if isinstance(g, Gemm)
    ) >= 16 * math.prod(shape)


def fp64_instructions(kernel):
    """In its machine code for an RTX 4090."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    found = [*filter(None, [shutil.which("nvdisasm")]), *Path(nvrtc.__file__).parents[2].glob("*/*/bin/nvdisasm")]
    if not found:
        pytest.skip("nvdisasm is not installed")
    options = [option.encode() for option in (*compiler.OPTIONS, *CUPY_ADDS, "-arch=sm_89")]
    _, program = nvrtc.nvrtcCreateProgram(compiler.source_of(kernel).encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetCUBIN(program, binary := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    Path("kernel.cubin").write_bytes(binary)
    code = subprocess.run([found[0], "-c", "kernel.cubin"], capture_output=True, text=True, check=True).stdout
    assert "EXIT" in code
    return len(re.findall(r"\b(?:D(?:ADD|MUL|FMA|SETP|MNMX)\b|(?:I2F|F2I|F2F|FRND|MUFU)\S*\.F64)", code))


@pytest.mark.parametrize("count", [4, 16])
@pytest.mark.slow
def test_fp64_operations_in_the_machine_code(count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = plan_of(Residues(Precision.SPLIT_F64, count), Product(*[dense_view(Slot.A, F64, (1024, 1024))] * 3))
    kernels = {step.kernel for step in plan.steps if not isinstance(step, Gemm) and step.kernel.entry != "mend_lines"}
    counts = {(kernel.entry, fp64_instructions(kernel)) for kernel in kernels}
    # A thread rebuilds four elements: a conversion and two multiplications each.
    assert {found for found in counts if found[1]} == {("rebuild_sums", 12)}


@pytest.mark.slow
def test_a_certificate_adds_one_int8_product_and_no_fp64_operation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    product, method = (
        Product(*[dense_view(Slot.A, F64, (8192, 8192))] * 3),
        Residues(Precision.SPLIT_F64, 15, certified=True),
    )
    steps = plan_of(method, product).steps
    gemms = [step.shape for step in steps if isinstance(step, Gemm)]
    assert sum(x.batch * x.d.rows * x.d.columns * x.k for x in gemms) == 16 * 8192**3
    # These two have work only for infinities, and for tiles that the certificate doubts.
    kernels = {x.kernel for x in steps if hasattr(x, "kernel") and x.kernel.entry not in ("mend_lines", "redo_tiles")}
    counts = {(kernel.entry, fp64_instructions(kernel)) for kernel in kernels}
    assert {found for found in counts if found[1]} == {("rebuild_sums", 12)}


def spec(side, dtype="f64"):
    return [ps.Spec((side, side), dtype)] * 2


def fastest(operands, tolerance, gpu, **keywords):
    return ps.select(*operands, precision="fastest", tolerance=tolerance, gpu=gpu, **keywords)


def test_the_ladder_and_where_native_fp64_wins():
    assert fastest(spec(2048), 1e-13, "RTX 4090").precision == "split_f64"
    assert fastest(spec(1024), 1e-13, "H100").precision == fastest(spec(16), 1e-13, "RTX 4090").precision == "f64_f64"
    assert fastest(spec(8192), 1e-13, "H100").precision == "split_f64"
    for dtype in ("f64", "c128"):
        rungs = [fastest(spec(8192, dtype), 10.0**-digits, "RTX 4090") for digits in range(2, 16)]
        assert rungs[0].precision == rungs[1].precision == "f16_f16"
        counts = [rung._method.moduli for rung in rungs[5:] if rung.precision == "split_f64"]
        assert len(counts) == 9 and counts == sorted(counts) and len(set(counts)) >= 8


def test_it_runs_only_when_named_or_under_fastest():
    large = spec(8192)
    assert ps.select(*large, tolerance=1e-9, gpu="RTX 4090").precision == "f64_f64"
    assert ps.select(*spec(8192, "f32"), tolerance=2e-7, gpu="RTX 4090").precision == "f64_f64"
    assert fastest(large, 1e-9, "RTX 4090", require="f64").precision == "f64_f64"
    assert fastest(large, 1e-3, "RTX 4090", require="f32")._method.moduli == 8
    with pytest.raises(ValueError, match="precision must be f64_f64"):
        ps.select(*large, precision="split_f64", require="f64")
    with ps.override("split_f64", gpu="RTX 4090"):
        named = ps.select(*large)
        assert (named.precision, named.source, named._method.moduli) == ("split_f64", "context", 15)
        assert ps.select(*large, tolerance=1e-8)._method.moduli < 12
    with ps.override(require="f64"), pytest.warns(UserWarning, match="lifted"):
        assert ps.select(*large, precision=named)._method == Gemms(Precision.F64_F64)


@on_host_and_devices
@pytest.mark.parametrize("scale", [1, 1e-100, 1e100])
@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.slow
def test_a_tolerance_holds_on_every_rung(place, slow_card, observed, scale, dtype):
    two_values = np.where(normal(24, 700) > 0.8, 3.7, -1.0).astype(dtype)
    a, b = two_values - two_values.mean(1, keepdims=True), 100 + normal(700, 20, dtype=dtype)
    exact = exact_product(a, b)
    for tolerance in (1e-2, 1e-4, 1e-6, 1e-9, 1e-12):
        result = ps.matmul(*place.put(a * scale, b * scale), precision="fastest", tolerance=tolerance, gpu=slow_card)
        assert measure(to_host(result) / scale**2, a, b, exact) < tolerance
    assert observed[-1].decision.precision == "split_f64"


@on(EMULATED, GPU)
def test_the_host_imitates_it(place, observed):
    for kind in ("normal", "spread", "mixed units"):
        a, b = operands(kind, 16, 16, 700)
        there, here = (ps.matmul(*pair, precision="split_f64", tolerance=1e-5) for pair in (place.put(a, b), (a, b)))
        errors = [measure(x, a, b, a @ b) for x in (there, here)]
        assert 1e-13 < errors[0] < 1e-5 and 0.7 < errors[1] / errors[0] < 1.4
    assert {gemm.shape.input_dtype.name for gemm in gemms_of(observed)} == {"int8"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients(device, dtype, observed):
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(2, 3, 3, dtype=getattr(torch, dtype), device=device, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: ps.matmul(a, b, precision="split_f64"), (a, b))
    assert {seen.decision.precision for seen in observed} == {"split_f64"}


@on_gpu
def test_a_captured_graph_balances_the_data_of_each_replay(place):
    import cupy

    a, b = place.put(*operands("normal", 40, 24, 300))
    with cupy.cuda.Stream() as stream:
        out = ps.matmul(a, b, precision="split_f64")
        stream.begin_capture()
        ps.matmul(a, b, out, precision="split_f64")
        graph = stream.end_capture()
        for kind in ("mixed units", "positive"):
            left, right = operands(kind, 40, 24, 300)
            a.set(left), b.set(right), graph.launch(stream), stream.synchronize()
            assert measure(out, left, right, exact_product(left, right)) < 1e-15


def test_compare_shows_the_ladder_for_float64_files(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = [str(tmp_path / name) for name in ("a.npy", "b.npy")]
    list(map(np.save, files, operands("normal", 16, 16, 256)))
    assert main(["compare", *files, "--json", "--plot", str(tmp_path / "errors.svg")]) == 0
    data = json.loads(capsys.readouterr().out)
    errors = [row["error"] for row in data["ladder"]]
    assert [row["precision"] for row in data["precisions"]] == list(ps.Precision) and len(errors) == 5
    assert (
        all(coarse > 50 * fine for coarse, fine in itertools.pairwise(errors)) and errors[0] > 1e-6 > 1e-13 > errors[-1]
    )
    assert "9 moduli" in (tmp_path / "errors.svg").read_text()
    assert main(["compare", *files]) == 0 and "split_f64, 9 moduli" in capsys.readouterr().out
