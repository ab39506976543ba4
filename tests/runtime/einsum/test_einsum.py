"""`ps.einsum` and `ps.tensordot` against NumPy in FP64."""

import random

import numpy as np
import pytest

import precision_select as ps
from precision_select.device.launches import Launch
from precision_select.dtypes import BF16, F32

from ...support import (
    UNCENTRED,
    error,
    everywhere,
    limit,
    normal,
    on_devices,
    on_host_and_devices,
    smoothed_differences,
    to_host,
    wide,
)


def random_equation(draw, sizes=(1, 2, 3)):
    """With diagonals, lone sums, broadcasting, ellipses, and operands in any order of strides."""
    sizes = {label: draw.choice(sizes) for label in "abcdE"}
    outer, terms, arrays = [draw.choice((1, 2)) for _ in range(2)], [], []
    for _ in range(draw.randint(1, 4)):
        labels = draw.choices(list(sizes), k=draw.randint(0, 4))
        own = {label: size if draw.random() < 0.9 else 1 for label, size in sizes.items()}
        shape, extra = [own[x] for x in labels], draw.choice((None, None, None, 0, 1, 2))
        if extra is not None:
            place = draw.randint(0, len(labels))
            labels[place:place], shape[place:place] = ["..."], outer[2 - extra :]
        order = draw.sample(range(len(shape)), len(shape))
        stored = np.random.default_rng(draw.getrandbits(32)).integers(-2, 3, [shape[x] for x in order])
        terms.append("".join(labels))
        arrays.append(np.asarray(stored, np.float32).transpose(np.argsort(order)))
    used = sorted(set("".join(terms)) - {"."})
    result = [*draw.sample(used, draw.randint(0, len(used))), "..."]
    return ",".join(terms) + draw.choice(("", "->" + "".join(draw.sample(result, len(result))))), arrays


def placed(place, arrays):
    return [place.put(array) for array in arrays]


@on_host_and_devices
def test_random_equations(place):
    draw = random.Random(0)
    for case in range(400 if place.is_host else 60):
        equation, arrays = random_equation(draw)
        exact, out = np.einsum(equation, *map(wide, arrays)), None
        if case % 3 == 0:
            out = place.put(np.full(exact.shape, np.nan, np.float32, order=draw.choice("CF")))
        result = ps.einsum(equation, *placed(place, arrays), out=out)
        assert (result.shape, result.dtype) == (exact.shape, np.float32) and (out is None or result is out)
        assert np.array_equal(to_host(result), exact), equation


def test_numpys_other_rules():
    a, b = normal(3, 3), normal(3, 4)
    assert error(ps.einsum(a, [27, 1], b, [1, 0]), np.einsum(wide(a), [27, 1], b, [1, 0])) < 1e-6
    assert error(ps.einsum(a, [..., 1], b, [1, 2], [2, ...]), (wide(a) @ b).T) < 1e-6
    assert type(ps.einsum("ij,ij", a, a)) is type(ps.einsum("ii", a)) is np.float32
    assert ps.einsum(" i j , jk -> ik ", a[:, :0], b[:0]).tolist() == [[0] * 4] * 3
    ps.einsum("ii->i", a)[:] = 7
    assert np.diag(a).tolist() == [7] * 3


@on_host_and_devices
@pytest.mark.parametrize("axes", [0, 1, 2, (0, 2), ([2, -3], [1, 2]), ([], []), (np.array([1, 2]), range(2))])
def test_tensordot(place, axes):
    a, b = normal(6, 4, 4), normal(4, 4, 6, seed=1)
    result = ps.tensordot(*place.put(a, b), axes)
    assert result.flags.c_contiguous and error(result, np.tensordot(wide(a), b, axes)) < 1e-6


# No two strides make a matrix of these operands.
FOLDED = ["icjd,acbd->ijab", "cidj,cadb->ijab", "icjd,dacb->abij", "dihc,dahc->hia", "cidh,achd->hai"]


def check_folded(place, equation, size, precision, **keywords):
    """In mixed units along `c`, with a row that is far larger than the others."""
    sizes = {"a": 3, "b": size, "c": 5, "d": size, "i": 4, "j": size, "h": 2}
    arrays = []
    for sign, term in zip((1, -1), equation.partition("->")[0].split(","), strict=True):
        array = normal(*(sizes[x] for x in term), seed=sign + 1)
        np.moveaxis(array, term.index("c"), -1)[...] *= np.float32(1e3) ** (sign * np.arange(-2, 3))
        arrays.append(array)
    np.moveaxis(arrays[0], equation.index("i"), 0)[1] *= 1e12
    result = ps.einsum(equation, *place.put(*arrays), precision=precision, **keywords)
    others = tuple(axis for axis, label in enumerate(equation.partition("->")[2]) if label != "i")
    exact = np.einsum(equation, *map(wide, arrays))
    missed, size = (np.sqrt((x**2).sum(others)) for x in (wide(result) - exact, exact))
    assert (missed / size).max() < 2 * limit(precision)


