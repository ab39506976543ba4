"""A recomputation saves what its forward pass did, and a lack of memory changes no gradient."""

import contextlib
import functools
import gc
import weakref

import pytest

import precision_select as ps
from precision_select.runtime.routes import Route
from precision_select.versions import version_of

from ...support import run_python

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from precision_select.accelerating.torch import attention  # noqa: E402
from precision_select.torch import fallback  # noqa: E402

from ...torch_support import both_devices, miss  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten
checkpointed = functools.partial(checkpoint, use_reentrant=False)
LIMITS = {"accurate": 1e-5, "bf16": 2e-2, "f16": 2e-2}


@pytest.fixture
def products(monkeypatch):
    """It counts the products that we try, and those whose numbers are in `failing` lack memory."""
    run = Route.run

    def counted(route, *arguments):
        counted.tried += 1
        if counted.tried in counted.failing:
            raise torch.OutOfMemoryError
        return run(route, *arguments)

    counted.tried, counted.failing = 0, ()
    monkeypatch.setattr(Route, "run", counted)
    return counted


def layers(device="cpu", bias=True):
    first, second = (torch.nn.Linear(256, 256, bias, device) for _ in range(2))
    return torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh())


def worst_miss(loss, exact_loss, *inputs):
    found, exact = (torch.autograd.grad(x, inputs) for x in (loss, exact_loss))
    return max(map(miss, found, exact))


@both_devices
@pytest.mark.parametrize("rules", LIMITS)
@pytest.mark.parametrize("shape", [(256, 256), (4, 64, 256)])
@pytest.mark.parametrize("failing", [(2,), (3,), (4,), (5, 6), range(1, 99)])
def test_any_product_of_a_step_may_lack_memory(slow_h100, products, device, rules, shape, failing):
    model, x = layers(device), torch.randn(shape, device=device, requires_grad=True)
    products.failing = failing
    with ps.accelerate(), ps.override(rules, gpu=slow_h100), ps.record() as recording:
        loss = checkpointed(model, x).sum()
        assert worst_miss(loss, ps.override("f32")(model)(x).sum(), x, *model.parameters()) < LIMITS[rules]
    assert any("no memory" in str(row["passed_on"]) for row in recording.rows)


@both_devices
@pytest.mark.parametrize("rules", LIMITS)
def test_a_backward_pass_may_lack_memory(slow_h100, products, monkeypatch, device, rules):
    monkeypatch.setattr(fallback, "_TILE_VALUES", 5000)
    model, x = layers(device), torch.randn(3, 100, 256, device=device, requires_grad=True)
    with ps.accelerate(), ps.override(rules, gpu=slow_h100), ps.record():
        loss = model(x).sum()
        products.tried, products.failing = 0, range(99)
        assert worst_miss(loss, ps.override("f32")(model)(x).sum(), x, *model.parameters()) < LIMITS[rules]
    assert products.tried


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("a", "b"), [((3, 1, 40, 50), (2, 50, 30)), ((50,), (2, 50, 30)), ((90, 50), (50,))])
def test_pytorch_stands_in_for_any_product(products, monkeypatch, a, b, dtype):
    monkeypatch.setattr(fallback, "_TILE_VALUES", 50)
    a, b, products.failing = torch.randn(a), torch.randn(b), range(99)
    c, left, right = torch.randn(30, dtype=dtype), *torch.randn(2, 2, 30, 30, dtype=dtype)
    with ps.accelerate(), ps.override("f16"):
        with torch.autocast("cpu", torch.float16):
            assert miss(a @ b, aten.matmul(a.double(), b.double())) < 1e-3
        found = torch.baddbmm(c, 300 * left, 300 * right, alpha=1e-5, beta=2)
    assert miss(found, 0.9 * left.double() @ right.double() + 2 * c) < 2e-3 and products.tried == 2


def test_the_error_stands_where_pytorch_is_less_accurate_than_was_asked(products):
    x = torch.randn(64, 64, requires_grad=True)
    with ps.accelerate(), ps.override("f64"):
        loss, products.failing = (x @ x).sum(), range(99)
        for work in (loss.backward, lambda: x @ x, lambda: ps.matmul(x, x, precision="bf16")):
            with pytest.raises(torch.OutOfMemoryError):
                work()


