"""`ps.accelerate` on PyTorch's own functions: what it takes, what it leaves, and for whom it holds."""

import asyncio
import copy
import itertools
import pickle
import random
import sys
import threading
import types

import numpy as np
import pytest

import precision_select as ps
from precision_select.runtime.recording import observers

from ...support import limit, run_python

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from ...torch_support import HAS_TORCHSCRIPT, Model, both_devices, counting_graphs, gradients, miss, precisions  # noqa: E402

# Of a (2, 24, 32), b (2, 32, 40) and c (40,).
CALLS = {
    "linear": lambda a, b, c: F.linear(a, b[0].T, c),
    "linear, by keywords": lambda a, b, c: F.linear(input=a, weight=b[0].T, bias=None),
    "matmul": lambda a, b, c: torch.matmul(a, b[0]),
    "matmul method": lambda a, b, c: a.matmul(other=b),
    "linalg.matmul": lambda a, b, c: torch.linalg.matmul(a[0, 0], b),
    "@": lambda a, b, c: a @ b,
    "reflected @": lambda a, b, c: b.__rmatmul__(a),
    "mm": lambda a, b, c: torch.mm(a[0], b[0]),
    "mm method": lambda a, b, c: a[0].mm(b[0]),
    "bmm": lambda a, b, c: torch.bmm(a, b),
    "bmm method": lambda a, b, c: a.bmm(b),
    "addmm": lambda a, b, c: torch.addmm(c, a[0], b[0]),
    "addmm method": lambda a, b, c: c[None].addmm(a[0], b[0], beta=2, alpha=-0.5),
    "baddbmm": lambda a, b, c: torch.baddbmm(c, batch1=a, batch2=b, beta=0.5),
    "baddbmm without c": lambda a, b, c: (c.detach() * torch.nan).baddbmm(a, b, beta=0, alpha=3),
    "einsum": lambda a, b, c: torch.einsum("bik,bkj->jbi", a, b),
    "einsum of three": lambda a, b, c: torch.einsum("...ik,...kj,j", [a, b, c]),
    "einsum by sublists": lambda a, b, c: torch.einsum(a, [0, 1, 2], b, [0, 2, 3], [1, 3]),
}


def operands(device, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in ((2, 24, 32), (2, 32, 40), (40,))]


def is_lowered():
    x = torch.full((4, 4), 1 + 2.0**-12)
    return bool((x @ torch.eye(4) == 1).all())


@both_devices
@pytest.mark.parametrize("name", CALLS)
def test_each_product_is_taken_with_its_gradients(device, name):
    call, tensors = CALLS[name], [x.requires_grad_() for x in operands(device)]
    wide = [x.detach().double().requires_grad_() for x in tensors]
    with ps.accelerate(), ps.override("bf16"):
        result = call(*tensors)
    exact, own = call(*wide), call(*tensors)
    assert (result.dtype, result.is_contiguous()) == (own.dtype, own.is_contiguous())
    assert 3e-4 < miss(result, exact) < 2 * limit("bf16_f32")
    upstream = torch.randn_like(exact)
    found, wanted = (torch.autograd.grad(y, x[:2], upstream) for y, x in ((result, tensors), (exact, wide)))
    assert max(map(miss, found, wanted)) < 2 * limit("bf16_f32")


@both_devices
@pytest.mark.parametrize("name", CALLS)
def test_each_product_is_taken_in_compiled_code(device, name):
    tensors, graphs = operands(device), []
    compiled = torch.compile(CALLS[name], fullgraph=True, backend=counting_graphs(graphs))
    with ps.override("bf16"):
        before = compiled(*tensors)
        with ps.accelerate():
            assert miss(compiled(*tensors), CALLS[name](*tensors)) < 1e-6 < miss(compiled(*tensors), before)
        assert torch.equal(compiled(*tensors), before)
    # A layer may have been handed over to PyTorch, as BF16 operands.
    assert ["precision_select" in graph.code or "bfloat16" in graph.code for graph in graphs] == [False, True]


