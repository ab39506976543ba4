"""Layers that PyTorch's own casts and products run, and the compiled form of those with FP16 accumulation."""

import logging
from unittest.mock import Mock

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from precision_select.accelerating import catching  # noqa: E402
from precision_select.accelerating.torch import handover  # noqa: E402

from ...torch_support import both_devices, counting_graphs, miss, saved_tensors  # noqa: E402

F = torch.nn.functional
LAYERS = {
    "linear": lambda x, w, bias: F.linear(x, w),
    "with a bias": lambda x, w, bias: F.linear(x, w, bias),
    "matmul": lambda x, w, bias: x @ w.T,
    "addmm": lambda x, w, bias: torch.addmm(bias, x.flatten(0, 1), w.T),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


class Layer(torch.nn.Module):
    def __init__(self, device, kind="linear", n=24, k=40):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(shape, device=device)) for shape in ((n, k), (n,)))
        self.product = LAYERS[kind]

    def forward(self, x):
        return self.product(x, self.weight, self.bias)


@pytest.fixture
def products(monkeypatch):
    """How many products PyTorch was given. The host has none that widens, so one stands in for it there."""
    found, own = [], handover._mm

    def counted(a, b):
        assert a.dtype is b.dtype is torch.bfloat16
        found.append(a.shape)
        return own(a, b) if a.is_cuda else handover._own_mm(a.double(), b.double()).float()

    monkeypatch.setattr(handover, "_mm", counted)
    monkeypatch.setattr(handover, "_has_mm", lambda tensor: True)
    return found


def with_gradients(model, x, upstream=None):
    y = model(x)
    upstream = torch.randn_like(y) if upstream is None else upstream
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], upstream, materialize_grads=True)], upstream


@both_devices
@each_layer
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_results_and_gradients_are_those_of_rounded_operands(device, layer, how, products):
    model, x = Layer(device, layer), (100 + torch.randn(2, 40, 9, device=device)).mT.requires_grad_()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    with ps.accelerate(model), ps.override("bf16"):
        found, upstream = with_gradients(run, x)
    assert len(products) >= 2 and {x.dtype for x in found} == {torch.float32}
    model.weight.data = model.weight.data.bfloat16()
    exact, _ = with_gradients(model.double(), x.bfloat16().double(), upstream.bfloat16().double())
    assert all(miss(*pair) < 1e-6 for pair in zip(found[:3], exact, strict=False))
    assert torch.allclose(found[3], upstream.flatten(0, -2).sum(0) * ("bias" in layer or layer == "addmm"), atol=1e-5)


@both_devices
@pytest.mark.parametrize("card", ["H100", "RTX 4090"])
@pytest.mark.parametrize("n", [24, 20])  # the second is not handed over
def test_only_what_pytorch_would_save_is_saved(device, card, n, products):
    model, x = Layer(device, n=n), torch.randn(16, 40, device=device, requires_grad=True)
    for trains, expected in ((True, [x, model.weight]), (False, [model.weight])):
        with saved_tensors() as saved, ps.accelerate(model.requires_grad_(trains)), ps.override("class", gpu=card):
            y = model(x)
        assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in expected]
        assert 1e-4 < miss(torch.autograd.grad(y.relu_().sum(), x)[0], (y > 0).float() @ model.weight) < 5e-3
    assert bool(products) == (n == 24)


@both_devices
def test_under_autocast_an_activation_is_saved_in_16_bits(device):
    model, x = Layer(device), torch.randn(16, 40, device=device, requires_grad=True)
    with saved_tensors() as saved, ps.accelerate(), ps.override("bf16"), ps.record() as recording:
        torch.autocast(device, torch.float16)(model.forward)(x)
    assert [row["precision"] for row in recording.rows] == ["bf16_f32"]
    assert [tensor.dtype for tensor in saved] == [torch.bfloat16, torch.float32]


