"""When a block takes a factorization, what it tells of that, and gradients."""

import functools
import gc
from unittest import mock

import numpy as np
import pytest

import precision_select as ps
from precision_select.policies.choosing import ESTIMATED_GAIN
from precision_select.runtime.settings.snapshots import snapshot
from precision_select.solvers import arithmetic, cholesky, costs, refinement, tall, triangular

from ..support import error, normal, run_python, wide
from .matrices import definite, kernel, orthogonal

torch = pytest.importorskip("torch")

from precision_select.accelerating.torch.routines import TorchRoutines  # noqa: E402

from ..torch_support import miss  # noqa: E402

N, WORKSPACE = 300, 2**25


def causes(recording):
    return {row["passed_on"]: row["calls"] for row in recording.rows}


def test_either_triangle_and_side(pytorch):
    a, b, linalg = definite(N, 100).astype("f"), normal(260, N), torch.linalg
    upper, info = pytorch.call(lambda a: linalg.cholesky_ex(a, upper=True), np.triu(a))
    assert pytorch.ran and info == 0 and pytorch.layouts[0] == pytorch.layouts[1]
    assert error(upper, np.linalg.cholesky(wide(a)).T) < 1e-5
    x = pytorch.call(lambda *x: linalg.solve_triangular(*x, upper=True, left=False), upper, b)
    assert pytorch.ran and pytorch.layouts[0] == pytorch.layouts[1] and error(wide(x) @ upper, wide(b)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
def test_cupys_keywords(eager_cards, order):
    import cupy
    from cupyx.scipy import linalg

    a, b = np.linalg.cholesky(definite(N, 100)).astype("f"), normal(N, 260)
    given = cupy.asarray(a), cupy.asarray(b, order=order)
    with ps.accelerate(), ps.override(gpu=eager_cards["f"]), ps.record() as recording:
        x = linalg.solve_triangular(*given, trans="T", lower=True, overwrite_b=True)
        assert causes(recording) == {None: 1} and (x is given[1]) is (order == "F")
        given[0][0, -1] = np.nan
        with pytest.raises(ValueError, match="infs or NaNs"):
            linalg.solve_triangular(*given, lower=True, check_finite=True)
    assert error(wide(a).T @ wide(x), wide(b)) < 1e-5


def test_failures_are_the_librarys_own(pytorch):
    a = definite(N, 10).astype("f")
    a[200, 200] = -1
    assert pytorch.call(lambda a: torch.linalg.cholesky_ex(a), a)[1] == 201
    with pytest.raises(torch.linalg.LinAlgError, match="order 201"):
        pytorch.call(lambda a: torch.linalg.cholesky(a), a)


def test_a_site_that_fell_back_goes_to_the_library_for_a_while(pytorch, monkeypatch):
    good, runs, run = pytorch.put(definite(N, 10).astype("f")), [], cholesky.Cholesky.run
    monkeypatch.setattr(cholesky.Cholesky, "run", lambda *given: runs.append(1) or run(*given))
    with pytorch.block("f"), ps.record() as recording:
        for a in (-good, *[good] * 66):
            torch.linalg.cholesky_ex(a)
            if a is not good:
                torch.linalg.cholesky_ex(good)
    cause = "linalg.cholesky_ex is the library's own, as ours did not find it positive definite"
    assert len(runs) == 4 and {row["calls"] for row in recording.rows if row["passed_on"] == cause} == {65}
    assert "linalg.cholesky_ex is rebuilt from our products\n" in str(recording)
    assert "factorizations on our products took" in str(recording) and "0 products" in str(recording)


@pytest.mark.parametrize(
    "work",
    [
        lambda a: torch.linalg.solve(a, a),
        lambda a: torch.linalg.svd(a),
        lambda a: torch.linalg.inv(a.requires_grad_()).sum().backward(),
        lambda a: torch.linalg.cholesky(a.requires_grad_()).sum().backward(),
    ],
    ids=["solve", "svd", "inv with its gradient", "cholesky with its gradient"],
)
def test_a_repeated_call_estimates_nothing(pytorch, work):
    a, counts, estimate = definite(N, 10).astype("f"), [], costs.arithmetic_us
    with mock.patch.object(costs, "arithmetic_us", wraps=estimate) as spy, pytorch.block("f"), ps.record() as recording:
        for _ in range(2):
            spy.reset_mock()
            work(pytorch.put(a))
            counts.append(spy.call_count)
    assert counts[0] and not counts[1] and "is rebuilt from our products" in str(recording)


@pytest.mark.parametrize("name", ["cholesky", "solve_triangular", "qr", "svd", "lu_factor"])
def test_the_check_finds_a_product_that_is_slightly_wrong(linalg, monkeypatch, name):
    run = arithmetic.Arithmetic._run

    def faulty(self, a, b, out, *others, **keywords):
        run(self, a, b, out, *others, **keywords)
        if min(out.shape) > 16:
            out[-8:] *= 1 + 3e-3

    monkeypatch.setattr(arithmetic.Arithmetic, "_run", faulty)
    a = definite(N, 10).astype("f")
    given = {"solve_triangular": [np.linalg.cholesky(a), a, True], "qr": [normal(1000, 96)], "lu_factor": [wide(a)]}
    getattr(linalg, name)(*given.get(name, [a]))
    assert "too large a residual" in linalg.row["passed_on"]


def test_a_lack_of_memory_is_left_to_the_library(pytorch, monkeypatch):
    def refuse(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(arithmetic.Arithmetic, "subtract", refuse)
    assert pytorch.gave_theirs(pytorch.cholesky(definite(N, 10))) and "OutOfMemoryError" in pytorch.row["passed_on"]


@pytest.mark.parametrize("rules", ["f32", "f64", "require=f32", "require=f64", "*<lambda>:*=f32"])
def test_the_off_switches(pytorch, rules):
    with ps.override(rules):
        assert pytorch.gave_theirs(pytorch.cholesky(definite(N, 10)))


def test_no_setting_reaches_the_inner_products(pytorch, monkeypatch):
    a = kernel(N, 1e-3).astype("f")
    expected = pytorch.cholesky(a)
    monkeypatch.setenv("PRECISION_SELECT", "1e-2")
    with ps.accelerate(fast=True), ps.override("bf16"), torch.autocast(pytorch.device):
        assert np.array_equal(pytorch.cholesky(a), expected) and pytorch.ran


def test_what_is_left_to_the_library(pytorch):
    a, tall = definite(N, 10), orthogonal(1000, 96)
    for function, *arrays in [
        (lambda a: torch.linalg.cholesky(a), a[None]),
        (lambda a: torch.linalg.qr(a), tall.astype("D")),
        (lambda a: torch.linalg.cholesky(a, out=torch.empty_like(a)), a),
        (lambda a: torch.linalg.qr(a, "complete"), tall),
        (lambda a: torch.linalg.qr(a), a),
        (lambda a: torch.linalg.svd(a), tall),
        (lambda a: torch.linalg.qr(a.requires_grad_()), tall),
        (lambda a: torch.linalg.inv(a), a[None]),
        (lambda a: torch.linalg.pinv(a, hermitian=True), a),
        (lambda a: torch.linalg.lu_factor(a), tall),
        (lambda a: torch.linalg.slogdet(a), a.astype("f")),
        (lambda a: torch.linalg.solve(a.requires_grad_(), a), a),
        (lambda a: torch.linalg.inv(a.requires_grad_()), a.astype("D")),
    ]:
        found = pytorch.call(function, *arrays)
        assert pytorch.gave_theirs(*found if isinstance(found, list) else [found])
    with pytorch.block("d"), pytest.raises(RuntimeError, match="square"):
        torch.linalg.cholesky(pytorch.put(tall))
    with pytorch.block("d"), pytest.raises(TypeError, match="must be Tensor"):
        torch.linalg.solve(pytorch.put(a), [1.0] * N)


def test_the_host_without_a_card_and_the_programs_random_numbers_are_left_alone(eager_cards):
    a, state = torch.from_numpy(definite(N, 10)), torch.get_rng_state()
    with ps.accelerate(), ps.record() as recording:
        torch.linalg.cholesky(a)
        with ps.override(gpu=eager_cards["d"]):
            torch.linalg.cholesky(a)
    assert set(causes(recording)) == {None, "linalg.cholesky is the library's own"}
    assert torch.equal(state, torch.get_rng_state())


FUNCTIONS = {
    "cholesky": lambda a, b: torch.linalg.cholesky(a),
    "cholesky_ex, upper": lambda a, b: torch.linalg.cholesky_ex(a, upper=True).L,
    "lower": lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    "upper, on the right": lambda a, b: torch.linalg.solve_triangular(a, b.T, upper=True, left=False),
    "unit": lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, a.tril()),
    "cholesky_solve, upper": lambda a, b: b.cholesky_solve(a.triu(), upper=True),
    "inv": lambda a, b: torch.linalg.inv(a + a.triu() / 4),
    "inv_ex": lambda a, b: torch.linalg.inv_ex(a + a.triu() / 4).inverse,
    "cholesky_inverse": lambda a, b: torch.cholesky_inverse(a.tril()),
    "cholesky_inverse, upper": lambda a, b: a.triu().cholesky_inverse(upper=True),
    "matrix_exp": lambda a, b: torch.linalg.matrix_exp(a + a.triu()) / 100,
}


def gradients(function, *inputs, order=1):
    found = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=order > 1, allow_unused=True)
    if order > 1:
        found = torch.autograd.grad(found[0].square().sum(), inputs, allow_unused=True)
    return [x for x in found if x is not None]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "order", "limit"), [("f", 1, 3e-5), ("d", 1, 1e-13), ("d", 2, 1e-12)])