@both_devices
@pytest.mark.parametrize(
    ("rules", "dtype"),
    [("f32", "float32"), ("bf16", "float64"), ("bf16", "complex64"), (None, "bfloat16"), (None, "float32")],
)
def test_what_would_not_change_is_pytorchs_own(device, rules, dtype, observed):
    tensors = operands(device, getattr(torch, dtype))
    for call in CALLS.values():
        with ps.accelerate(), ps.override(rules):
            result = call(*tensors)
        assert torch.equal(result, call(*tensors))
    assert len(observed) >= len(CALLS) and not any(seen.plan for seen in observed)


@both_devices
def test_a_number_lowers_float64(device):
    a, b = torch.randn(2, 512, 512, device=device, dtype=torch.float64)
    with ps.accelerate(), ps.override(1e-4, gpu="rtx4090"):
        result = a @ b
    assert result.dtype == torch.float64 and 1e-10 < miss(result, a @ b) < 1e-4


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    if not torch.is_tensor(result) or result.is_meta:
        return repr(result)
    return type(result), result.dtype, (result.to_padded_tensor(0) if result.is_nested else result.to_dense()).tolist()


class Reflecting:
    def __rmatmul__(self, other):
        return "reflected"


LEFT_ALONE = {
    "integers": lambda a: a.long() @ a.long(),
    "sparse": lambda a: torch.mm(a.to_sparse(), a),
    "sparse rows": lambda a: a.to_sparse_csr() @ a,
    "nested": lambda a: F.linear(torch.nested.nested_tensor([a, a[1:]]), a),
    "jagged": lambda a: F.linear(torch.nested.nested_tensor([a, a[1:]], layout=torch.jagged), a),
    "meta": lambda a: a.to("meta") @ a.to("meta"),
    "out": lambda a: torch.matmul(a, a, out=torch.empty(0)),
    "mixed types": lambda a: a @ a.half(),
    "bias of another type": lambda a: F.linear(a, a, a[0].double()),
    "bias that broadcasts": lambda a: F.linear(a, a, a),
    "vector weight": lambda a: F.linear(a, a[0]),
    "shapes": lambda a: a @ a[1:],
    "scalar": lambda a: a[0, 0] @ a,
    "scalar on the right": lambda a: a @ a[0, 0],
    "rank": lambda a: torch.mm(a[None], a),
    "batches": lambda a: torch.bmm(a[None], a.expand(2, 4, 4)),
    "addend": lambda a: torch.addmm(a[1:], a, a),
    "alpha of 0": lambda a: torch.addmm(a, a * torch.inf, a, alpha=0),
    "tensor alpha": lambda a: torch.addmm(a, a, a, alpha=torch.tensor(2.0)),
    "one term": lambda a: a[:, :1] @ a[:1],
    "keyword": lambda a: torch.matmul(a, b=a),
    "too few": lambda a: torch.mm(a),
    "NumPy": lambda a: a.numpy() @ a.numpy(),
    "list": lambda a: torch.matmul(a, a.tolist()),
    "reflected": lambda a: a @ Reflecting(),
    "einsum's labels": lambda a: torch.einsum("iä,äk", a, a),
    "einsum's result": lambda a: torch.einsum("ij,jk->iz", a, a),
    "einsum's repeated result": lambda a: torch.einsum("ij,jk->ii", a, a),
    "einsum's shapes": lambda a: torch.einsum("ij,jk", a, a[1:]),
    "einsum's diagonal": lambda a: torch.einsum("iij,jk", a[None], a),
    "einsum without a sum": lambda a: torch.einsum("ij,ij->ij", a, a),
    "attention's shapes": lambda a: F.scaled_dot_product_attention(a[None], a[None, :, 1:], a[None]),
    "attention's mask": lambda a: F.scaled_dot_product_attention(a[None], a[None], a[None], a[1:]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_results_and_errors_are_pytorchs_own_for_what_we_do_not_take(name):
    a = torch.randn(4, 4)
    with ps.accelerate(), ps.override("bf16"):
        inside = outcome(lambda: LEFT_ALONE[name](a))
    assert inside == outcome(lambda: LEFT_ALONE[name](a))


def test_a_bad_setting_is_not_passed_over(monkeypatch):
    a = torch.ones(4, 4)
    with ps.accelerate(), ps.override(1e-12), pytest.raises(ValueError, match="tolerance must be at least"):
        a @ a
    monkeypatch.setenv("PRECISION_SELECT", "nonsense")
    with ps.accelerate(), pytest.raises(ValueError, match="each value in PRECISION_SELECT"):
        a @ a


def test_random_contractions():
    draw, taken = random.Random(0), 0
    for _ in range(300):
        sizes = {label: draw.choice((1, 2, 3)) for label in "abcdE"}
        terms = ["".join(draw.choices(list(sizes), k=draw.randint(0, 4))) for _ in range(draw.randint(2, 4))]
        own_sizes = [{label: size if draw.random() < 0.9 else 1 for label, size in sizes.items()} for _ in terms]
        tensors = [
            torch.randint(-2, 3, [own[x] for x in term]).float() for own, term in zip(own_sizes, terms, strict=True)
        ]
        labels = sorted(set("".join(terms)))
        equation = ",".join(terms) + draw.choice(
            ("", "->" + "".join(draw.sample(labels, draw.randint(0, len(labels)))))
        )
        with ps.accelerate(), ps.override("f64"), observers.observing((seen := []).append):
            result = torch.einsum(equation, *tensors)
        taken += bool(seen)
        assert torch.equal(result, torch.einsum(equation, *tensors)), equation
    assert taken > 50


@both_devices
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rules", ["class", "f32", "f16"])
def test_results_have_autocasts_type(device, dtype, rules):
    tensors = operands(device)
    tensors[0] = tensors[0].to(dtype := getattr(torch, dtype))
    for name, call in CALLS.items():
        with torch.autocast(device, dtype):
            own = call(*tensors)
            with ps.accelerate(), ps.override(rules, gpu="h100"):
                result = call(*tensors)
        assert result.dtype == own.dtype, name
        assert miss(result, call(*(x.double() for x in tensors))) < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("card", "columns", "is_taken"), [("h100", 64, False), ("h100", 63, True), ("rtx4090", 64, True)]
)
def test_autocast_keeps_what_we_would_run_as_it_does(card, columns, is_taken):
    x, w = torch.randn(128, 64, requires_grad=True), torch.randn(columns, 64)
    with ps.accelerate(), ps.override("class", gpu=card), torch.autocast("cpu"):
        assert (F.linear(x, w).grad_fn.name() == "DifferentiableProductBackward") == is_taken


def test_a_card_can_be_previewed_with_the_models_names(observed):
    model = Model()
    with ps.accelerate(model), ps.override("class,*.down_proj=f32", gpu="rtx4090"), ps.accelerate():
        model(torch.arange(4))
    assert precisions(observed) == {"mlp.up_proj": "f16_f16", "mlp.down_proj": "f32_f32", "lm_head": "bf16_f32"}


def test_a_product_outside_a_model_has_its_site(observed):
    a = torch.ones(4, 4)
    with ps.accelerate(), ps.override("*has_its_site:*=bf16"):
        a @ a, torch.einsum("ij,jk", a, a)
    assert {seen.decision.precision for seen in observed} == {"bf16_f32"}


@pytest.mark.gpu
def test_a_floor_holds_over_pytorchs_tf32_flag(monkeypatch):
    a = torch.randn(512, 512, device="cuda")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with ps.accelerate(), ps.override(require="f32"):
        result = a @ a
    assert miss(result, a.double() @ a.double()) < limit("f32_f32") < miss(a @ a, result)


def namespaces():
    owners = torch, F, torch.linalg, torch.Tensor, torch._C._nn, torch._VF, torch.backends.mha
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], list(sys.meta_path)