@both_devices
def test_a_gradient_that_nobody_asked_for_is_not_computed(device, products):
    model, x = Layer(device, "with a bias"), torch.randn(16, 40, device=device, requires_grad=True)
    with ps.accelerate(model), ps.override("bf16"):
        y = model(x).sum()
    products.clear()
    found = torch.autograd.grad(y, x, retain_graph=True)[0]
    y.backward(inputs=[model.weight])
    assert products == [(16, 24), (24, 16)] and miss(found, model.weight.sum(0).expand(16, 40)) < 5e-3
    assert miss(model.weight.grad, x.sum(0).expand(24, 40)) < 5e-3


@both_devices
def test_gradients_that_lack_the_memory_for_casts(device, products, monkeypatch):
    model, x = Layer(device, "with a bias"), torch.randn(16, 40, device=device, requires_grad=True)
    with ps.accelerate(model), ps.override("bf16"):
        y = model(x)
    monkeypatch.setattr(handover, "_mm", Mock(side_effect=torch.OutOfMemoryError))
    exact, upstream = with_gradients(model, x)
    found = y, *torch.autograd.grad(y, [x, *model.parameters()], upstream)
    assert handover._mm.called and all(miss(*pair) < 5e-3 for pair in zip(found, exact, strict=True))


@both_devices
def test_second_and_batched_derivatives(device, products):
    model, x = Layer(device, "with a bias"), torch.randn(16, 40, device=device, requires_grad=True)

    def derivatives():
        first = torch.autograd.grad(model(x).square().sum(), [x, model.weight], create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), [x, model.weight])
        return *second, torch.autograd.functional.jacobian(model, x, vectorize=True), torch.func.jacrev(model)(x)

    with ps.accelerate(model), ps.override("bf16"):
        found = derivatives()
    assert all(1e-4 < miss(*pair) < 1e-2 for pair in zip(found, derivatives(), strict=True))


@pytest.mark.parametrize(
    ("rules", "n"), [("bf16", 20), ("bf16,gradient=f32", 24), ("f16_f32", 24), ("tf32", 24), ("1e-1", 24)]
)
def test_padding_checks_and_other_precisions_stay_ours(rules, n, products):
    model, x = Layer("cpu", n=n), torch.randn(16, 40, requires_grad=True)
    with ps.accelerate(model), ps.override(rules, gpu="H100"):
        found, upstream = with_gradients(model, x)
    assert not products and miss(found[1], upstream @ model.weight) < 1e-2


@both_devices
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_recording_sees_it_and_a_log_does_not_stop_it(device, how, products, caplog):
    model, x = torch.nn.Sequential(Layer(device)), torch.randn(16, 40, device=device, requires_grad=True)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    with ps.accelerate(model), ps.override("bf16"):
        with caplog.at_level(logging.DEBUG, "precision_select"):
            found, upstream = with_gradients(run, x)
        with ps.record() as recording:
            recorded, _ = with_gradients(run, x, upstream)
    logged = [line.message.split()[0] for line in caplog.records if line.name == "precision_select"]
    assert products and logged == ["0", "0.gradient"]
    assert {(row["op"], row["precision"]) for row in recording.rows} == {("0", "bf16_f32"), ("0.gradient", "bf16_f32")}
    assert all(miss(*pair) < 1e-6 for pair in zip(found[:3], recorded, strict=False))


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_recomputation_after_the_block_and_the_recording(how, is_recorded, products):
    model, x = torch.nn.Sequential(Layer("cpu"), torch.nn.Tanh()), torch.randn(16, 40, requires_grad=True)
    run = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    with ps.accelerate(model), ps.override("bf16"), ps.record() if is_recorded else ps.override():
        losses = run(x).sum(), checkpoint(run, x, use_reentrant=False).sum()
    assert miss(*(torch.autograd.grad(loss, x)[0] for loss in losses)) < 1e-6


