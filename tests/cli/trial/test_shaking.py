import pytest

torch = pytest.importorskip("torch")

from precision_select.cli.trial.inside import torch_values  # noqa: E402
from precision_select.cli.trial.inside.shaking import run_shaken, shaken_operand, shaken_result  # noqa: E402
from precision_select.runtime.operands import Operands  # noqa: E402

from ...torch_support import miss  # noqa: E402


@pytest.fixture(params=["torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def shaken(request):
    def run(x, shake=shaken_operand):
        if request.param == "torch":
            return shake(torch_values, x)
        from precision_select.cli.trial.inside import cupy_values

        return torch.from_dlpack(shake(cupy_values, cupy_values.xp.from_dlpack(x.cuda()))).cpu()

    return run


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 2e-6), (torch.complex64, 2e-6), (torch.float64, 1e-15), (torch.cdouble, 1e-15)]
)
@pytest.mark.parametrize("shape", [(5000,), (300, 200), (3, 1, 900)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_an_operand_moves_by_about_so_much(shaken, dtype, size, shape, scale):
    x, state = torch.randn(shape, dtype=dtype) * scale, torch.get_rng_state()
    found = shaken(x)
    change, whole = (y.to(torch.cdouble).norm() for y in (found - x, x))
    assert found.dtype is dtype and 0.8 * size < change / whole < 1.2 * size
    assert torch.equal(found, shaken(x)) and torch.equal(state, torch.get_rng_state())


def test_whole_numbers_extremes_and_symmetry_stay(shaken):
    fixed = torch.tensor([0, 1, -7, 2**24 - 1, torch.inf, -torch.inf, torch.finfo().min]).repeat(50, 1)
    assert torch.equal(shaken(fixed), fixed)
    x = torch.randn(200, 200)
    found = shaken(x + x.T)
    assert torch.equal(found, found.T) and torch.equal(shaken(x).T, shaken(x.T))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_result_moves_as_if_shaken_before_it_was_rounded(shaken, dtype):
    exact = torch.randn(500, 500)
    expected = miss((exact * (1 + 3e-4 * torch.randn(500, 500))).to(dtype), exact.to(dtype))
    assert miss(shaken(exact.to(dtype), shaken_result), exact.to(dtype)) == pytest.approx(expected, rel=0.15)


def test_gradients_pass_and_a_call_still_writes_to_its_own_array():
    def library_of(x):
        return torch_values if torch.is_tensor(x) else None

    a, b, c = torch.randn(3, 64, 64)
    expected = c + a @ b
    assert run_shaken(torch.Tensor.addmm_, Operands(a, b, c, None, c), (c, a, b), {}, library_of) is c
    assert 1e-6 < miss(c, expected) < 5e-6
    a = a.clone().requires_grad_()
    run_shaken(torch.einsum, None, ("ij,jk", [a, b]), {}, library_of).sum().backward()
    assert 1e-6 < miss(a.grad, b.sum(1).expand(64, 64)) < 5e-6