def test_pytorch_is_as_it_was_afterwards(monkeypatch):
    with ps.accelerate():
        pass
    before, block = namespaces(), ps.accelerate()
    user = types.ModuleType("a_users_module")
    user.product = torch.matmul
    monkeypatch.setitem(sys.modules, user.__name__, user)
    a = torch.randn(4, 4)
    with pytest.raises(KeyError), ps.override("bf16"), block:
        with block:
            kept = torch.matmul
        assert is_lowered() and torch.equal(user.product(a, a), ps.matmul(a, a))
        raise KeyError
    assert namespaces() == before and user.product is torch.matmul
    with ps.override("bf16"):
        assert torch.equal(kept(a, a), a @ a) and not is_lowered()


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_replacement_passes_for_its_original():
    def scripted(x):
        return F.linear(torch.matmul(x, x), x)

    original, a = torch.mm, torch.randn(4, 4)
    with ps.accelerate():
        assert torch.mm in {original} and torch.mm.__name__ == "mm"
        assert copy.deepcopy(torch.mm) == original
        assert pickle.loads(pickle.dumps(F.linear)) == F.linear
        assert not HAS_TORCHSCRIPT or torch.equal(torch.jit.script(scripted)(a), scripted(a))
        assert torch.equal(torch.fx.symbolic_trace(scripted)(a), scripted(a))