@both_devices
@pytest.mark.parametrize(
    ("name", "rules", "is_rounded"), [("up", "class", True), ("lm_head", "class", False), ("up", "bf16", False)]
)
def test_a_compiled_layer_that_widens_writes_bf16_unless_more_is_asked(device, name, rules, is_rounded, products):
    model, x = torch.nn.Sequential(), torch.randn(16, 40, device=device)
    model.add_module(name, Layer(device, n=80))
    with ps.accelerate(model), ps.override(rules, gpu="H100"):
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert y.dtype is torch.float32 and torch.equal(y, y.bfloat16().float()) == is_rounded and miss(y, model(x)) < 5e-3


@both_devices
def test_the_largest_floats_stay_finite_in_eager_code(device, products):
    model, x = Layer(device), torch.randn(16, 40, device=device)
    x[0, 0], model.weight.data[:, 0] = torch.finfo(torch.float32).min, 0
    with ps.accelerate(model), ps.override("bf16"):
        y = model(x)
    assert products and miss(y, model(x), -1) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "k"), [(128, 65544), (65544, 128)])
def test_pytorch_gets_no_sum_that_cublas_could_split_wrongly(rows, k):
    model, x = Layer("cuda", n=128, k=k), torch.randn(rows, k, device="cuda").sign().requires_grad_()
    model.weight.data.sign_()
    upstream = torch.randn(rows, 128, device="cuda").sign()
    with ps.accelerate(model), ps.override("bf16"):
        found, _ = with_gradients(model, x, upstream)
    exact, _ = with_gradients(model, x, upstream)
    assert all(map(torch.equal, found, exact))


@pytest.mark.gpu
def test_the_compiler_gets_no_operator_of_ours_and_no_overflow():
    model, graphs = Layer("cuda", n=512, k=2048), []
    x = torch.randn(4096, 2048, device="cuda")
    x[0, 0], model.weight.data[:, 0] = torch.finfo(torch.float32).max, 0
    with ps.accelerate(model), ps.override(gpu="H100"):
        y = torch.compile(model, fullgraph=True, backend=counting_graphs(graphs))(x)
    assert "precision_select" not in graphs[0].code and 1e-3 < miss(y, model(x), -1) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "layer", "k"), [("inductor", "with a bias", 4104), ("aot_eager", "matmul", 64)])
def test_compiled_fp16_sums_are_the_eager_ones(backend, layer, k):
    model, graphs = Layer("cuda", layer, k=k), []
    run = torch.compile(model, fullgraph=True, backend=counting_graphs(graphs) if backend == "aot_eager" else backend)
    units = torch.logspace(-12, 12, k, device="cuda")
    model.weight.data /= units
    for rows in (9, 33, 50):
        x = torch.randn(2, rows, k, device="cuda") * units * torch.logspace(-20, 20, rows, device="cuda")[:, None]
        with ps.accelerate(model), ps.override("f16_f16"):
            found, upstream = with_gradients(run, x.requires_grad_())
            eager, _ = with_gradients(model, x, upstream)
        assert miss(found[0], eager[0], -1) < 1e-6 and miss(found[0], model(x), -1) < 5e-3
        assert miss(found[1], eager[1], -1) < 1e-5
    assert all("precision_select.product" in graph.code for graph in graphs)


@pytest.mark.gpu
def test_a_16_bit_model_is_looked_at_only_where_it_could_gain(monkeypatch):
    looks, look = [], catching.current_block
    monkeypatch.setattr(catching, "current_block", lambda: looks.append(1) or look())
    x, heads = torch.randn(4096, 1024, device="cuda").half(), torch.randn(2, 4, 64, 32, device="cuda").half()

    def looks_at(work):
        work(), looks.clear(), work()
        return bool(looks)

    with ps.accelerate():
        assert not looks_at(lambda: (F.linear(x, x), F.scaled_dot_product_attention(heads, heads, heads)))
        assert looks_at(lambda: F.linear(x, x[:4001]))
        with ps.override(gpu="RTX 4090"):
            assert looks_at(lambda: F.linear(x, x))
