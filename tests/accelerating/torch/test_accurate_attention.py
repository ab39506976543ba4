"""Float32 attention on our kernels, against float64 and beside PyTorch's own."""

import contextlib
import types

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from precision_select import arrays, caches  # noqa: E402
from precision_select.accelerating.torch import attention  # noqa: E402
from precision_select.algorithms.attention import planner, tilings  # noqa: E402
from precision_select.device.resources import resources_of  # noqa: E402
from precision_select.torch.attention import accurate  # noqa: E402

from ...support import slow  # noqa: E402
from ...torch_support import counting_graphs, miss  # noqa: E402

LOWEST = torch.finfo(torch.float32).min
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_devices = pytest.mark.parametrize("kernels", ["emulated", GPU], indirect=True)
on_gpu = pytest.mark.parametrize("kernels", [GPU], indirect=True)


@pytest.fixture
def kernels(request, monkeypatch):
    """Where our kernels run, and their runs' tensors. On the emulated card they read CPU tensors."""
    found = types.SimpleNamespace(device="cuda", is_gpu=True, runs=[])
    if request.param == "emulated":
        request.getfixturevalue("emulate")()
        found.device, found.is_gpu = "cpu", False
        monkeypatch.setattr(attention, "_is_on_card", lambda call: True)
        monkeypatch.setattr(accurate, "resources_of", lambda index: resources_of(0))
        monkeypatch.setattr(accurate, "TORCH", arrays.cupy_library())

    def enqueue(tensors, *arguments, real=accurate.enqueue, **keywords):
        real(tensors, *arguments, **keywords)
        found.runs.append(tensors)

    monkeypatch.setattr(accurate, "enqueue", enqueue)
    return found


@contextlib.contextmanager
def on_parts():
    with ps.accelerate(), ps.override("split_tf32"):
        yield


def inputs(kernels, queries=70, keys=90, width=32, heads=2, key_heads=None, value_width=None, batch=1):
    """Lengths are four times as long on a GPU, and the heads lie side by side as models pass them."""
    times, key_heads = 4 if kernels.is_gpu else 1, key_heads or heads
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, value_width or width)
    return [torch.randn(batch, times * rows, *rest, device=kernels.device).transpose(1, 2) for rows, *rest in shapes]


def with_gradients(tensors, upstream, mask=None, **keywords):
    given = [x.detach().requires_grad_() for x in tensors]
    result = F.scaled_dot_product_attention(*given, mask, **keywords)
    return result, *torch.autograd.grad(result, given, upstream.to(result.dtype))


def check(kernels, tensors, mask=None, upstream=None, is_doubted=False, **keywords):
    """Each query's result and each gradient is within twice PyTorch's error, or 1e-6."""
    query, _, value = tensors
    upstream = torch.randn(*query.shape[:-1], value.shape[-1], device=query.device) if upstream is None else upstream
    wide_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    with sdpa_kernel(SDPBackend.MATH):
        exact = with_gradients([x.double() for x in tensors], upstream, wide_mask, **keywords)
    theirs = with_gradients(tensors, upstream, mask, **keywords)
    with on_parts():
        ours = with_gradients(tensors, upstream, mask, **keywords)
    assert len(kernels.runs) == 2 and bool(kernels.runs[0]["doubts"].any()) == is_doubted
    assert ours[0].stride() == theirs[0].stride() or not kernels.is_gpu
    has_keys = exact[0].any(-1)
    assert not ours[0][~has_keys].any()
    errors = [
        [miss(x[0][has_keys], exact[0][has_keys], -1), *(miss(*pair) for pair in zip(x[1:], exact[1:], strict=True))]
        for x in (ours, theirs)
    ]
    assert all(own <= max(2 * other, 1e-6) for own, other in zip(*errors, strict=True)), errors
    kernels.runs.clear()


@on_devices
@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        ({}, {}),
        ({"queries": 150, "keys": 140, "width": 64}, {"is_causal": True}),
        ({"heads": 4, "key_heads": 2, "batch": 2, "queries": 20}, {"enable_gqa": True}),
        *slow(
            ({"width": 128}, {"is_causal": True}),
            ({"width": 80, "value_width": 40}, {"scale": 0.3}),
            ({"width": 5, "queries": 9, "keys": 2}, {"scale": -2.0}),
        ),
    ],
    ids=str,
)
def test_shapes_and_settings(kernels, sizes, keywords):
    check(kernels, inputs(kernels, **sizes), **keywords)


@on_gpu
@pytest.mark.parametrize("width", [64, 128])
def test_the_tilings_of_other_cards(kernels, monkeypatch, width):
    monkeypatch.setattr(planner, "tilings_for", lambda _, *rest: tilings.tilings_for((8, 9), *rest))
    check(kernels, inputs(kernels, width=width), is_causal=True)


