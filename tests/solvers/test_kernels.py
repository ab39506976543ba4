"""The kernels that work on parts of a matrix in place."""

import itertools

import numpy as np
import pytest

from precision_select.arrays import cupy_library
from precision_select.solvers.launches import copying, elimination, run_kernel, substituted_side, substitution

from ..support import layouts, normal, on_devices, to_host
from .matrices import kernel, orthogonal, roundings, units, wider, with_junk


@on_devices
@pytest.mark.parametrize(
    ("source", "target", "is_lower"),
    [("f", "f", True), ("d", "f", False), ("d", "d", True), ("D", "F", False), ("D", "D", True)],
)
def test_a_copy_between_any_layouts(place, source, target, is_lower):
    values = normal(*(131, 131) if is_lower else (131, 70), dtype=source)
    sources = layouts(with_junk(values, True) if is_lower else values)
    for name, order in (("unaligned", "F"), ("columns", "C"), ("columns", "F"), ("stepped", "C")):
        whole = np.full(np.add(values.shape, 3), 7, target, order)
        a, whole_there, out = place.put(sources[name], whole, whole[1:-2, 2:-1])
        run_kernel(copying, cupy_library(), a, out, is_lower)
        whole[1:-2, 2:-1] = np.tril(values) if is_lower else values
        assert np.array_equal(to_host(whole_there), whole)


@on_devices
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("is_lower", [True, False])
def test_substitution_solves_each_equation_to_its_own_terms(place, is_lower, dtype):
    sides = 1, 45, substituted_side(np.dtype(dtype))
    for n, (of_a, of_x) in itertools.product(sides, ("CF", "FC")):
        a = (np.linalg.cholesky(kernel(n, 1e-5)) * units(n, 5)[:, None]).astype(dtype)
        a, whole = a if is_lower else a.T, np.asarray(normal(n + 2, 39, dtype=dtype), order=of_x)
        given, whole_there, x = place.put(with_junk(a, is_lower).copy(of_a), whole, whole[1:-1, 1:-1])
        run_kernel(substitution, cupy_library(), given, x, is_lower)
        x = wider(to_host(x))
        assert (abs(a @ x - whole[1:-1, 1:-1]) <= roundings(12, dtype) * (abs(a) @ abs(x))).all()
        whole[1:-1, 1:-1] = x
        assert np.array_equal(to_host(whole_there), whole)


@on_devices
@pytest.mark.parametrize("n", [1, 32, 45, 100])
def test_the_pivots_of_the_elimination_have_the_signs_opposite_to_lapacks(place, n):
    q = orthogonal(2 * n + 3, n) * np.sign(normal(n))
    top, pivots = place.put(q[:n].astype("f"), np.zeros((n, 1), "f"))
    run_kernel(elimination, cupy_library(), top, pivots)
    assert np.array_equal(-np.sign(to_host(pivots)[:, 0]), np.sign(np.linalg.qr(q, "r").diagonal()))
