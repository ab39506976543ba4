"""What a block gives each kind of product where no override speaks, and the program's own say in that."""

import contextlib

import pytest

import precision_select as ps
from precision_select import caches
from precision_select.diagnostics.advice import _advice_for

from ...support import run_python

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402

from ...torch_support import both_devices, counting_graphs, miss, needs_torch  # noqa: E402

ACCURATE, LOWERED = "split_f32", "bf16_f32"


def square(dtype=torch.float32, side=256):
    return torch.randn(side, side, dtype=dtype)


def ran(work, card, rules=None, model=None, fast=False):
    """For each product, by us its precision, and by PyTorch that in brackets."""
    with ps.accelerate(model, fast=fast), ps.override(rules, gpu=card), ps.record() as recording:
        work()
    rows = [row for row in recording.rows for _ in range(row["calls"])]
    return sorted(f"({row['precision']})" if row["passed_on"] else row["precision"] for row in rows)


@pytest.fixture(autouse=True)
def pytorchs_defaults():
    yield
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(AttributeError):
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("dtype", "by_default", "with_fast"),
    [
        (torch.float32, "(f32_f32)", "f16_f16"),
        (torch.bfloat16, "(bf16_f32)", "f16_f16"),
        (torch.float16, "(f16_f32)", "f16_f16"),
        (torch.complex64, "(f32_f32)", "(f32_f32)"),
        (torch.float64, "split_f64", "split_f64"),
        (torch.complex128, "split_f64", "split_f64"),
    ],
)
def test_each_type_on_a_geforce(slow_card, dtype, by_default, with_fast):
    x = square(dtype)
    assert (ran(lambda: x @ x, slow_card), ran(lambda: x @ x, slow_card, fast=True)) == ([by_default], [with_fast])


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (None, [ACCURATE, ACCURATE]),
        ("auto", [ACCURATE, ACCURATE]),
        ("class", [LOWERED, ACCURATE]),
        ("bf16", [LOWERED, ACCURATE]),
        ("f32", ["(f32_f32)", "(f32_f32)"]),
        ("require=f32", ["(f32_f32)", "(f32_f32)"]),
    ],
)
def test_overrides_beat_the_table(slow_h100, rules, expected):
    x, z = square(), square(torch.complex64)
    assert ran(lambda: (x @ x, z @ z), slow_h100, rules) == expected


@pytest.mark.parametrize("switch", ["f32", "f64"])
def test_the_off_switch_leaves_float64_to_pytorch(slow_card, switch):
    x = square(torch.float64)
    assert ran(lambda: x @ x, slow_card, switch, fast=True) == ["(f64_f64)"]


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.weight = torch.nn.Linear(256, 256), torch.nn.Parameter(square())

    def forward(self, x):
        y = self.linear(x) @ self.weight.T
        return y @ x


def test_only_the_named_models_layers_are_lowered(slow_h100):
    model, other, x = Layers(), Layers(), square()
    assert ran(lambda: model(x), slow_h100, model=model) == [LOWERED, LOWERED, ACCURATE]
    assert ran(lambda: other(x), slow_h100, model=model) == ran(lambda: model(x), slow_h100) == [ACCURATE] * 3
    assert ran(lambda: model(x), slow_h100, fast=True) == [LOWERED] * 3
    assert ran(lambda: (x @ model.weight, x[:200] @ other.weight), slow_h100, model=model) == [LOWERED, ACCURATE]


@pytest.mark.parametrize(("fast", "expected"), [(False, [LOWERED, LOWERED, ACCURATE]), (True, [LOWERED] * 3)])
def test_compiled_code_follows_the_same_table(slow_h100, observed, fast, expected):
    model, graphs = Layers(), []
    compiled = torch.compile(model, backend=counting_graphs(graphs), fullgraph=True)
    with torch.no_grad(), ps.override(gpu=slow_h100):
        with ps.accelerate(model, fast=not fast):
            compiled(square())
        observed.clear()
        with ps.accelerate(model, fast=fast):
            compiled(square())
    assert [seen.decision.precision for seen in observed] == expected


def test_an_inner_block_keeps_fast_and_the_models(slow_h100):
    model, x = Layers(), square()
    assert ran(ps.accelerate()(lambda: x @ x), slow_h100, fast=True) == [LOWERED]
    assert ran(ps.accelerate()(lambda: model(x)), slow_h100, model=model) == [LOWERED, LOWERED, ACCURATE]
    with pytest.raises(TypeError, match="fast must be True or False"):
        ps.accelerate(fast="no")