def test_attention_that_fails_halfway_is_pytorchs_in_both_passes(monkeypatch):
    in_type, x = attention.in_type, torch.randn(2, 4, 32, 32, requires_grad=True)

    def failing(*arguments):
        monkeypatch.undo()
        in_type(*arguments)
        raise torch.OutOfMemoryError

    def layer(x):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x).tanh()

    monkeypatch.setattr(attention, "in_type", failing)
    with ps.accelerate(), ps.override("bf16"):
        loss = checkpointed(layer, x).sum()
    assert worst_miss(loss, layer(x).sum(), x) == 0


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(AttributeError):
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("change", [tf32, ps.record, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_what_changes_between_the_passes_changes_no_gradient(slow_h100, products, change, when, is_nested):
    model, x = layers(), torch.randn(256, 256, requires_grad=True)
    inner = functools.partial(checkpointed, model) if is_nested else model
    with change() if when == "forward" else contextlib.nullcontext(), ps.accelerate(), ps.override(gpu=slow_h100):
        loss = checkpointed(lambda x: inner(x @ x / 16).sin(), x).sum()
    assert products.tried == (0 if (change, when) == (tf32, "forward") else 3)
    with change() if when == "backward" else contextlib.nullcontext():
        assert worst_miss(loss, model(x @ x / 16).sin().sum(), x, *model.parameters()) < 1e-5


def test_products_of_one_shape_keep_their_own_ways(slow_card):
    model, x = layers(), torch.randn(256, 256, requires_grad=True)

    def function(x):  # only the one with a parameter is lowered
        return ((x.sin() @ x.cos() / 16).tanh() @ model[0].weight).tanh()

    with ps.accelerate(model), ps.override(gpu=slow_card):
        loss = checkpointed(function, x).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(loss, x, retain_graph=True)[0])
    assert 1e-4 < worst_miss(loss, function(x).sum(), x) < 1e-2


def test_a_journal_keeps_no_tensor_alive():
    model = layers()
    with ps.accelerate(), ps.override("bf16"):
        checkpointed(model, torch.randn(8, 256, requires_grad=True)).sum().backward()  # PyTorch's first call has cycles
        x = torch.randn(8, 256, requires_grad=True) * 2
        gc.disable()
        try:
            checkpointed(model, x).sum().backward()
            alive, x = weakref.ref(x), None
            assert alive() is None
        finally:
            gc.enable()


def saving(*operators):
    def policy(context, operator, *arguments, **keywords):
        if operator in operators:
            policy.shapes.add(tuple(arguments[-1].shape))
        return CheckpointPolicy.MUST_SAVE if operator in operators else CheckpointPolicy.PREFER_RECOMPUTE

    policy.shapes = set()
    return policy


@both_devices
@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("bias", "operator", "count"),
    [(False, aten.mm.default, 6), (True, aten.addmm.default, 6), (False, aten.bmm.default, 8)],
)
def test_a_selective_policy_sees_pytorchs_operators(products, device, how, bias, operator, count):
    model, x = layers(device, bias), torch.randn(2, 16, 256, device=device, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy := saving(operator))

    def step(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum()

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if how == "compiled" else step
    with ps.accelerate(), ps.override("bf16"):
        loss = run(x)
    assert 1e-4 < worst_miss(loss, model(x).sum(), x, *model.parameters()) < 2e-2
    assert policy.shapes == ({(256, 256)} if count == 6 else set())
    if how == "eager" or (count == 6 and version_of("torch") >= (2, 8)):
        assert products.tried == count
    else:  # the compiler may keep more than it is told to, and before 2.8 it does not hear the policy's answer
        assert products.tried in (7, 8)


def test_a_selective_policy_may_keep_a_batch(products):
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.bmm.default])
    with ps.override("bf16"):
        loss = checkpoint(lambda x: ps.matmul(x, x).tanh(), x, use_reentrant=False, context_fn=contexts).sum()
    assert worst_miss(loss, (x @ x).tanh().sum(), x) < 5e-2 and products.tried == 3


@both_devices
@pytest.mark.parametrize("rules", LIMITS)
def test_a_gradient_that_nobody_asked_for_takes_no_product(slow_h100, products, device, rules):
    model, x = layers(device), torch.randn(256, 256, device=device, requires_grad=True)
    with ps.accelerate(), ps.override(rules, gpu=slow_h100), ps.record():
        found = torch.autograd.grad(model(x).sum(), x)[0]
    assert products.tried == 4 and miss(found, torch.autograd.grad(model(x).sum(), x)[0]) < LIMITS[rules]


TIGHT_STEP = """
import contextlib, sys, torch, precision_select as ps
from torch.utils.checkpoint import checkpoint
way, kind = sys.argv[1:]
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(2)))
x = torch.randn(16384, 4096 if kind != "cdist" else 512, device="cuda", requires_grad=True)
function = {
    "plain": model,
    "checkpointed": lambda x: checkpoint(model, x, use_reentrant=False),
    "cdist": lambda x: torch.cdist(x, x + 1),
}[kind]

def step(block):
    with block:
        y = function(x)
    return torch.autograd.grad(y, x, y.detach())[0].cpu()

exact = step(contextlib.nullcontext())
torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
step(contextlib.nullcontext())
allowed = torch.cuda.max_memory_reserved() + 2**25
torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
found = step(ps.accelerate(fast=way == "fast"))
print(float((found - exact).norm() / exact.norm()), torch.cuda.memory_stats()["num_ooms"])
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "checkpointed", "cdist"])
@pytest.mark.parametrize(("way", "limit"), [("default", 1e-4), ("fast", 1e-2)])
def test_a_step_that_just_fits_without_us_fits_with_us(way, limit, kind):
    error, failures = map(float, run_python(TIGHT_STEP, way, kind).split())
    assert error < limit and (failures or way == "fast" or kind == "cdist")