@on_devices
@pytest.mark.parametrize("precision", ["bf16_f32", "f16_f16", "split_f32", "tf32_f32"])
@pytest.mark.parametrize("size", [8, 7])
@pytest.mark.parametrize("equation", FOLDED)
def test_a_transposition_takes_no_pass_of_its_own(place, observed, equation, size, precision):
    check_folded(place, equation, size, precision)
    (seen,) = observed
    reading = [step for step in seen.plan.steps if isinstance(step, Launch) and "FOLDED" in dict(step.kernel.macros)]
    assert reading and all(step.kernel.entry != "finish" for step in reading)


@everywhere
@pytest.mark.parametrize("equation", FOLDED[:2])
def test_a_folded_product_is_measured(place, equation):
    check_folded(place, equation, 8, "f16_f32", tolerance=2e-3)
    # Repeated values round alike.
    a = np.full((8, 8, 8, 8), 1.00385, np.float32)
    with ps.override("class", gpu="H100"), ps.record(measure=True) as recording:
        ps.einsum(equation, *place.put(a, a), op=UNCENTRED)
    assert recording.rows[0]["error"] == pytest.approx(7.66e-3, rel=0.5)
    with ps.override(4e-3, gpu="H100"):
        assert error(ps.einsum(equation, *place.put(a, a), op=UNCENTRED), np.einsum(equation, wide(a), a)) < 4e-3


@on_host_and_devices
def test_out_may_be_an_operand(place):
    a = normal(4, 8, 4, 8)
    exact, here = np.einsum("icjd,acbd->iajb", wide(a), a), place.put(a)
    out = here[:, :4, :, :4]
    assert error(ps.einsum("icjd,acbd->iajb", here, here, out=out), exact) < 1e-6
    square = place.put(a := normal(8, 8))
    assert error(ps.einsum("ij,jk->ki", square, square, out=square), (wide(a) @ a).T) < 1e-6


@on_host_and_devices
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.complex64])
def test_what_lies_between_steps_is_kept_in_fp32(place, dtype):
    large, small = np.full((8, 300), 200, dtype), np.full((8, 8), 2.0**-14, dtype)
    for equation in ("ik,jk,jl->il", "ik,jm,ij->ij"):
        result = ps.einsum(equation, *place.put(large, large[:, :] if "jk" in equation else large[:, :1], small))
        exact = np.einsum(equation, wide(large), wide(large if "jk" in equation else large[:, :1]), wide(small))
        assert result.dtype == dtype and error(result, exact) < limit("f32_f32", dtype)


@on_host_and_devices
def test_a_float64_operand_holds_every_step_in_fp64(place):
    a, b, c = normal(2, 64), normal(64, 2), normal(2, 64, dtype="d")
    with ps.override("bf16"):
        assert error(ps.einsum("ij,jk,kl", *place.put(a, b, c)), wide(a) @ b @ c) < 1e-14


@on_host_and_devices
@pytest.mark.parametrize("by_override", [False, True])
def test_a_tolerance_is_shared_among_the_steps(place, observed, by_override):
    chain = [1 + normal(40, 40, seed=seed) for seed in range(4)]
    with ps.override(3e-3 if by_override else None, gpu="RTX 4090"):
        result = ps.einsum("ij,jk,kl,lm", *place.put(*chain), tolerance=None if by_override else 3e-3)
    assert error(result, np.linalg.multi_dot(list(map(wide, chain)))) < 3e-3
    assert ["tolerance=0.001" in seen.decision.reason or seen.decision.expected_error < 1e-3 for seen in observed] == [
        True
    ] * 3
    with pytest.raises(ValueError, match="one step's share of 1e-07"):
        ps.einsum("ij,jk,kl,lm", *place.put(*chain), tolerance=1e-7)


