"""What is saved for backward, what is shared among layers, and what checkpointing runs again."""

import copy
import functools
import pickle
import threading

import pytest

import precision_select as ps

from .support import mixed_units

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from precision_select.torch import convert, narrowing, products, sharing  # noqa: E402

from .torch_support import both_devices, gradients, miss, saved_tensors  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def narrowings(monkeypatch):
    """The shapes of the tensors that were converted to BF16 for training. Even small ones are shared."""
    shapes = []
    for module in (products, narrowing):
        monkeypatch.setattr(module, "narrowed", lambda x, run=module.narrowed: shapes.append(tuple(x.shape)) or run(x))
    for module in (products, sharing):
        monkeypatch.setattr(module, "WORTH_SHARING", 1)
    sharing.unfollowed.clear()
    return shapes


@both_devices
@pytest.mark.parametrize("card", ["h100", "rtx4090"])
def test_16_bit_operands_are_saved_and_the_gradient_is_converted_once(device, card, narrowings):
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 40, 64), (32, 64)))
    with saved_tensors() as saved, ps.override("class", gpu=card):
        y = ps.linear(x, w)
    y.backward(upstream := torch.randn_like(y))
    assert [tensor.dtype for tensor in saved] == [torch.bfloat16] * 2
    assert narrowings == [x.shape, w.shape, y.shape]
    assert miss(x.grad, upstream.bfloat16().double() @ w.bfloat16().double()) < 1e-6
    assert miss(w.grad, upstream.bfloat16().flatten(0, 1).double().T @ x.bfloat16().flatten(0, 1).double()) < 1e-6


@both_devices
@pytest.mark.parametrize("rules", ["bf16,gradient=f32", "f16_f32", "1e-2"])
def test_the_originals_are_saved_where_the_gradient_needs_them(device, rules):
    x, w = (torch.randn(64, 64, device=device, requires_grad=True) for _ in range(2))
    with saved_tensors() as saved, ps.override(rules, gpu="h100"):
        ps.linear(x, w)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), w.data_ptr()]


@both_devices
def test_a_second_derivative_reaches_through_the_saved_copies(device):
    tensors = [torch.randn(32, 32, device=device, requires_grad=True) for _ in range(2)]

    def penalty(linear):
        first = torch.autograd.grad(linear(*tensors).square().sum(), tensors, create_graph=True)
        return torch.stack(torch.autograd.grad(sum(x.square().sum() for x in first), tensors))

    assert miss(penalty(functools.partial(ps.linear, precision="bf16")), penalty(F.linear)) < 1e-2


@both_devices
def test_a_copy_is_rounded_as_the_product_rounds(device):
    x = torch.randn(3, 16, 24, device=device)
    x[0, 0, :4] = torch.tensor([torch.finfo(torch.float32).max, -torch.inf, torch.nan, 1e-40])
    for view in (x, x.mT, x[:, 1:, 8:], x[:1].expand(2, 16, 24), x[..., 1:17], x[..., ::3], x.transpose(0, 1)):
        expected = torch.where(view > 3e38, torch.finfo(torch.bfloat16).max, view).bfloat16()
        torch.testing.assert_close(narrowing.narrowed(view), expected, rtol=0, atol=0, equal_nan=True)


class Fork(torch.nn.Module):
    """Two layers read one input, with something done in between."""

    def __init__(self, between=lambda x, before: None, before=lambda x: None):
        super().__init__()
        self.first, self.second = torch.nn.Linear(256, 64), torch.nn.Linear(256, 32)
        self.between, self.before = between, before

    def forward(self, x):
        x = x.clone()
        before = self.before(x)
        first = self.first(x)
        self.between(x, before)
        return torch.cat([first, self.second(x)], -1)


def reused(observed):
    """For each product on a GPU: whether it found its input converted."""
    firsts = [seen.plan.steps[0] for seen in observed]
    return [
        bool(seen.plan.kept) and (("RESTORES", "1") in first.kernel.macros or first.starts[0].slot != 0)
        for seen, first in zip(observed, firsts, strict=True)
    ]


