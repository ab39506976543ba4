"""PyTorch's private names mean what we take them to. The tests of the compiler and of checkpointing hold the rest."""

import re
import sys

import pytest

from precision_select.versions import version_of

from ..support import ROOT

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from precision_select.arrays import torch_internals as internals  # noqa: E402


def within(wrapper, question):
    answers = []
    wrapper(lambda x: answers.append(question()) or x * 2)(torch.ones(2, requires_grad=True))
    return answers[0]


def under(context):
    def wrap(function):
        def run(x):
            with context():
                return function(x)

        return run

    return wrap


@pytest.mark.parametrize(
    ("wrapper", "intercepted", "traced"),
    [
        (under(torch.no_grad), False, False),
        (under(lambda: torch.device("cpu")), False, False),
        (under(lambda: FlopCounterMode(display=False)), True, False),
        (under(torch.autograd.forward_ad.dual_level), True, False),
        (torch.vmap, True, False),
        (make_fx, True, True),
        (lambda function: make_fx(function, pre_dispatch=True), True, True),
    ],
)
def test_who_is_looking_on(wrapper, intercepted, traced):
    assert within(wrapper, lambda: (internals.is_intercepted(), internals.is_traced())) == (intercepted, traced)


def test_where_checkpointing_is_suspected():
    for reentrant in (False, True):
        assert within(lambda f, r=reentrant: lambda x: checkpoint(f, x, use_reentrant=r), internals.may_be_checkpointed)
    for mode in (torch.no_grad, torch.inference_mode, *[torch.enable_grad] * (version_of("torch") >= (2, 8))):
        assert not within(under(mode), internals.may_be_checkpointed)


def test_a_checkpoint_can_forget_what_was_saved():
    passes = []

    def function(x):
        if not passes:
            forget = next(internals.checkpoints_of(sys._getframe(), within.__code__)).mark()
            passes.append(x[:1].exp().sum().item())
            forget()
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    assert torch.equal(torch.autograd.grad(checkpoint(function, x, use_reentrant=False).sum(), x)[0], x.cos())


def test_a_backward_pass_is_told_from_the_rest():
    x, passes = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: passes.append(internals.backward_pass()))
    x.backward()
    assert passes[0] >= 0 and internals.backward_pass() == -1


def test_which_gradients_are_wanted():
    answers = []

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, number, b, fixed):
            return a + b

        @staticmethod
        def backward(ctx, gradient):
            answers.append(internals.wanted_gradients(ctx, (True, False, True, True)))
            return gradient, None, gradient, None

    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    twice = b * 2
    total, other = (Sum.apply(a, 1, twice, torch.ones(())) for _ in range(2))
    for asked in ([a], [b], [twice], [a, b]):
        torch.autograd.grad(other, asked, retain_graph=True)
    other.backward(retain_graph=True)
    total.grad_fn.apply(torch.ones(()))
    (outer := a * 2).register_hook(lambda gradient: total.grad_fn.apply(gradient)[0])
    outer.backward()
    assert [(of_a, of_b) for of_a, _, of_b, _ in answers] == [(True, False), *[(False, True)] * 2, *[(True, True)] * 4]
    assert not any(answer[1] or answer[3] for answer in answers)


def test_no_other_module_has_private_names():
    private = re.compile(r"\b(torch|forward_ad|tensor)(?!\.ops)(\.\w+)*\._(?!_)\w+|def _apply\(self")
    found = {path.name for path in (ROOT / "precision_select").rglob("*.py") if private.search(path.read_text())}
    # `libraries.py` names the compiler's module only to wait for its import.
    assert found == {"torch_internals.py", "libraries.py"}


@pytest.mark.gpu
def test_the_current_stream():
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert internals.current_stream(0) == stream.cuda_stream