def test_modes_and_subclasses_have_their_word():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            return 2 * result if function is F.linear else result

    class Tagged(torch.Tensor):
        pass

    a = torch.randn(4, 4)
    with ps.accelerate(), ps.override("bf16"):
        lowered = F.linear(a, a)
        with Doubling(), torch.device("cpu"):
            doubled = F.linear(a, a)
            with ps.override("f32"):
                passed_on = F.linear(a, a)
        tagged = F.linear(a, a.as_subclass(Tagged))
    assert torch.equal(doubled, 2 * lowered) and torch.equal(passed_on, 2 * F.linear(a, a))
    assert type(tagged) is Tagged and torch.equal(tagged, lowered)


def test_it_holds_for_its_own_thread_and_task():
    found = {}

    def look(name):
        with ps.override("bf16"):
            found[name] = is_lowered()

    async def later(name, event):
        await event.wait()
        look(name)

    async def main():
        during, after = asyncio.Event(), asyncio.Event()
        beside = asyncio.create_task(later("another task", during))
        with ps.accelerate():
            outliving = asyncio.create_task(later("a task that outlives the block", after))
            during.set()
            await beside
            (thread := threading.Thread(target=look, args=["another thread"])).start()
            thread.join()
            look("own")
        after.set()
        await outliving

    asyncio.run(main())
    assert [name for name in found if found[name]] == ["own"] and len(found) == 4


def test_it_decorates_functions_coroutines_and_generators():
    @ps.accelerate()
    def generator():
        yield is_lowered()
        yield is_lowered()

    @ps.accelerate()
    async def coroutine():
        await asyncio.sleep(0)
        return is_lowered()

    with ps.override("bf16"):
        assert [(inside, is_lowered()) for inside in generator()] == [(True, False)] * 2
        assert asyncio.run(coroutine()) and ps.accelerate()(is_lowered)()
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module or None.*write @ps.accelerate\(\)"):
        ps.accelerate(is_lowered)


def test_pytorch_is_hooked_when_it_is_imported_and_not_before():
    code = """
import sys, precision_select as ps
with ps.accelerate(), ps.override("bf16"):
    print("torch" in sys.modules)
    import torch
    x = torch.full((2, 2), 1.001)
    square = torch.compile(lambda x: x @ x, fullgraph=True, backend="aot_eager")
    print((x @ x).max().item(), square(x).max().item())
print((x @ x).max().item() > 2, square(x).max().item() > 2, type(torch.__spec__.loader).__name__)
"""
    assert run_python(code).split() == ["False", "2.0", "2.0", "True", "True", "SourceFileLoader"]


@pytest.mark.parametrize("model", [None, torch.nn.Identity()])
def test_a_block_within_compiled_code(model):
    def function(x):
        with ps.override("bf16"), ps.accelerate(model):
            y = square(x)
        return y, square(x)

    def square(x):
        return x @ x

    x = torch.randn(8, 8)
    assert all(map(torch.equal, torch.compile(function, backend="aot_eager")(x), function(x)))
    with ps.override("bf16"):
        assert torch.equal(torch.compile(ps.accelerate(model)(square), backend="aot_eager")(x), ps.matmul(x, x))