def test_gradients(pytorch, name, dtype, order, limit):
    arrays = definite(N, 10).astype(dtype), normal(N, 256, dtype=dtype)
    inputs = [pytorch.put(x).requires_grad_() for x in arrays]
    exact = gradients(FUNCTIONS[name], *(x.detach().double().requires_grad_() for x in inputs), order=order)
    with pytorch.block(dtype), ps.record() as recording:
        found = gradients(FUNCTIONS[name], *inputs, order=order)
    assert sum(row["calls"] for row in recording.rows if "rebuilt" in str(row["reason"])) > (
        order == 1 and "inv" not in name  # an inverse's gradient is made of products alone
    )
    assert max(miss(x, y) for x, y in zip(found, exact, strict=True)) < limit


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_under_a_checkpoint(pytorch, name):
    inputs = [pytorch.put(x).requires_grad_() for x in (definite(N, 10), normal(N, 256, dtype="d"))]
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, FUNCTIONS[name], use_reentrant=False)
    with pytorch.block("d"), ps.record() as recording:
        found = gradients(checkpointed, *inputs)
    assert any("rebuilt" in str(row["reason"]) for row in recording.rows)
    assert max(map(miss, found, gradients(FUNCTIONS[name], *inputs))) < 1e-13


def test_transforms_checkpoints_and_the_compiler(pytorch):
    a = pytorch.put(definite(N, 10)).requires_grad_()

    def loss(a):
        return torch.linalg.cholesky(a).sin().sum()

    ways = [
        torch.func.grad(loss),
        lambda a: torch.autograd.grad(torch.utils.checkpoint.checkpoint(loss, a, use_reentrant=False), a)[0],
        lambda a: torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(a), a)[0],
        lambda a: torch.autograd.grad(loss(a), a, a.new_ones(2), is_grads_batched=True)[0][1],
    ]
    (exact,) = torch.autograd.grad(loss(a), a)
    with pytorch.block("d"):
        assert max(miss(way(a), exact) for way in ways) < 1e-13


