"""The registry keeps what is in use, and no more than its budget."""

import tracemalloc

import pytest

import precision_select as ps
from precision_select import caches
from precision_select.device.resources import Function

from .emulator import memory


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(caches, "GENERATION_BYTES", budget := 2**20)
    return budget


def test_what_is_in_use_stays_and_the_rest_goes(small_budget):
    made = []
    remembered = caches.cached(small_budget // 10)(lambda x: made.append(x))
    for other in range(100):
        assert remembered("in use") is remembered(other) is None
    remembered(0), remembered(99)
    assert made == ["in use", *range(100), 0]
    caches.clear()
    remembered("in use")
    assert made[-1] == "in use"


def test_a_copy_has_both_generations_and_keeps_them(small_budget):
    cache = caches.Cache(small_budget // 3)
    for key in range(5):
        cache[key] = str(key)
    copy = cache.copy()
    caches.clear()
    assert [copy[key] for key in range(6)] == [*"01234", None] and not cache and cache[4] is None


def unallocated(*shape, dtype="f"):
    """The emulator's array, with a shape but no room for it."""
    array = memory.ndarray((1,) * len(shape), dtype)
    strides = tuple(array.dtype.itemsize * stride for stride in ps.specs.dense_strides(shape, 1))
    vars(array).update(shape=shape, strides=strides)
    return array


def caught(a, b, rules):
    with ps.accelerate(), ps.override(rules), ps.runtime.recording.observers.observing(id):
        a @ b


def passed_on_by_pytorch(size):
    import torch

    with ps.accelerate(), ps.override("auto"):  # with no override, it would not even be looked up
        torch.ones(1, 1).expand(2, size) @ torch.ones(1, 1).expand(size, 2)


NEW_SHAPES = {
    "M": lambda i: ps.matmul(unallocated(i, 64), unallocated(64, 64), precision="f16"),
    "N and K": lambda i: ps.matmul(unallocated(99, i), unallocated(i, i), precision="f16"),
    "few rows": lambda i: ps.matmul(unallocated(9, i), unallocated(i, 64), precision="bf16"),
    "residues": lambda i: ps.matmul(
        unallocated(99, i, dtype="d"), unallocated(i, 64, dtype="d"), precision="split_f64"
    ),
    "many GEMMs": lambda i: ps.matmul(unallocated(40, 1, 8, i), unallocated(1, 40, i, 8), precision="f32"),
    "caught": lambda i: caught(unallocated(99, i), unallocated(i, 64), "bf16"),
    "specs": lambda i: ps.select(ps.Spec((i, i), "f32"), ps.Spec((i, 8), "f32"), op=f"layer{i}"),
    "passed on": passed_on_by_pytorch,
}


@pytest.mark.parametrize("kind", NEW_SHAPES)
@pytest.mark.slow
def test_endless_shapes_leave_two_generations_at_most(emulate, small_budget, plans_do_not_run, monkeypatch, kind):
    if kind == "passed on":
        pytest.importorskip("torch")
    else:
        emulate()
    monkeypatch.setattr("precision_select.arrays.cupy_arrays.CupyLibrary.allocator", lambda *_: lambda: unallocated(1))
    monkeypatch.setattr("precision_select.device.resources.DeviceResources.function", lambda *_: Function(1))
    NEW_SHAPES[kind](99)
    ages, held = [], []
    caches.Cache(0, lambda: ages.append(1))
    caches.clear()
    tracemalloc.start()
    try:
        for size in range(100, 10_000):
            NEW_SHAPES[kind](size)
            held.append(tracemalloc.get_traced_memory()[0])
            if len(ages) > 5:
                break
    finally:
        tracemalloc.stop()
    # The sizes that the caches are told are estimates. With this much room, 64 MiB a generation stay under 200.
    assert len(ages) > 5 and max(held) < 2.7 * small_budget