@on_devices
def test_three_axes_odd_views_and_a_gradient_that_is_expanded(kernels):
    query, key, value = (x[0] for x in inputs(kernels, width=33))
    views = query[..., 1:], key[..., :-1].mT.contiguous().mT, value[..., :-1]
    check(kernels, views, upstream=torch.ones((), device=kernels.device).expand(*query.shape[:-1], 32))


@on_devices
@pytest.mark.parametrize("is_added", [False, True], ids=["boolean", "added"])
@pytest.mark.parametrize("axes", ["bhqk", "b11k", *slow("qk", "1hq1")])
def test_masks_that_are_broadcast_in_any_way(kernels, is_added, axes):
    query, key, _ = tensors = inputs(kernels, batch=2, queries=20, keys=72)
    sizes = {"b": 2, "h": 2, "q": query.shape[2], "k": key.shape[2], "1": 1}
    values = torch.randn([sizes[axis] for axis in axes], device=kernels.device)
    mask = values.masked_fill(values < -0.5, -torch.inf) if is_added else values > -0.5
    check(kernels, tensors, mask.expand(*mask.shape[:-1], key.shape[2]).contiguous() if axes == "1hq1" else mask)
    if axes == "1hq1":  # the check above had it expanded, for PyTorch's sake
        with on_parts():
            results = [F.scaled_dot_product_attention(*tensors, x) for x in (mask, mask.repeat(1, 1, 1, key.shape[2]))]
        assert miss(*results) < 5e-7


@on_devices
@pytest.mark.parametrize(
    "kind", ["offset keys", "sharp", "flat", "mixed values", "mixed channels", "whole numbers", "a sink"]
)
@pytest.mark.parametrize("key_heads", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_data_that_is_not_normal(kernels, kind, key_heads):
    query, key, value = inputs(kernels, key_heads=key_heads)
    units = torch.logspace(-4, 4, 32, device=kernels.device)
    if kind == "a sink":  # every query looks at the first key, whose value is small
        query[..., 0], key[..., 0, 0], value[..., 0, :] = 8, 12, 0.01 * value[..., 0, :]
    changed = {
        "offset keys": (query, key + 150, value),
        "sharp": (query * 30, key, value),
        "flat": (query * 1e-6, key, value),
        "mixed values": (query, key, value * units),
        "mixed channels": (query * units, key / units, value * 1e-9),
        "whole numbers": (query.round(), key.round(), (3 * value).round() + 100),
    }
    check(kernels, changed.get(kind, (query, key, value)), enable_gqa=key_heads == 1)


@on_devices
def test_each_channel_of_values_in_mixed_units_is_accurate(kernels):
    query, key, value = inputs(kernels)
    value = value * torch.logspace(-6, 6, 32, device=kernels.device)
    upstream = torch.randn_like(query)
    with on_parts():
        result, *_, of_value = with_gradients([query, key, value], upstream)
    exact = with_gradients([query.double(), key.double(), value.double()], upstream)
    assert max(miss(result, exact[0], -2), miss(of_value, exact[3], -2)) < 1e-6 and len(kernels.runs) == 2


@on_gpu
def test_many_keys_with_a_mean_do_not_drift(kernels):
    query, key, value = inputs(kernels, queries=64, keys=8192, width=64)
    check(kernels, [query, key + 1, value + 10])


@on_devices
@pytest.mark.parametrize("key_heads", [2, 1])
@pytest.mark.parametrize("low", [False, LOWEST, *slow(-1e20, -torch.inf)])
def test_a_row_that_is_masked_whole_gives_what_pytorch_gives(kernels, monkeypatch, key_heads, low):
    if not kernels.is_gpu:  # the CPU's fused kernel works in natural units
        monkeypatch.setattr(attention, "_is_fused_in_fp32", lambda call: False)
    tensors = inputs(kernels, queries=24, keys=24, key_heads=key_heads)
    is_kept = torch.ones(tensors[0].shape[2], tensors[1].shape[2], dtype=torch.bool, device=kernels.device).tril()
    is_kept[:, :8] = False  # the padding on the left, whose own rows have no key
    mask, upstream = is_kept if low is False else torch.where(is_kept, 0.0, low), torch.randn_like(tensors[0])
    upstream[:, :, :8] = 0
    theirs = with_gradients(tensors, upstream, mask, enable_gqa=key_heads == 1)
    with on_parts():
        ours = with_gradients(tensors, upstream, mask, enable_gqa=key_heads == 1)
    assert len(kernels.runs) == 2 and not kernels.runs[0]["doubts"].any()
    assert all(torch.allclose(x, y, rtol=1e-4, atol=1e-5) for x, y in zip(ours, theirs, strict=True))


@on_devices
@pytest.mark.parametrize("masking", ["boolean", "added", "causal"])
@pytest.mark.parametrize("size", [1e10, -LOWEST])
def test_masked_slots_may_hold_any_finite_value(kernels, masking, size):
    query, key, value = inputs(kernels, queries=12, keys=24, heads=1)
    used, upstream = torch.arange(key.shape[2], device=kernels.device) < query.shape[2], torch.randn_like(query)
    key[:, :, ~used], value[:, :, ~used] = size, -size
    mask = {"boolean": used[None], "added": torch.where(used, 0.0, -torch.inf)[None]}.get(masking)
    with on_parts():
        ours = with_gradients([query, key, value], upstream, mask, is_causal=mask is None)
    exact = with_gradients(
        [query.double(), *(x[:, :, used].double() for x in (key, value))], upstream, is_causal=mask is None
    )
    assert len(kernels.runs) == 2 and not any(x[:, :, ~used].any() for x in ours[2:])
    assert all(miss(x[:, :, : query.shape[2]], y) < 1e-6 for x, y in zip(ours, exact, strict=True))


@on_devices
@pytest.mark.parametrize("kind", ["an unseen huge value", "an unseen huge key", "beyond all scales"])
def test_a_head_that_parts_cannot_hold_is_computed_in_fp32_and_recorded(kernels, kind):
    query, key, value = tensors = inputs(kernels, queries=20, keys=40)
    query[..., 0] = 3
    key[:, 0, 5, 0] = -1e9 if kind == "an unseen huge key" else -200
    if kind == "an unseen huge value":
        value[:, 0, 5] = 1e9
    elif kind == "beyond all scales":
        value[:, 0] *= 1e25
    check(kernels, tensors, is_doubted=True)
    with on_parts(), ps.record() as recording:
        F.scaled_dot_product_attention(*tensors)
    assert kernels.runs[0]["doubts"].flatten().tolist() == [1, 0] and "cannot hold" in recording.rows[0]["reason"]


@on_devices
@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e20])
def test_gradients_of_any_size(kernels, size):
    tensors = inputs(kernels, queries=20, keys=40, heads=1)
    check(kernels, tensors, upstream=size * torch.randn_like(tensors[0]))


