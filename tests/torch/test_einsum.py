"""`ps.einsum` and `ps.tensordot` on tensors."""

import random

import pytest

import precision_select as ps

from ..runtime.einsum.test_einsum import FOLDED, random_equation
from ..support import limit, smoothed_differences

torch = pytest.importorskip("torch")

from ..torch_support import both_devices, counting_graphs, miss  # noqa: E402


@both_devices
def test_random_equations_and_their_gradients(device):
    draw = random.Random(1)
    for _ in range(100):
        equation, arrays = random_equation(draw)
        tensors = [torch.tensor(x, device=device, requires_grad=True) for x in arrays]
        result, exact = ps.einsum(equation, *tensors), torch.einsum(equation, *(x.double() for x in tensors))
        upstream = torch.randint(-2, 3, exact.shape, device=device)
        found, wanted = (torch.autograd.grad(y, tensors, upstream.to(y.dtype)) for y in (result, exact))
        assert result.dtype == torch.float32 and torch.equal(result, exact), equation
        assert all(map(torch.equal, found, wanted)), equation


@both_devices
@pytest.mark.parametrize("equation", FOLDED)
@pytest.mark.parametrize("records", [False, True])
def test_lowered_with_transposed_operands(device, equation, records, observed):
    a, b = (torch.randn(8, 8, 8, 8, device=device, requires_grad=records) for _ in range(2))
    result, exact = ps.einsum(equation, a, b, precision="f16"), torch.einsum(equation, a.double(), b.double())
    assert 1e-4 < miss(result, exact) < limit("f16_f16")
    if records:
        found, wanted = (torch.autograd.grad((y**2).sum(), (a, b)) for y in (result, exact))
        assert max(map(miss, found, wanted)) < 2 * limit("bf16_f32")
    elif device == "cuda":
        assert "FOLDED" in dict(observed[0].plan.steps[0].kernel.macros)


@both_devices
def test_second_derivatives_and_complex_values(device):
    a, b = (torch.randn(2, 3, 2, dtype=torch.complex128, device=device, requires_grad=True) for _ in range(2))
    for call in (lambda a, b: ps.einsum("iji,kjl,m->lk", a, b.conj(), a[0, 0]), lambda a, b: ps.tensordot(a, b, 1)):
        assert torch.autograd.gradcheck(call, (a, b), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(call, (a, b))


@both_devices
def test_compiled_and_mapped(device):
    def call(a, b):
        first = ps.einsum("icjd,acbd->ijab", a, b, precision="bf16")
        return first + ps.tensordot(a, b, ([1, 3], [1, 3])) + ps.einsum(a, [0, 1, 2, 3], b, [4, 1, 5, 3], [0, 2, 4, 5])

    graphs = []
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counting_graphs(graphs))
    for size in (5, 7):
        a, b = torch.randn(size, 4, 3, 6, device=device, requires_grad=True), torch.randn(2, 4, 9, 6, device=device)
        exact = 3 * torch.einsum("icjd,acbd->ijab", a.double(), b.double())
        assert 1e-4 < miss(result := compiled(a, b), exact) < limit("bf16_f32")
        assert miss(*(torch.autograd.grad((y**2).sum(), a)[0] for y in (result, exact))) < limit("bf16_f32")
    assert len(graphs) == 1
    assert miss(torch.vmap(call, (0, None))(torch.stack([a, a]), b)[1], exact) < limit("bf16_f32")


@both_devices
@pytest.mark.parametrize("equation", ["ij,jk->ki", "ij,jk->ij"])
def test_out_is_refused_where_gradients_are_recorded(device, equation):
    a, out = torch.randn(4, 4, device=device, requires_grad=True), torch.zeros(4, 4, device=device)
    with pytest.raises(ValueError, match="out must be left out"):
        ps.einsum(equation, a, a, out=out)
    assert not out.any()
    with torch.no_grad():
        assert ps.einsum(equation, a, a, out=out) is out and miss(out, torch.einsum(equation, a, a)) < 1e-6


@both_devices
@pytest.mark.parametrize("way", ["ours", "compiled", "caught einsum", "caught multi_dot"])
def test_a_tolerance_holds_where_a_later_step_cancels(device, slow_h100, observed, way):
    chain = [torch.from_numpy(x).to(device).requires_grad_() for x in smoothed_differences()]
    exact = chain[0].double() @ chain[1].double() @ chain[2].double()
    run = {
        "caught einsum": lambda *x: torch.einsum("ij,jk,kl->il", *x),
        "caught multi_dot": lambda *x: torch.linalg.multi_dot(x),
    }.get(way, lambda *x: ps.einsum("ij,jk,kl->il", *x))
    with ps.accelerate(), ps.override(1e-2, gpu=slow_h100):
        found = (torch.compile(run, backend="aot_eager", fullgraph=True) if way == "compiled" else run)(*chain)
    assert observed and found.dtype is torch.float32 and miss(found, exact) < 1e-2
    assert miss(*(torch.autograd.grad(x.sum(), chain[2])[0] for x in (found, exact))) < 2e-2