@both_devices
def test_a_shared_input_is_converted_and_saved_once(device, narrowings):
    model, x = convert(Fork(lambda x, _: x.shape).to(device)), torch.randn(128, 256, device=device)
    with saved_tensors() as saved, ps.override("bf16"):
        model(x)
    assert narrowings == [x.shape] and len({tensor.data_ptr() for tensor in saved}) == 1 < len(saved)


@pytest.mark.gpu
def test_frozen_layers_share_their_input_too(narrowings):
    model, x = convert(Fork().cuda().requires_grad_(False)), torch.randn(128, 256, device="cuda", requires_grad=True)
    with ps.override("bf16"):
        model(x).sum().backward()
    assert narrowings == [x.shape, (64, 256), (32, 256)]
    assert miss(x.grad[0], model.first.weight.sum(0) + model.second.weight.sum(0)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "f16", "f16_f32", "split"])
@pytest.mark.parametrize("data", ["normal", "mixed units", "mixed units, for the first alone"])
def test_a_shared_input_is_converted_once_in_inference(precision, data, narrowings, observed):
    model, x = Fork().cuda(), torch.randn(128, 256, device="cuda")
    if data != "normal":
        x, w = (torch.from_numpy(array).cuda() for array in mixed_units(128, 96, 256))
        model.first.weight.data = w.T[:64].contiguous()
        model.second.weight.data = w.T[64:].contiguous() if data == "mixed units" else model.second.weight.data
    with torch.inference_mode(), ps.accelerate(model), ps.override(precision):
        result = model(x)
        assert reused(observed) == [False, True]
        apart = [ps.linear(x, layer.weight, layer.bias) for layer in (model.first, model.second)]
    assert torch.equal(result, torch.cat(apart, -1))


WRITES = {
    "in place": (lambda x, _: x.mul_(2), lambda x: None),
    "through .data": (lambda x, _: x.data.mul_(2), lambda x: None),
    "new .data": (lambda x, _: setattr(x, "data", torch.ones(x.shape, device=x.device)), lambda x: None),
    "as out": (lambda x, _: torch.ones(x.shape, out=x), lambda x: None),
    "as our out": (lambda x, copy: ps.matmul(copy, copy.T @ copy, out=x), torch.clone),
    "in a list": (lambda x, _: torch._foreach_mul_([x], 2), lambda x: None),
    "by an item": (lambda x, _: x.__setitem__(0, 9), lambda x: None),
    "by an operator": (lambda x, _: torch.ops.aten.mul_(x, 2), lambda x: None),
    "through its storage": (lambda x, _: x.untyped_storage().fill_(0), lambda x: None),
    "through DLPack": (lambda x, _: torch.from_dlpack(x).mul_(2), lambda x: None),
    "through an earlier view": (lambda _, view: view.mul_(2), lambda x: x[1:]),
    "through earlier .data": (lambda _, data: data.mul_(2), lambda x: x.data),
    "through earlier DLPack": (lambda _, alias: alias.mul_(2), torch.from_dlpack),
    "through earlier storage": (lambda _, storage: storage.fill_(0), lambda x: x.untyped_storage()),
    "through a later capsule": (lambda x, _: torch.from_dlpack(torch.to_dlpack(x)).mul_(2), lambda x: None),
    "in compiled code": (lambda x, _: torch.compile(lambda x: x.mul_(2), backend="aot_eager")(x), lambda x: None),
}


@both_devices
@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize("write", WRITES)
def test_an_input_is_never_served_stale(device, mode, write, narrowings):
    plain, x = Fork(*WRITES[write]).to(device), torch.randn(128, 256, device=device)
    with getattr(torch, mode)(), ps.override("bf16"):
        assert miss(convert(copy.deepcopy(plain))(x), plain(x), axis=-1) < 1e-2


