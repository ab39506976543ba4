"""16-bit layers in a default block on a GeForce: short FP16 sums forward, and PyTorch's casts and gradients."""

import contextlib

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402

from ...algorithms.f16_sums.forms import entries  # noqa: E402
from ...torch_support import both_devices, counting_graphs, miss  # noqa: E402
from .test_defaults import pytorchs_defaults, ran  # noqa: E402, F401

both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
with_and_without_autocast = pytest.mark.parametrize("casts", [False, True], ids=["16 bits", "autocast"])


def layer_and_input(dtype, device="cpu", casts=False):
    stored = torch.float32 if casts else dtype
    return torch.nn.Linear(256, 512).to(device, stored), torch.randn(4, 64, 256).to(device, stored)


@contextlib.contextmanager
def on(card, device, dtype, casts):
    with ps.accelerate(), ps.override(gpu=card), torch.autocast(device, dtype, enabled=casts):
        yield


@both_devices
@both_types
@with_and_without_autocast
def test_the_forward_product_is_ours_and_the_gradients_are_pytorchs(slow_card, observed, device, dtype, casts):
    layer, x = layer_and_input(dtype, device, casts)
    wanted, weights = [x.requires_grad_(), *layer.parameters()], torch.randn(4, 64, 512).to(device, dtype)
    exact = F.linear(*(t.to(dtype).double() for t in wanted))
    with torch.autocast(device, dtype, enabled=casts):
        theirs = layer(x)
    with on(slow_card, device, dtype, casts):
        ours = layer(x)
    assert ours.dtype is dtype and not torch.equal(ours, theirs)
    assert miss(ours, exact) < (2.2 if dtype is torch.float16 else 1.05) * miss(theirs, exact)
    for found, expected in zip(*(torch.autograd.grad(y, wanted, weights) for y in (ours, theirs)), strict=True):
        assert found.dtype is expected.dtype and miss(found, expected) < torch.finfo(dtype).eps / 10
    (seen,) = observed
    assert seen.decision.precision == "f16_f16"
    assert device == "cpu" or (entries(seen), seen.plan.scratch_bytes) == (["sum_in_fp16"], 0)


@both_types
def test_what_counts_as_a_layer(slow_card, dtype):
    layer, x = layer_and_input(dtype)
    weight, rows, theirs = layer.weight, x.flatten(0, 1), "(f16_f32)" if dtype is torch.float16 else "(bf16_f32)"
    layers = (
        lambda: F.linear(x, weight.data),
        lambda: x @ weight.T,
        lambda: weight @ rows.T,
        lambda: torch.addmm(layer.bias, rows, weight.T),
    )
    assert [ran(work, slow_card) for work in layers] == [["f16_f16"]] * 4
    assert ran(lambda: x @ weight.data.T, slow_card) == [theirs]


@both_types
def test_a_floor_a_flag_a_rule_or_another_card_leaves_it_alone(slow_card, slow_h100, dtype):
    layer, x = layer_and_input(dtype)
    theirs = ["(f16_f32)" if dtype is torch.float16 else "(bf16_f32)"]
    head = torch.nn.ModuleDict({"lm_head": layer})
    assert ran(lambda: layer(x), slow_h100) == ran(lambda: layer(x), slow_card, "accurate") == theirs
    assert ran(lambda: layer(x), slow_card, model=head) == theirs
    flag = f"allow_{'fp16' if dtype is torch.float16 else 'bf16'}_reduced_precision_reduction"
    setattr(torch.backends.cuda.matmul, flag, False)
    assert ran(lambda: layer(x), slow_card) == theirs
    assert ran(lambda: layer(x), slow_card, fast=True) == ran(lambda: layer(x), slow_card, model=layer) == ["f16_f16"]


@both_devices
@with_and_without_autocast
def test_compiled_and_checkpointed_layers_give_the_eager_results(slow_card, device, casts):
    (layer, x), graphs = layer_and_input(torch.bfloat16, device, casts), []
    compiled = torch.compile(layer, backend=counting_graphs(graphs), fullgraph=True)

    def step(run):
        with on(slow_card, device, torch.bfloat16, casts):
            y = run(x.requires_grad_())
        return y, *torch.autograd.grad(y.float().square().sum(), [x, layer.weight])

    eager = step(layer)
    for run in (compiled, lambda x: checkpoint(layer, x, use_reentrant=False)):
        assert all(map(torch.equal, step(run), eager))
    assert str(graphs[0].graph).count("precision_select.product") == 1


@pytest.mark.gpu
@with_and_without_autocast
def test_inductor_compiles_it_forward_and_backward(slow_card, observed, casts):
    layer, x = layer_and_input(torch.bfloat16, "cuda", casts)
    found = []
    for run in (torch.compile(layer, fullgraph=True), layer):
        with on(slow_card, "cuda", torch.bfloat16, casts):
            y = run(x.requires_grad_())
        found.append((y, *torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])))
    assert max(map(miss, *found)) < 4e-3 and torch.equal(found[0][0], found[1][0])
    assert [entries(seen) for seen in observed] == [["sum_in_fp16"]] * 2


def test_a_second_derivative_reaches_through(slow_card):
    layer, x = layer_and_input(torch.bfloat16)

    def penalty():
        (slope,) = torch.autograd.grad(layer(x.requires_grad_()).float().sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.float().square().sum(), layer.weight)[0]

    theirs = penalty()
    with on(slow_card, "cpu", torch.bfloat16, False):
        assert 0 < miss(penalty(), theirs) < 1e-2


@pytest.mark.gpu
def test_autocasts_copy_of_a_weight_serves_further_calls(slow_card):
    layer, x = layer_and_input(torch.bfloat16, "cuda", casts=True)
    with on(slow_card, "cuda", torch.bfloat16, True):
        results = [layer(x.requires_grad_()) for _ in range(2)]
    first, second = (y.grad_fn.saved_tensors[1] for y in results)
    assert first.dtype is torch.bfloat16 and first.data_ptr() == second.data_ptr()


@pytest.mark.gpu
@with_and_without_autocast
def test_a_cuda_graph_replays_it(slow_card, observed, casts):
    (layer, x), graph = layer_and_input(torch.bfloat16, "cuda", casts), torch.cuda.CUDAGraph()
    with torch.no_grad(), on(slow_card, "cuda", torch.bfloat16, casts):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        x.mul_(1e-9)  # now each tile is computed again
        graph.replay()
        assert torch.equal(y, layer(x))
    assert {entries(seen)[0] for seen in observed} == {"sum_in_fp16"}
