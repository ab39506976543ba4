"""An array times its own transpose."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.passes import symmetry
from precision_select.algorithms.residues import planner as residue_plans
from precision_select.device.launches import Launch
from precision_select.dtypes import BF16

from ...support import (
    by_method,
    error,
    gemms_of,
    limit,
    name_of,
    normal,
    on_devices,
    on_gpu,
    on_host_and_devices,
    slow,
    to_host,
    wide,
)
from ..split.forms import GEFORCE, USUAL

SPLITS = [USUAL, GEFORCE]
CERTIFIED = by_method("split_f64", 15, certified=True)
converting = pytest.mark.parametrize(
    "precision", ["bf16_f32", "f16_f16", *SPLITS, CERTIFIED, *slow("f16_f32", "split_f32", "split_f64")], ids=name_of
)


@pytest.fixture(autouse=True)
def small_triangles(monkeypatch):
    for name, value in {"_LEAST_SIDE": 32, "_LEAST_BLOCK": 16, "_LEAST_K_FOR_ADDENDS": 32}.items():
        monkeypatch.setattr(symmetry, name, value)
    monkeypatch.setattr(residue_plans, "_TILE", 32)
    monkeypatch.setattr(residue_plans, "_NARROWEST_TRIANGLE_TILE", 32)


def allowed(precision, dtype=np.float32):
    return limit(getattr(precision, "precision", precision), dtype)


@on_host_and_devices
@converting
@pytest.mark.parametrize("is_transposed", [False, *slow(True)])
@pytest.mark.parametrize("dtype", [np.float32, *slow(np.complex64)])
def test_the_result_is_exactly_symmetric(place, precision, is_transposed, dtype):
    x = normal(40, 75, dtype=dtype).T if is_transposed else normal(75, 40, dtype=dtype)
    x[::2] += 3
    placed = place.put(x)
    found = to_host(ps.matmul(placed, placed.T, precision=precision))
    assert np.array_equal(found, found.T) and error(found, wide(x) @ wide(x).T) < allowed(precision)


@on_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "split_f64"], ids=name_of)
def test_it_is_converted_once_and_about_half_is_computed(place, precision, observed):
    def work(a, b):
        ps.matmul(a, b, precision=precision)
        names = [step.kernel.entry for step in observed[-1].plan.steps if isinstance(step, Launch)]
        terms = (x.shape.batch * x.shape.d.rows * x.shape.d.columns * x.shape.k for x in gemms_of(observed[-1:]))
        return sum(name in ("convert_rows", "take_residues") for name in names), sum(terms)

    x, y = place.put(normal(160, 32), normal(160, 32, seed=1))
    (conversions, terms), (_, all_terms) = work(x, x.T), work(x, y.T)
    assert conversions == 1 and terms < 0.7 * all_terms


@on_devices
def test_short_sums_split_it_once(place, observed):
    x, y = place.put(normal(160, 32), normal(160, 32, seed=1))
    for other in (x, y):
        ps.matmul(x, other.T, precision=USUAL)
    splits = (seen.plan.steps[0] for seen in observed)
    assert [split.settings[split.kernel.settings.index("b_blocks")] > 0 for split in splits] == [False, True]


@on_host_and_devices
@converting
@pytest.mark.parametrize("k", [40, *slow(20)])
def test_what_is_added_need_not_be_symmetric(place, precision, k):
    x, c = normal(50, k) + 3, 100 * normal(50, 50).T
    placed, out = place.put(x, c)
    ps.gemm(placed, placed.T, out, alpha=-1, out=out, precision=precision)
    assert error(out, c - wide(x) @ wide(x).T, axis=-1) < allowed(precision)


@on_devices
@pytest.mark.slow
@converting
def test_batches_alpha_and_other_results(place, precision):
    x = normal(2, 35, 24) + 3
    placed, out = place.put(x, np.zeros((2, 35, 35), BF16).mT)
    for found in (ps.gemm(placed, placed.transpose(0, 2, 1), alpha=2, precision=precision, out=y) for y in (None, out)):
        found = to_host(found)
        assert np.array_equal(found, found.mT) and error(found, 2 * wide(x) @ wide(x).mT) < allowed(
            precision, found.dtype
        )


@on_host_and_devices
def test_other_views_of_one_array_are_not_mistaken(place):
    x = normal(40, 40)
    placed = place.put(x)
    for view in (lambda x: x, lambda x: x[:24].T, lambda x: x[::2].T):
        assert error(ps.matmul(placed, view(placed), precision="bf16"), wide(x) @ wide(view(x))) < limit("bf16_f32")
    assert error(ps.matmul(placed, place.put(x + 1).T, precision="bf16"), wide(x) @ wide(x + 1).T) < limit("bf16_f32")


@on_gpu
@pytest.mark.parametrize("precision", ["accurate", *SPLITS], ids=name_of)
def test_a_kernel_matrix_can_be_factored(place, precision):
    points = np.random.default_rng(0).random((4096, 8), np.float32)
    placed, squares = place.put(points), np.square(wide(points)).sum(1)
    distances = squares[:, None] + squares - 2 * wide(ps.matmul(placed, placed.T, precision=precision))
    assert np.isfinite(np.linalg.cholesky(np.exp(-distances / 2) + 1e-3 * np.eye(4096))).all()


@on_gpu
@converting
@pytest.mark.parametrize(("n", "k"), [(4103, 2100), (9000, 17000)])
def test_large_ones(place, precision, n, k, monkeypatch):
    import cupy

    monkeypatch.undo()
    x = cupy.random.default_rng(0).standard_normal((n, k), dtype="f") + 1
    found, exact = ps.matmul(x, x.T, precision=precision), x.astype("d") @ x.astype("d").T
    errors = cupy.linalg.norm(found - exact, axis=1) / cupy.linalg.norm(exact, axis=1)
    assert (found == found.T).all() and errors.max() < 2 * allowed(precision)