def test_layers_that_are_compiled_one_by_one_keep_their_names(observed):
    layers = [torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in range(3)]
    model = torch.nn.Sequential(*(torch.compile(layer, backend="aot_eager") for layer in layers))
    with ps.accelerate(model), ps.override("bf16,1.0=f16"):
        model(torch.randn(4, 8, requires_grad=True))
    assert [seen.decision.precision for seen in observed] == ["bf16_f32", "f16_f16", "bf16_f32"]


def test_a_compiled_function_takes_the_name_of_the_module_that_calls_it(observed):
    square = torch.compile(lambda x: x @ x, backend="aot_eager")
    kind = type("Square", (torch.nn.Module,), {"forward": lambda self, x: square(x)})
    model = torch.nn.Sequential(kind(), kind())
    with ps.accelerate(model), ps.override("bf16,1=f16"):
        model(torch.randn(8, 8))
    assert precisions(observed) == {"0": "bf16_f32", "1": "f16_f16"}


@both_devices
@pytest.mark.slow
def test_inductor_leaves_alone_what_was_passed_on(device):
    model, ids = Model().to(device), torch.arange(40, device=device).reshape(2, 20)
    with ps.accelerate(model), ps.override("bf16,*_proj=f32"):
        compiled, eager = (gradients(each(ids).square().sum(), model) for each in (torch.compile(model), model))
    assert miss(compiled, eager) < 2e-4


def test_a_compilers_own_products_are_left_alone():
    def rewriting(graph, inputs):
        assert "precision_select" not in make_fx(lambda x: torch.einsum("ij,jk", x @ x, x))(*inputs).code
        return graph

    with ps.accelerate(), ps.override("bf16"):
        torch.compile(lambda x: x.sin(), backend=rewriting)(torch.ones(4, 4))


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_is_right_for_other_tensors_and_settings(name):
    for rules, tensors in itertools.product(("bf16", "f32", None, "f16_f32"), (operands("cpu"), operands("cpu"))):
        with ps.accelerate(), ps.override(rules):
            result = CALLS[name](*tensors)
        assert (1e-4 < miss(result, CALLS[name](*tensors)) < 1e-2) == (rules in ("bf16", "f16_f32"))


def test_a_verdict_does_not_outlast_what_it_rests_on():
    a, b = torch.randn(2, 4, 4)
    with ps.accelerate(), ps.override("bf16"):
        a @ a, a.to_sparse() @ b
        assert torch.equal(a @ b, ps.matmul(a, b)) and torch.equal(a.to_sparse() @ b, torch.sparse.mm(a.to_sparse(), b))
        with torch.autocast("cpu"):
            assert (a @ b).dtype == torch.bfloat16
    with ps.accelerate(), ps.override("*.lowered:*=bf16"):

        def lowered():
            return a @ b

        assert not torch.equal(a @ b, lowered())


def test_export_and_transforms_within_a_block():
    model, ids = Model(), torch.arange(12).reshape(3, 4)
    with ps.accelerate(model), ps.override("bf16,*.up_proj=f32"):
        expected = model(ids)
        program = torch.export.export(model, (ids,), strict=False).run_decompositions()
        assert miss(torch.vmap(model)(ids), expected) < 1e-6
    assert miss(program.module()(ids), expected) < 1e-6 < miss(model(ids), expected)


@pytest.mark.slow
def test_a_strict_export_says_that_it_has_no_names():
    model = Model()
    with ps.accelerate(model), ps.override("bf16"), pytest.warns(UserWarning, match="needs strict=False"):
        torch.export.export(model, (torch.arange(4),), strict=True)


def test_numpy_is_never_touched():
    a = np.full((4, 4), 1.001, "f")
    with ps.accelerate(), ps.override("bf16"):
        assert (a @ a).min() > 4