def test_gpytorch_needs_no_more_jitter(pytorch):
    safe_cholesky = pytest.importorskip("linear_operator.utils.cholesky").psd_safe_cholesky

    def jitter(a):
        with pytest.warns(RuntimeWarning, match="jitter") as warned:
            safe_cholesky(a, jitter=1e-7, max_tries=6)
        return len(warned)

    a = pytorch.put(kernel(2 * N, 0).astype("f"))
    theirs = jitter(a)
    with pytorch.block("f"), ps.record() as recording:
        assert jitter(a) <= theirs
    assert any("positive definite" in str(cause) for cause in causes(recording))


def modelled(card, dtype, make):
    """A factorization of matrices that have no values, and its arithmetic as on that card."""
    with ps.override(gpu=card):
        factorization = make(functools.partial(torch.empty, dtype=getattr(torch, dtype), device="meta"))
        return factorization, arithmetic.Arithmetic(
            TorchRoutines(), np.dtype(dtype), None, snapshot(), factorization.a.nbytes
        )


def gains(card, dtype, make):
    factorization, on_card = modelled(card, dtype, make)
    return factorization.times(on_card).gain > ESTIMATED_GAIN


def test_the_cost_model_decides_by_card_and_size():
    def kinds(n):
        return {
            "cholesky": lambda new: cholesky.Cholesky(new(2 * n, 2 * n), "F"),
            "triangular": lambda new: triangular.TriangularSolve(new(n, n), new(n, n), True, "F"),
            "one column": lambda new: triangular.TriangularSolve(new(n, n), new(n, 1), True, "F"),
            "qr": lambda new: tall.Qr(new(12 * n, n // 16), True),
        }

    def taken(card, dtype, n=8192):
        return {name for name, make in kinds(n).items() if gains(card, dtype, make)}

    assert taken("H100", "float32") == taken("RTX 4090", "float64") == {"cholesky", "triangular", "qr"}
    assert taken("H100", "float64") == taken("RTX 4090", "float32") == {"qr"}
    assert gains("H100", "float32", lambda new: tall.LeastSquares(new(100_000, 512), new(100_000, 1)))
    assert not gains("H100", "float32", lambda new: tall.Qr(new(8192, 4096), True))  # it would take too much memory
    assert not taken("H100", "float32", 256) and not taken("RTX 4090", "float64", 256)
    solves = [(card, n) for card in ("H100", "RTX 4090") for n in (256, 8192)]
    found = [
        gains(card, "float64", lambda new, n=n: refinement.RefinedSolve(new(n, n), new(n, 1))) for card, n in solves
    ]
    assert found == [False, False, False, True]


@pytest.mark.gpu
def test_a_graph_captures_the_librarys_own(eager_cards):
    a, b = (torch.from_numpy(x).cuda() for x in (np.linalg.cholesky(definite(N, 10)), normal(N, N, dtype="d")))
    graph, exact = torch.cuda.CUDAGraph(), torch.linalg.solve_triangular(a, b, upper=False)
    with ps.accelerate(), ps.override(gpu=eager_cards["d"]), torch.cuda.graph(graph):
        x = torch.linalg.solve_triangular(a, b, upper=False)
    graph.replay()
    assert torch.equal(x, exact)


def test_cupyx_is_hooked_only_once_the_program_imports_it():
    pytest.importorskip("cupy")
    code = """
import sys, cupy, precision_select as ps
with ps.accelerate():
    assert "cupyx.scipy.linalg" not in sys.modules
    from cupyx.scipy import linalg
    within = linalg.solve_triangular
print(within is linalg.solve_triangular, within == linalg.solve_triangular)
"""
    assert run_python(code).split() == ["False", "True"]


def large_cases(dtype):
    def new(m, n):
        return torch.randn(m, n, dtype=dtype, device="cuda")

    def definite_on_gpu(n):
        return torch.eye(n, dtype=dtype, device="cuda") + new(1, n).square().T / n

    def ill(m, n):
        return new(m, n) + 1000

    n = 14336 if dtype is torch.float32 else 6144
    yield torch.linalg.cholesky, [definite_on_gpu(n)]
    yield torch.cholesky_solve, [new(8192, 4096), definite_on_gpu(8192)]
    yield torch.linalg.qr, [ill(60_000, 512)]
    yield torch.linalg.qr, [ill(8192 if dtype is torch.float32 else 16384, 1024)]
    yield lambda a: torch.linalg.svd(a, False), [ill(100_000, 512)]
    yield torch.linalg.lstsq, [ill(200_000, 512), new(200_000, 2)]
    yield torch.linalg.inv, [new(8192, 8192)]
    if dtype is torch.float64:
        yield torch.linalg.solve, [new(6144, 6144), new(6144, 1)]
        yield torch.linalg.solve, [new(8192, 8192), new(8192, 2048)]


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "dtype"), [("H100", torch.float32), ("RTX 4090", torch.float64)])
def test_extra_memory_is_at_most_twice_the_matrices(card, dtype):
    with ps.accelerate(), ps.override(gpu=card):
        for function, arrays in large_cases(dtype):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            with ps.record() as recording:
                found = function(*arrays)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            assert causes(recording) == {None: 1} and extra <= 2 * sum(x.nbytes for x in arrays) + WORKSPACE, recording
            del found
