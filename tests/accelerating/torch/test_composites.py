"""PyTorch's functions that are products inside, and the forms that write into a tensor."""

import opt_einsum
import pytest

import precision_select as ps

torch = pytest.importorskip("torch")

from ...torch_support import both_devices, miss  # noqa: E402

# Of a (3, 40, 40) and b (3, 40, 40).
CALLS = {
    "tensordot": lambda a, b: torch.tensordot(a, b, ([0, -1], [0, 1])),
    "tensordot by a count": lambda a, b: torch.tensordot(a, b[0], 1),
    "inner": lambda a, b: torch.inner(a, b[0]),
    "inner method": lambda a, b: a[0].inner(b),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a[0, :5], b[0], a[1], b[1, :, :30]]),
    "multi_dot with a vector": lambda a, b: torch.linalg.multi_dot((a[0, 0], b[0], a[1])),
    "matrix_power": lambda a, b: torch.linalg.matrix_power(a / 6, 5),
    "matrix_power, negative": lambda a, b: (a[0] / 20 + torch.eye(40, device=a.device)).matrix_power(-2),
    "addbmm": lambda a, b: torch.addbmm(b[0, 0], a, b, beta=2, alpha=-1),
    "addbmm_": lambda a, b: b[0].clone().addbmm_(a, b),
    "addmm_": lambda a, b: b[1].clone().addmm_(a[0], b[0], alpha=-2),
    "baddbmm_": lambda a, b: a.clone().mT.baddbmm_(a, b, beta=0.5),
    "cov": lambda a, b: torch.cov(a[0] + 30, correction=0),
    "corrcoef": lambda a, b: a[0, :30].corrcoef(),
    "opt_einsum": lambda a, b: opt_einsum.contract("bij,bjk,kl->il", a, b, a[0]),
    "cdist": lambda a, b: torch.cdist(a[0], b[0, :7]),
    "cdist of batches": lambda a, b: torch.cdist(a, b[:1]),
    "cdist, always by a product": lambda a, b: torch.cdist(a[0, :5], b[0, :7], compute_mode="use_mm_for_euclid_dist"),
}


def operands(device, dtype=torch.float32):
    return [torch.randn(3, 40, 40, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]


@both_devices
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_each_is_ours(device, observed, name, has_gradients):
    given = operands(device)
    wide = [x.detach().double().requires_grad_() for x in given]
    with torch.set_grad_enabled(has_gradients):
        exact, native = CALLS[name](*wide), CALLS[name](*given)
        for precision, least, most in (("split_tf32", 0, 1e-5), ("bf16_f32", 2e-5, 2e-2)):
            with ps.accelerate(), ps.override(precision):
                found = CALLS[name](*given)
            assert least < miss(found, exact) < most and observed[-1].decision.precision == precision
            assert found.dtype == native.dtype and found.is_contiguous() >= native.is_contiguous()
            if has_gradients:
                weights = torch.randn_like(found)
                ours, theirs = (
                    torch.autograd.grad(y, x[0], weights.to(y.dtype), retain_graph=True)[0]
                    for y, x in ((found, given), (exact, wide))
                )
                assert miss(ours, theirs) < most


@pytest.mark.parametrize("name", [name for name in CALLS if "cdist" not in name])
def test_complex_ones(slow_h100, observed, name):
    given = [x.detach().repeat(1, 1, 1) for x in operands("cpu", torch.complex64)]
    with ps.accelerate(), ps.override(2e-3, gpu=slow_h100):
        found = CALLS[name](*given)
    assert miss(found, CALLS[name](*(x.cdouble() for x in given))) < 1e-2 and observed


@pytest.mark.parametrize("name", ["tensordot", "cdist", "cov", "multi_dot", "addmm_", "matrix_power"])
@pytest.mark.slow
def test_compiled(observed, name):
    given = operands("cpu")
    with ps.accelerate(), ps.override("split_tf32"):
        found = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)(*given)
    assert miss(found, CALLS[name](*given)) < 1e-5 and {seen.decision.precision for seen in observed} == {"split_tf32"}


@both_devices
def test_the_tensor_itself_is_written(device, observed):
    a, b = (x.detach()[0] for x in operands(device))
    out, expected = b.clone(), b + a @ b
    with ps.accelerate(), ps.override("split_tf32"):
        version = out._version
        assert out.addmm_(a, b) is out and miss(out, expected) < 1e-5 and out._version > version
        assert torch.mm(a, b, out=out) is out and miss(out, expected - b) < 1e-5
    assert len(observed) == 2


def test_a_distance_of_zero_has_no_gradient():
    points = torch.eye(30, requires_grad=True)
    with ps.accelerate(), ps.override("split_tf32"):
        found = torch.cdist(points, points)
    expected = torch.cdist(points, points)
    assert miss(*(torch.autograd.grad(x.sum(), points)[0] for x in (found, expected))) < 1e-5


@both_devices
def test_patches_find_their_nearest_centres_under_fast(device):
    patches = (torch.rand(2000, 1, device=device) * 200 + 20 * torch.rand(2000, 48, device=device)).round()
    centres = patches[:256] + torch.rand(256, 48, device=device)
    with ps.accelerate(), ps.override("f16_f32"):
        found = torch.cdist(patches, centres).argmin(1)
    assert (found == torch.cdist(patches.double(), centres.double()).argmin(1)).float().mean() > 0.99


LEFT_ALONE = {
    "another norm": lambda a: torch.cdist(a, a, p=1),
    "few points": lambda a: torch.cdist(a[:9], a[:9]),
    "no product asked": lambda a: torch.cdist(a, a, compute_mode="donot_use_mm_for_euclid_dist"),
    "other dimensions": lambda a: torch.cdist(a, a[:, 1:]),
    "half distances": lambda a: torch.cdist(a.half(), a.half()),
    "weights": lambda a: torch.cov(a, aweights=a[0].abs()),
    "one variable": lambda a: torch.cov(a[0]),
    "first power": lambda a: a.matrix_power(1),
    "not square": lambda a: a[1:].matrix_power(2),
    "singular": lambda a: (0 * a).matrix_power(-2),
    "a chain that does not fit": lambda a: torch.linalg.multi_dot([a, a[:1], a]),
    "a vector within": lambda a: torch.linalg.multi_dot([a, a[0], a]),
    "axes that broadcast": lambda a: torch.tensordot(a, a[:1], 1),
    "an axis twice": lambda a: torch.tensordot(a, a, ([0, 0], [0, 1])),
    "a scalar": lambda a: torch.inner(a, a[0, 0]),
    "in place of another shape": lambda a: a[0].clone().addmm_(a, a),
    "in place of a broadcast": lambda a: a[0].clone().expand(40, 40).addmm_(a, a),
    "in place of a leaf": lambda a: a.clone().requires_grad_().addmm_(a, a),
    "out with gradients": lambda a: torch.mm(a.clone().requires_grad_(), a, out=a.clone()),
    "batches that differ": lambda a: torch.addbmm(a, a[None], a.expand(2, 40, 40)),
    "autocast": lambda a: torch.autocast("cpu")(torch.cdist)(a, a),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_the_rest_is_pytorchs_own_result_or_error(name):
    def outcome():
        try:
            return LEFT_ALONE[name](a).tolist()
        except (RuntimeError, IndexError) as error:
            return type(error), str(error)

    a = torch.randn(40, 40)
    with ps.accelerate(), ps.override("bf16"):
        found = outcome()
    assert found == outcome()
