"""What a timing needs of PyTorch, as far as the CPU shows it."""

import contextlib
import threading

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from precision_select.arrays.stand_ins import span  # noqa: E402
from precision_select.arrays.torch_tensors import TORCH  # noqa: E402


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "traced"])
def test_work_apart_is_unseen_and_takes_a_thread_only_under_a_tracer(monkeypatch, how):
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    found = []

    def work():
        w = torch.full((2, 2), 3.0, requires_grad=True)
        return TORCH.with_backward(lambda: w @ w, [w])()[0].tolist(), threading.current_thread()

    def function(x):
        if torch.is_grad_enabled() and not found:  # so a recomputation may differ from its forward pass
            found.append(TORCH.apart(work, 0))
        return x.tanh()

    x = torch.randn(4, requires_grad=True)
    if how == "traced":
        assert "mm" not in (run := make_fx(function)(x)).code
    else:
        run = function if how == "plain" else lambda x: checkpoint(function, x, use_reentrant=how == "reentrant")
    run(x).sum().backward()
    torch.testing.assert_close(x.grad, 1 - x.tanh().square())
    ((gradient, thread),) = found
    assert gradient == [[216.0] * 2] * 2 and (thread is threading.current_thread()) == (how != "traced")


def test_a_layout_gives_a_like_view():
    x = torch.randn(6, 10, dtype=torch.complex64, requires_grad=True)
    for view in (x, x.mH, x.real[1:, 3:], x.detach()[0].expand(3, 10)):
        layout, _ = TORCH.layout(view)
        like = TORCH.laid_out(torch.zeros(span(layout), dtype=view.dtype), layout)
        assert TORCH.layout(like)[0] == layout and like.is_leaf
        assert (like.stride(), like.is_conj(), like.requires_grad) == (
            view.stride(),
            view.is_conj(),
            view.requires_grad,
        )
    assert TORCH.layout(x)[1] == TORCH.layout(x.mH)[1] != TORCH.layout(x[1:])[1]