@pytest.mark.parametrize("given", [torch.float32, torch.float16])
@pytest.mark.parametrize(("dtype", "theirs"), [(torch.bfloat16, "(bf16_f32)"), (torch.float16, "(f16_f32)")])
def test_under_autocast_only_a_layer_gets_fp16_sums_and_those_are_short(slow_card, given, dtype, theirs):
    x, w, results = torch.ones(256, 4096, dtype=given), torch.ones(256, 4096, dtype=given), []
    x[:, 0] = 32768
    layer = torch.autocast("cpu", dtype)(lambda: results.append(F.linear(x, w)))
    product = torch.autocast("cpu", dtype)(lambda: results.append(x @ w.T))
    assert (ran(layer, slow_card), ran(product, slow_card)) == (["f16_f16"], [theirs])
    assert (results[0].float() - 36863).abs().max() < 2e-3 * 36863 and (results[1] == 36864).all()
    assert ran(product, slow_card, fast=True) == ran(layer, slow_card, "f16") == ["f16_f16"]


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@needs_torch(2, 7, reason="it has no flag for FP16 accumulation")
@both_devices
@pytest.mark.parametrize("how", ["eager", "compiled", "autocast"])
@pytest.mark.parametrize(("name", "rules"), [("lm_head", None), ("up", "require=f32_accumulate")])
def test_a_floor_holds_where_pytorch_would_sum_in_fp16(device, fp16_accumulation, how, name, rules):
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(4096, 64, bias=False, device=device, dtype=torch.float16))
    torch.nn.init.constant_(model[0].weight, 16)
    x = torch.full((64, 4096), 16.0, device=device, dtype=torch.float32 if how == "autocast" else torch.float16)
    x[:, 2048:] *= -1  # each half alone is beyond FP16
    run = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    card = None if device == "cuda" else "RTX 4090"
    override = ps.override(rules, gpu=card) if rules or card else contextlib.nullcontext()
    with ps.accelerate(model), override, torch.autocast(device, torch.float16, how == "autocast"), torch.no_grad():
        assert not run(x).any()
        with ps.record() as recording:
            assert not run(x).any()
    assert [(row["precision"][-4:], row["passed_on"]) for row in recording.rows] == [("_f32", None)]


@needs_torch(2, 7, reason="it has no flag for FP16 accumulation")
def test_what_pytorch_sums_in_fp16_already_is_left_to_it(slow_card, fp16_accumulation):
    x, model = square(torch.float16), torch.nn.Linear(256, 256, dtype=torch.float16)
    for keywords in ({}, {"fast": True}, {"model": model}, {"rules": "f16"}):
        assert ran(lambda: model(x), slow_card, **keywords) == ["(f16_f16)"]
    assert ran(lambda: model(x), slow_card, "f16_f32") == ["f16_f32"]