@both_devices
def test_a_weight_is_never_served_stale(device, narrowings):
    layer, x = torch.nn.Linear(64, 64, bias=False).to(device), torch.randn(128, 64, device=device, requires_grad=True)
    with ps.accelerate(), ps.override("bf16"):
        first = layer(x)
        layer.weight.data.mul_(2)
        assert torch.equal(layer(x), 2 * first)


def test_watching_leaves_no_trace(narrowings):
    seen = []
    model, x = (
        convert(Fork(lambda x, _: seen.extend([x, pickle.loads(pickle.dumps(x)), copy.copy(x)]))),
        torch.randn(8, 256),
    )
    with ps.override("bf16"):
        model(x), model.first(x)
    assert [(type(tensor), vars(tensor)) for tensor in (x, *seen)] == [(torch.Tensor, {})] * 4


class Block(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.inner = torch.nn.Parameter(torch.randn(64, 64) / 8), torch.nn.Linear(64, 64)
        self.linear, self.wrap = linear, lambda function, x: function(x)

    def part(self, x):
        with ps.override("f16_f32"):
            x = self.linear(x, self.weight).sin()
        x = self.wrap(lambda x: self.inner(self.linear(x, self.weight).sin()).sin(), x)
        return ps.linear(x, self.weight, precision="tf32").sin()

    def forward(self, x):
        return self.wrap(self.part, x.sin())


def on_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def in_other_blocks(function):
    with ps.accelerate(), ps.override("f16"):
        function()


@both_devices
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward", ["within", "after", "on another thread", "in other blocks"])
@pytest.mark.parametrize("way", ["convert", "accelerate", "neither"])
def test_checkpointing_recomputes_as_forward_computed(device, reentrant, backward, way):
    model = torch.nn.Sequential(Block(ps.linear if way == "convert" else lambda x, w: x @ w.T)).to(device)
    model, x = convert(model) if way == "convert" else model, torch.randn(32, 64, device=device, requires_grad=True)

    def found():
        model.zero_grad()
        with ps.override("bf16,0=split"), ps.accelerate(model) if way == "accelerate" else ps.override():
            run = model(x).square().sum().backward
            if backward == "within":
                run()
        {"after": lambda run: run(), "on another thread": on_another_thread, "in other blocks": in_other_blocks}.get(
            backward, id
        )(run)
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    expected = found()
    model[0].wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    assert miss(found(), expected) < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_compiled_code(reentrant):
    layer, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), torch.randn(32, 64, requires_grad=True)
    compiled, found = torch.compile(layer, backend="aot_eager"), []
    for function in (compiled, functools.partial(checkpoint, compiled, use_reentrant=reentrant)):
        with ps.accelerate(), ps.override("bf16"):
            y = function(x)
        y.square().sum().backward()
        found.append(x.grad)
        x.grad = None
    assert torch.equal(*found)


def test_checkpointing_within_compiled_code():
    layer, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), torch.randn(32, 64)
    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with ps.accelerate(), ps.override("bf16"):
        losses = [function(x).square().sum() for function in (compiled, layer)]
    assert miss(*(gradients(loss, layer) for loss in losses)) < 1e-6


def test_the_composable_checkpoint():
    from torch.distributed._composable import checkpoint as composable

    plain, x = convert(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())), torch.randn(32, 64)
    models = plain, composable(copy.deepcopy(plain))
    with ps.override("bf16"):
        losses = [model(x).square().sum() for model in models]
    assert torch.equal(*map(gradients, losses, models))


def test_a_later_miss_at_the_same_site_does_not_change_a_recomputation(observed):
    w, x = torch.ones(64, 4096, requires_grad=True), torch.randn(64, 4096)

    def layer(x):
        with ps.override("bf16"):
            return ps.linear(x, w, op="layer", tolerance=1e-2).sin()

    y = checkpoint(layer, x, use_reentrant=False)
    layer(torch.tensor([1.003, -1.0]).repeat(64, 2048))
    y.sum().backward()
    first, later, again = (seen.decision.precision for seen in observed if seen.op == "layer")
    assert first == again != later
