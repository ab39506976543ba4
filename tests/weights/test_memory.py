"""A weight is never expanded whole, and its temporaries belong to the caller's stream and graph."""

import tracemalloc

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.host import lines
from precision_select.algorithms.passes import unpacking
from precision_select.dtypes import F16, F32
from precision_select.weights.encoding import Encoding

from ..support import HOST, error, limit, normal, on, on_devices, on_gpu, random_weight, to_host, wide

KINDS = ["q4_0", "f16_f16", "bf16_f32", "split_f32"]


def weight_of(place, kind, n, k):
    """A weight, and the values that it holds."""
    if kind == "q4_0":
        return random_weight(place, kind, n, k)
    dense = place.put(normal(n, k) * np.logspace(-1, 1, n, dtype=F32)[:, None])
    weight = ps.Weight(dense.astype(F16), (n, k), Encoding(F16)) if kind == "f16" else ps.prepare(dense, precision=kind)
    return weight, wide(weight.dequantize())


def uses(place, weight, values):
    """The operands of a product with the weight in each place and direction, and its exact result."""
    n, k = weight.shape
    small, of_small = random_weight(place, "q8_0", 8, k)
    x, y = normal(k, 3), normal(3, n)
    yield weight, place.put(x), values @ x
    yield place.put(y), weight, y @ values
    yield weight.T, place.put(y.T), values.T @ y.T
    yield weight, small.T, values @ of_small.T


@on_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tolerance", [None, 0.2])
def test_a_device_holds_only_a_tile_of_values(place, observed, monkeypatch, kind, tolerance):
    monkeypatch.setattr(unpacking, "MAX_DEQUANTIZED_BYTES", room := 2**16)
    precision = "f16_f16" if kind == "q4_0" else kind
    for a, b, exact in uses(place, *weight_of(place, kind, 250, 288)):
        assert error(ps.matmul(a, b, precision=precision, tolerance=tolerance), exact) < limit(precision)
        assert observed[-1].plan.scratch_bytes < 1.3 * room


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on(HOST)
@pytest.mark.parametrize("kind", [*KINDS, "f16"])
@pytest.mark.parametrize("tolerance", [None, 0.2])
def test_the_host_holds_only_a_slab_of_values(place, monkeypatch, kind, tolerance):
    monkeypatch.setattr(lines, "SLAB_BYTES", 2**16)
    precision = "f16_f32" if kind in ("q4_0", "f16") else kind
    for a, b, exact in uses(place, *weight_of(place, kind, 1000, 1024)):
        result, peak = peak_bytes(
            lambda a=a, b=b: ps.matmul(a, b, precision=precision, tolerance=tolerance, out_dtype=F32)
        )
        assert error(result, exact) < limit(precision) and peak < 1000 * 1024 * F32.itemsize / 2


@pytest.mark.parametrize("shape", [(500, 1, 1), (1, 500, 1), (1, 1, 500)])
@pytest.mark.parametrize("precision", [None, "f16_f32"])
def test_the_host_does_not_expand_what_is_broadcast(monkeypatch, shape, precision):
    monkeypatch.setattr(lines, "SLAB_BYTES", 2**16)
    own = [1 if repeats > 1 else size for repeats, size in zip(shape, (40, 64, 512), strict=True)]
    a = np.broadcast_to(normal(*own, dtype=F16), [size * repeats for size, repeats in zip(own, shape, strict=True)])
    b = normal(a.shape[-1], 2)
    result, peak = peak_bytes(lambda: ps.matmul(a, b, precision=precision))
    assert error(result, wide(a) @ wide(b)) < limit("f16_f32") and peak < a.size * F32.itemsize / 2


def test_deciding_takes_no_memory_for_a_long_k():
    specs = ps.Spec((64, 10**15), "f32"), ps.Spec((10**15, 64), "f32")
    decision, peak = peak_bytes(lambda: ps.select(*specs, gpu="RTX 4090"))
    assert decision.gpu.gpu_class == "geforce" and peak < 2**20


@on_devices
@pytest.mark.parametrize("kind", [*KINDS, "f16", "mxfp4"])
def test_rows_by_any_index(place, kind):
    weight, values = random_weight(place, kind, 11, 32) if kind == "mxfp4" else weight_of(place, kind, 11, 96)
    ids = np.array([[10, -1, 3], [0, 3, 7]])
    for index in (5, slice(None, None, -3), [4, 4], [], ids, ids.T.astype(np.int8), np.uint16([9, 1, 2]), np.array(2)):
        np.testing.assert_array_equal(to_host(weight[index]), values[index])
        if isinstance(index, np.ndarray):
            np.testing.assert_array_equal(to_host(weight[place.put(index)]), values[index])
    np.testing.assert_array_equal(to_host(weight[place.put(np.array([12]))]), values[[1]])  # CuPy wraps around


@on_devices
@pytest.mark.parametrize("name", ["q4_0", "mxfp4", "q6_k"])
def test_an_expert_shares_its_stack_at_any_alignment(place, name):
    stack, values = random_weight(place, name, 3, 5, 256)
    for tokens in (2, 20, 70):
        x = normal(tokens, 256)
        assert error(ps.linear(place.put(x), stack[1]), wide(x) @ values[1].T) < limit("bf16_f32")
    assert stack[1]._data.data.ptr == stack._data.data.ptr + stack[1].nbytes


def values_of(result):
    return to_host(result.dequantize() if isinstance(result, ps.Weight) else result)


CALLS = {
    "x @ w": lambda w, x, ids: ps.matmul(x, w),
    "w @ w.T": lambda w, x, ids: ps.matmul(w, w.T),
    "rows": lambda w, x, ids: w[ids],
    "a slice": lambda w, x, ids: w[3:200:2],
    "dequantize": lambda w, x, ids: w.dequantize(),
    "prepare": lambda w, x, ids: ps.prepare(w, precision="f16"),
}


@on_gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("call", CALLS)
def test_a_replayed_cupy_graph_writes_only_its_own_memory(place, kind, call):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        arguments = weight_of(place, kind, 256, 512)[0], *place.put(normal(16, 256), np.arange(100) * 2)
        expected = values_of(CALLS[call](*arguments))
        stream.begin_capture()
        result = CALLS[call](*arguments)
        graph = stream.end_capture()
        bystanders = [cupy.full(2**power, 7, "B") for power in range(9, 22) for _ in range(4)]
        graph.launch(stream)
        np.testing.assert_array_equal(values_of(result), expected)
        assert all(bool((bystander == 7).all()) for bystander in bystanders)


@on_gpu
def test_rows_from_the_host_cannot_be_captured(place):
    import cupy

    weight, _ = random_weight(place, "q4_0", 8, 32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="must be a slice or be on the GPU"):
            weight[[0, 5, 1]]
        stream.end_capture()


@on_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_tensors_pick_rows_of_a_cupy_weight_on_their_own_stream_and_graph(place, kind):
    torch = pytest.importorskip("torch")
    weight, values = weight_of(place, kind, 64, 256)
    ids, later = torch.zeros(9, dtype=torch.long, device="cuda"), torch.arange(9, 18, device="cuda")
    weight[ids]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # work on any other stream would overtake the copy
        np.testing.assert_array_equal(weight[ids.copy_(later)].cpu(), values[9:18])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = weight[ids]
    ids += 47
    graph.replay()
    np.testing.assert_array_equal(rows[:-1].cpu(), values[56:])
    assert not rows[-1].isfinite().any()