@on_host_and_devices
@pytest.mark.parametrize("tolerance", [1e-2, 1e-5])
@pytest.mark.parametrize("result", ["il", "i", ""])
def test_a_tolerance_holds_where_a_later_step_cancels(place, observed, tolerance, result):
    arrays = *smoothed_differences(), normal(64, 254, seed=1)
    placed, equation = place.put(*arrays), f"ij,jk,kl,il->{result}"
    exact = np.einsum(equation, *map(wide, arrays), optimize=True)
    for _ in range(2):
        observed.clear()
        found = ps.einsum(equation, *placed, tolerance=tolerance, gpu="H100")
        assert found.dtype == F32 and error(np.atleast_1d(to_host(found)), np.atleast_1d(exact)) < tolerance
    assert len(observed) <= 3  # the second call starts where the first has ended


@on_host_and_devices
def test_a_named_precision_that_misses_the_whole_is_an_error(place):
    arrays = smoothed_differences()
    *placed, out = place.put(*arrays, np.zeros((64, 254), "f"))
    exact = np.linalg.multi_dot(list(map(wide, arrays)))
    with pytest.raises(ValueError, match=r"whole einsum was measured at .* name a more accurate precision"):
        ps.einsum("ij,jk,kl", *placed, out=out, tolerance=2e-2, precision="bf16")
    assert not to_host(out).any()
    assert error(ps.einsum("ij,jk,kl", *placed, tolerance=2e-2, precision="bf16", check=False), exact) > 2e-2
    with ps.override(2e-2, gpu="RTX 4090"):
        assert ps.einsum("ij,jk,kl", *placed, out=out) is out and error(out, exact) < 2e-2


@on_host_and_devices
def test_a_result_of_zero_is_held_to_its_terms(place):
    x, skew = normal(40, 40), normal(40, 40, seed=1)
    found = ps.einsum("ij,jk,ik->i", *place.put(x, skew - skew.T, x), tolerance=1e-3, gpu="H100")
    assert abs(to_host(found)).max() < 1e-10


@on_host_and_devices
def test_a_lone_sum_keeps_a_tolerance(place):
    a = np.full((100_000, 2), 0.1, np.float32)
    assert error(ps.einsum("ij->j", place.put(a), tolerance=1e-6), wide(a).sum(0)) < 1e-7
    with pytest.raises(ValueError, match="tolerance must be above"):
        ps.einsum("ij->j", place.put(a), tolerance=1e-9)


A = normal(3, 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ps.einsum("ij"), ValueError, "subscripts and arrays"),
        (lambda: ps.einsum("i1,jk", A, A), ValueError, "must be letters"),
        (lambda: ps.einsum("i..j", A), ValueError, "must be letters"),
        (lambda: ps.einsum("ij,jk", A), ValueError, "number of arrays must be 2"),
        (lambda: ps.einsum("ij,jk", A, A), ValueError, "operand 1 .* must be 4 or 1 at axis 0"),
        (lambda: ps.einsum("ijk", A), ValueError, "of 3 axes"),
        (lambda: ps.einsum("ii", A[:1]), ValueError, "the same at each 'i'"),
        (lambda: ps.einsum("ij->k", A), ValueError, "did not appear"),
        (lambda: ps.einsum("ij->ii", A), ValueError, "more than once"),
        (lambda: ps.einsum("...j->j", A), ValueError, r"with '\.\.\.'"),
        (lambda: ps.einsum(A, [0, 52]), ValueError, "from 0 to 51"),
        (lambda: ps.einsum(A, "ij"), TypeError, "a sublist"),
        (lambda: ps.einsum("ij,i", A, [1, 2, 3]), TypeError, "operand 1 must be a NumPy"),
        (lambda: ps.einsum("ij", A.astype(int)), TypeError, "dtype of operand 0"),
        (lambda: ps.einsum("ij->i", A, out=A), ValueError, "shape of out"),
        (lambda: ps.einsum("ij->i", A, out=np.broadcast_to(A[0, 0], 3)), ValueError, "writable"),
        (lambda: ps.einsum("ij->i", A, precision="fp4"), ValueError, "precision must be"),
        (lambda: ps.tensordot(A, A, 1), ValueError, "the same sizes"),
        (lambda: ps.tensordot(A, A[:1], (0, 0)), ValueError, "the same sizes"),
        (lambda: ps.tensordot(A, A, 3), IndexError, "among those of a"),
        (lambda: ps.tensordot(A, A, ([0, -2], [0, 1])), ValueError, "different ones of a"),
        (lambda: ps.tensordot(A, A, ([0], [0, 1])), ValueError, "as many"),
        (lambda: ps.tensordot(A, A, 1.0), TypeError, "a number, or a pair"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, ps.PrecisionSelectError)


def test_matmul_takes_out_by_position():
    out = np.empty((3, 3), np.float32)
    assert ps.matmul(A, A.T, out) is out and error(out, wide(A) @ A.T) < 1e-6