@on_devices
def test_a_nan_stays_in_its_row_and_a_scale_may_be_zero(kernels):
    query, key, value = tensors = inputs(kernels, queries=20, keys=40, heads=1)
    with on_parts():
        assert miss(F.scaled_dot_product_attention(*tensors, scale=0.0)[:, :, 0], value.double().mean(2)) < 1e-6
        query[0, 0, 5, 0] = torch.nan
        result = F.scaled_dot_product_attention(*tensors)
    exact = F.scaled_dot_product_attention(query[:, :, 6:].double(), key.double(), value.double())
    assert result[0, 0, 5].isnan().all() and miss(result[:, :, 6:], exact) < 1e-6 and len(kernels.runs) == 2


@on_devices
@pytest.mark.parametrize("room", [2**15, 2**19])
def test_heads_are_worked_through_in_runs_that_fit_and_results_repeat(kernels, monkeypatch, room):
    tensors = inputs(kernels, queries=12, keys=12, heads=4, key_heads=2, batch=3, width=16)
    upstream, mask = torch.randn_like(tensors[0]), torch.randn(3, 4, 1, tensors[1].shape[2], device=kernels.device)
    with on_parts():
        whole = with_gradients(tensors, upstream, mask, enable_gqa=True)
        monkeypatch.setattr(planner, "MOST_SCRATCH_BYTES", room)
        caches.clear()
        assert all(map(torch.equal, with_gradients(tensors, upstream, mask, enable_gqa=True), whole))


@on_devices
def test_without_memory_for_the_parts(kernels, monkeypatch):
    tensors = [x.requires_grad_() for x in inputs(kernels, queries=20, keys=40, heads=1)]
    exact = with_gradients([x.double() for x in tensors], upstream := torch.randn_like(tensors[0]))

    def enqueue(tensors, settings, has_parts, real=accurate.enqueue):
        if has_parts:
            raise torch.OutOfMemoryError
        real(tensors, settings, has_parts)

    with on_parts():
        result = F.scaled_dot_product_attention(*tensors)
        monkeypatch.setattr(accurate, "enqueue", enqueue)
        passed_on = F.scaled_dot_product_attention(*tensors)
    assert torch.equal(passed_on, F.scaled_dot_product_attention(*tensors))
    assert all(
        miss(x, y) < 1e-6 for x, y in zip(torch.autograd.grad(result, tensors, upstream), exact[1:], strict=True)
    )