def test_a_required_floor_holds_against_reductions_in_16_bits(slow_h100):
    x = square(torch.bfloat16)
    assert ran(lambda: x @ x, slow_h100, "require=f32_accumulate") == ["bf16_f32"]
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    assert ran(lambda: x @ x, slow_h100, "require=f32_accumulate") == ["(bf16_f32)"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_of_an_accurate_product_are_accurate(slow_h100, slow_card, observed, dtype):
    a, b, weights = (square(dtype).requires_grad_() for _ in range(3))
    card, means = (slow_h100, ACCURATE) if dtype is torch.float32 else (slow_card, "split_f64")
    with ps.accelerate(), ps.override(gpu=card):
        caught = a @ b
    decision = ps.select(a, b, precision="accurate", gpu=card)
    for result in (caught, *(ps.matmul(a, b, precision=precision, gpu=card) for precision in ("accurate", decision))):
        observed.clear()
        assert (
            miss(torch.autograd.grad(result, (a, b), weights)[0], weights.double() @ b.double().T)
            < 20 * torch.finfo(dtype).eps
        )
        assert [(seen.decision.precision, seen.decision._method.certified) for seen in observed] == [(means, True)] * 2


def test_tf32_that_the_program_switched_on_stays(slow_h100):
    x = square()
    torch.set_float32_matmul_precision("high")
    assert ran(lambda: x @ x, slow_h100) == ["(tf32_f32)"]
    assert ran(lambda: x @ x, slow_h100, fast=True) == [LOWERED]
    assert ran(lambda: x @ x, slow_h100, "accurate") == [ACCURATE]


def highest():
    torch.set_float32_matmul_precision("highest")
    return contextlib.nullcontext()


@pytest.mark.parametrize("ask", [highest, lambda: torch.autocast("cpu", enabled=False)])
@pytest.mark.parametrize(
    ("rules", "expected"), [(None, ACCURATE), (0.1, ACCURATE), ("class", LOWERED), ("f16_f32", "f16_f32")]
)
def test_a_program_that_asks_for_fp32(slow_h100, observed, ask, rules, expected):
    model = Layers()

    def work():
        with ask():
            model.linear(square())

    assert ran(work, slow_h100, rules, model, fast=True) == [expected]
    assert ("the program asks for FP32" in observed[-1].decision.reason) == (expected == ACCURATE)


def test_its_request_ends_with_its_scope_and_counts_from_outside(slow_h100):
    x, in_fp32 = square(), torch.autocast("cpu", enabled=False)
    assert ran(lambda: (in_fp32(lambda: x @ x)(), x @ x), slow_h100, fast=True) == [LOWERED, ACCURATE]
    with in_fp32:
        assert ran(lambda: x @ x, slow_h100, fast=True) == [ACCURATE]
    assert ran(lambda: x @ x, slow_h100, fast=True) == [LOWERED]


@pytest.mark.parametrize(
    ("rules", "fast", "is_told"), [(None, True, True), ("class", True, False), (None, False, False)]
)
def test_a_flag_that_cancels_fast_is_named_with_the_override_that_beats_it(slow_h100, capsys, rules, fast, is_told):
    caches.clear()
    with ps.accelerate(fast=fast), ps.override(rules, gpu=slow_h100), ps.record() as recording:
        highest()
        x = square()
        x @ x @ x
    told = capsys.readouterr().err
    assert told.count("allow_tf32 = False") == told.count("PRECISION_SELECT=class") == is_told
    assert _advice_for(recording._tallies()[0].call, 1e6).name == ("LOWERED" if rules else "ASKED")


@needs_torch(2, 9, reason="PyTorch cannot show an earlier call")
def test_highest_from_before_the_block(slow_h100):
    highest()
    assert ran(lambda: square() @ square(), slow_h100, fast=True) == [ACCURATE]


def with_an_island(x):
    with torch.autocast("cpu", enabled=False):
        y = x @ x
    return (y @ x).sin()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("has_own_block", [False, True])
def test_a_recomputation_follows_the_forward_pass(slow_h100, observed, reentrant, has_own_block):
    function = ps.accelerate(fast=True)(with_an_island) if has_own_block else with_an_island
    with contextlib.nullcontext() if has_own_block else ps.accelerate(fast=True), ps.override(gpu=slow_h100):
        result = checkpoint(function, square().requires_grad_(), use_reentrant=reentrant)
    result.sum().backward()
    assert [seen.decision.precision for seen in observed if seen.op is None] == [ACCURATE, LOWERED] * 2


def test_a_block_that_is_recomputed_within_the_request(slow_h100, observed):
    def function(x):
        with torch.autocast("cpu", enabled=False), ps.accelerate(fast=True), ps.override(gpu=slow_h100):
            return (x @ x).sin()

    checkpoint(function, square().requires_grad_(), use_reentrant=False).sum().backward()
    assert {seen.decision.precision for seen in observed} == {ACCURATE}


def test_compiled_code_sees_the_request_inside_and_outside(slow_h100, observed):
    compiled = torch.compile(with_an_island, backend="aot_eager", fullgraph=True)
    with ps.accelerate(fast=True), ps.override(gpu=slow_h100):
        compiled(square())
        with torch.autocast("cpu", enabled=False):
            compiled(square())
    assert [seen.decision.precision for seen in observed] == [ACCURATE, LOWERED, ACCURATE, ACCURATE]


@pytest.mark.parametrize(("side", "expected"), [(256, "(f32_f32)"), (1536, ACCURATE)])
def test_a_product_is_taken_only_for_a_clear_gain(side, expected):
    x = square(side=side)
    assert ran(lambda: x @ x, "H100") == [expected]


def test_gradients_must_pay_for_their_host_time_too():
    x = square(side=1280)
    assert ran(lambda: x @ x, "H100") == [ACCURATE] and ran(lambda: x.requires_grad_() @ x, "H100") == ["(f32_f32)"]


def test_pytorchs_own_arithmetic_is_checked_only_under_a_tighter_tolerance():
    x = square(side=64)
    assert ran(lambda: x @ x, "H100", 1e-4) == ["(f32_f32)"]
    assert ran(lambda: x @ x, "H100", 1e-6)[0][0] != "("
    torch.set_float32_matmul_precision("high")
    assert ran(lambda: x @ x, "H100", 1e-2)[0][0] != "("


def test_what_cannot_gain_is_not_even_decided():
    code = """
import sys, torch, precision_select as ps
with ps.accelerate(fast=True):
    x = torch.ones(8, 8, dtype=torch.float64, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.addmm(x, x @ x, x), x.float() @ x.float()
print("cupy" in sys.modules, "pynvml" in sys.modules)
"""
    assert run_python(code).split()[0] == "False"
