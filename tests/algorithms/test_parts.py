"""A product whose temporaries would be too large is worked through in parts."""

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms import parts, registry
from precision_select.algorithms.product import Product
from precision_select.algorithms.split.method import ShortSums
from precision_select.device.backends import BACKENDS
from precision_select.device.bound_plans import rounded_scratch
from precision_select.device.resources import resources_of
from precision_select.device.views import Slot, dense_view
from precision_select.dtypes import C64, F32, F64

from ..support import UNCENTRED, error, limit, normal, on_devices, slow, to_host, wide

ROOM = 24_000


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(registry, "MOST_SCRATCH_BYTES", ROOM)
    monkeypatch.setattr(parts, "_UNIT", 16)
    monkeypatch.setattr(parts, "_SUMS_BYTES", ROOM // 3)


@on_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "split_tf32", *slow("f16_f16", "split_f32")])
@pytest.mark.parametrize("shape", [(1, 200, 24, 64), (1, 24, 200, 64), (9, 24, 24, 64), (1, 8, 8, 1200)])
def test_parts_give_the_whole_result(place, little_room, observed, precision, shape):
    batch, m, n, k = shape
    a, b, c = normal(batch, m, k), normal(batch, k, n, seed=1), normal(batch, m, n, seed=2)
    left, right, out = place.put(a, b, c)
    ps.gemm(left, right, out, alpha=0.5, beta=-3, out=out, op=UNCENTRED, precision=precision)
    assert error(out, 0.5 * wide(a) @ wide(b) - 3 * c, axis=-1) < 2 * limit(precision)
    assert observed[-1].plan.scratch_bytes <= ROOM


@on_devices
def test_parts_of_k_are_added_in_fp64_where_that_is_the_accumulator(place, little_room, observed, monkeypatch):
    monkeypatch.setattr(registry, "MOST_SCRATCH_BYTES_IN_FP64", ROOM)
    a, b = normal(8, 1200), normal(1200, 8)
    result = to_host(ps.matmul(*place.put(a, b), precision="f64_f64"))
    assert np.array_equal(result, (wide(a) @ wide(b)).astype(F32)) and len(observed[-1].plan.steps) > 12


@on_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "split_tf32"])
def test_parts_read_an_overwritten_operand_from_one_copy(place, little_room, observed, precision):
    a, b = normal(200, 64), normal(64, 64)
    left, right = place.put(a, b)
    ps.matmul(left[::-1], right, out=left, op=UNCENTRED, precision=precision)
    assert error(left, wide(a[::-1]) @ wide(b), axis=-1) < 2 * limit(precision)
    assert observed[-1].plan.scratch_bytes <= ROOM + a.nbytes and len(observed[-1].plan.steps) > 6


@on_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "split_tf32"])
def test_parts_of_a_symmetric_result(place, little_room, observed, precision):
    placed = place.put(x := normal(200, 64))
    found = to_host(ps.matmul(placed, placed.T, op=UNCENTRED, precision=precision))
    assert np.array_equal(found, found.T) and error(found, wide(x) @ wide(x).T) < limit(precision)
    assert observed[-1].plan.scratch_bytes <= ROOM


@pytest.mark.parametrize("precision", [x for x in ps.Precision if x != "f8_f32"])
@pytest.mark.parametrize("dtype", [F32, C64, F64])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 16384, 2048, 16384),
        (1, 40_000, 40_000, 4096),
        (1, 768, 768, 4_000_000),
        (1, 10**7, 96, 96),
        (4096, 512, 512, 512),
    ],
)
def test_temporaries_take_at_most_512_mib_or_2_gib(emulate, precision, dtype, shape):
    emulate()
    batch, m, n, k = shape
    sizes = {Slot.A: (m, k), Slot.B: (k, n), Slot.OUT: (m, n)}
    product = Product(*(dense_view(slot, dtype, (batch, *size)) for slot, size in sizes.items()), may_centre=True)
    method = registry.stored_method(precision)
    backend = BACKENDS["auto"][not isinstance(method, ShortSums)]
    plan = registry.plan_on(backend, method, product.simplified(), resources_of(0), False)
    assert rounded_scratch(plan.scratch_bytes + 2**25) <= (2**31 if dtype == F64 or "f64" in precision else 2**29)


def test_scratch_memory_comes_in_a_few_sizes():
    sizes = range(2**25, 2**29, 2**20 + 8)
    assert len(set(map(rounded_scratch, sizes))) == 9 and all(x <= rounded_scratch(x) < 1.5 * x for x in sizes)