@on_devices
@pytest.mark.parametrize("how", ["compiled", "checkpointed", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_and_checkpointed_attention_gives_the_eager_results(kernels, how):
    tensors, graphs = [x.requires_grad_() for x in inputs(kernels, queries=20, keys=20, heads=2)], []

    def layer(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True).transpose(1, 2).flatten(2) * 2

    def step(run):
        with on_parts():
            result = run(*tensors)
        return result, *torch.autograd.grad(result, tensors, result.detach())

    run = torch.compile(layer, fullgraph=True, backend=counting_graphs(graphs) if how == "compiled" else "inductor")
    found = step((lambda *x: checkpoint(layer, *x, use_reentrant=False)) if how == "checkpointed" else run)
    assert "gradient" in kernels.runs[-1] and all(map(torch.equal, found, step(layer)))
    assert how != "compiled" or "precision_select.attention" in graphs[0].code


@on_devices
@pytest.mark.parametrize("key_heads", [2, 1])
def test_a_second_derivative_gives_what_pytorch_gives(kernels, key_heads):
    query, key, value = inputs(kernels, queries=12, keys=12, key_heads=key_heads, value_width=32 // (3 - key_heads))

    def second():
        result = F.scaled_dot_product_attention(query.requires_grad_(), key, value, enable_gqa=key_heads == 1)
        (first,) = torch.autograd.grad(result.square().sum(), query, create_graph=True)
        try:
            return torch.autograd.grad(first.square().sum(), query)[0]
        except RuntimeError as error:
            return str(error)

    theirs = second()
    with on_parts():
        ours = second()
    assert kernels.runs and isinstance(ours, str) == (key_heads == 2)
    assert ours == theirs if key_heads == 2 else miss(ours, theirs) < 1e-5


@on_devices
def test_multihead_attention_and_the_encoder_layer_get_it(kernels):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).to(kernels.device).eval()
    x, padding = (
        torch.randn(2, 20, 64, device=kernels.device),
        torch.arange(20, device=kernels.device).expand(2, 20) > 15,
    )
    with torch.no_grad(), ps.accelerate(), ps.override("attention=split_tf32"):
        found = layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, need_weights=False)[0]
    x, layer = x.double(), layer.double()
    exact = layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, need_weights=False)[0]
    assert len(kernels.runs) == 2 and max(map(miss, found, exact)) < 1e-6


@on_gpu
def test_a_cuda_graph_replays_it_also_on_doubted_data(kernels):
    tensors, graph = inputs(kernels), torch.cuda.CUDAGraph()
    with on_parts():
        F.scaled_dot_product_attention(*tensors)
        with torch.cuda.graph(graph):
            result = F.scaled_dot_product_attention(*tensors)
    for factor in (2, 1e30):
        tensors[2] *= factor
        graph.replay()
        assert miss(result, F.scaled_dot_product_attention(*(x.double() for x in tensors))) < 1e-6
    assert len(kernels.runs) == 2


@on_gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_card_measures_it_against_pytorch(kernels, measuring, is_masked):
    tensors = inputs(kernels, queries=512, keys=512, width=64, heads=16, batch=2)
    mask = torch.ones(2, 1, 1, 2048, dtype=torch.bool, device="cuda") if is_masked else None
    with ps.accelerate(), ps.record() as recording:
        F.scaled_dot_product_attention(*tensors, mask)
    (row,) = recording.rows
    assert "ours was measured on this card" in row["reason"]
    assert (row["precision"] == "split_f32") == (row["measured_gain"] > 1.1) and kernels.runs


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, None),
        ("dropout", "it has dropout"),
        ("bias", "its mask needs a gradient"),
        ("decoding", "so few queries"),
        ("back end", "the program has chosen a back end"),
        ("wide", "wider than 128"),
        ("RTX 2080 Ti", "needs compute capability 8.0"),
        ("H100", "we would gain no time"),
    ],
)
def test_what_is_left_to_pytorch_is_recorded_with_its_cause(slow_card, change, cause):
    query, key, value = (torch.randn(2, 2, 128, 160 if change == "wide" else 32) for _ in range(3))
    query, card = (
        query[:, :, :1] if change == "decoding" else query,
        change if change in ("RTX 2080 Ti", "H100") else slow_card,
    )
    mask = torch.zeros(128, 128, requires_grad=True) if change == "bias" else None
    chosen = sdpa_kernel(SDPBackend.MATH) if change == "back end" else contextlib.nullcontext()
    with chosen, ps.accelerate(), ps.override(gpu=card), ps.record() as recording:
        result = F.scaled_dot_product_attention(query, key, value, mask, 0.1 * (change == "dropout"))
    (row,) = recording.rows
    if cause:
        assert row["precision"] == "f32_f32" and cause in row["passed_on"]
    else:
        assert (row["precision"], row["passed_on"]) == ("split_f32", None)
        assert 0 < miss(result, F.scaled_dot_product_attention(query, key, value)) < 1e-6
