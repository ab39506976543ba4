"""`ps.accelerate` on CuPy's own functions: what it takes, what it leaves, and that CuPy is as it was afterwards."""

import functools
import pickle
import random
import sys
import threading
import types

import numpy as np
import opt_einsum
import pytest

import precision_select as ps
from precision_select.accelerating.cupy.native import native_for, outlook_for, threshold_for
from precision_select.accelerating.gains import Outlook
from precision_select.arrays import cupy_library
from precision_select.dtypes import BF16
from precision_select.hardware import devices
from precision_select.policies.request import Baseline
from precision_select.runtime import lookup
from precision_select.runtime.settings.options import Keywords, resolve
from precision_select.runtime.settings.snapshots import snapshot

from ...runtime.einsum.test_einsum import random_equation
from ...support import error, limit, normal, on_devices, on_gpu, run_python, to_host, wide


def in_place(xp, a, b):
    before = c = a[0]
    c @= b[0][:, :32]
    return c if xp is np or c is not before else None


# Of a (2, 24, 32) and b (2, 32, 40).
CALLS = {
    "@": lambda xp, a, b: a[0] @ b[0],
    "@ of batches": lambda xp, a, b: a @ b,
    "@ of a vector": lambda xp, a, b: a[0, 0] @ b,
    "@=": in_place,
    "matmul": lambda xp, a, b: xp.matmul(a, b[0]),
    "matmul with out": lambda xp, a, b: xp.matmul(a, b, out=xp.asarray(np.empty((2, 24, 40), a.dtype))),
    "linalg.matmul": lambda xp, a, b: getattr(xp.linalg, "matmul", xp.matmul)(a, b),  # CuPy has it from 14.1 on
    "dot": lambda xp, a, b: xp.dot(a, b[0]),
    "dot of batches": lambda xp, a, b: xp.dot(a, b),
    "dot with out": lambda xp, a, b: xp.dot(a, b, xp.asarray(np.empty((2, 24, 2, 40), a.dtype))),
    "dot method": lambda xp, a, b: a[0].dot(b=b[0], out=xp.asarray(np.empty((24, 40), a.dtype))),
    "inner": lambda xp, a, b: xp.inner(a, b.swapaxes(1, 2)),
    "tensordot": lambda xp, a, b: xp.tensordot(a, b, axes=([0, 2], [0, 1])),
    "einsum": lambda xp, a, b: xp.einsum("bik,bkj->bji", a, b),
    "einsum by sublists": lambda xp, a, b: xp.einsum(a, [0, 1, 2], b, [0, 2, 3]),
    "einsum of three": lambda xp, a, b: xp.einsum("bik,bkj,cmj->icm", a, b, b, optimize=True),
}


def operands(dtype=np.float32):
    return normal(2, 24, 32, dtype=dtype), normal(2, 32, 40, dtype=dtype)


@on_devices
@pytest.mark.parametrize("name", CALLS)
def test_each_product_is_taken(place, name):
    import cupy

    call, arrays = CALLS[name], place.put(*operands())
    with ps.accelerate(), ps.override("bf16"):
        results = [call(cupy, *arrays) for _ in range(2)]
    own, exact = call(cupy, *arrays), call(np, *map(wide, operands()))
    for result in results:
        assert type(result) is type(own) and result.dtype == own.dtype
        assert result.flags.c_contiguous or not own.flags.c_contiguous
        assert error(own, exact) < 1e-6 and 3e-4 < error(result, exact) < 2 * limit("bf16_f32")


@on_devices
@pytest.mark.parametrize(
    ("rules", "dtype"), [(None, "f"), (None, "e"), ("f32", "f"), ("bf16", "d"), ("bf16", "F"), ("bf16", "i")]
)
def test_what_would_not_gain_is_cupys_own(place, observed, rules, dtype):
    import cupy

    arrays = place.put(*operands(dtype))
    for name, call in CALLS.items():
        with ps.accelerate(), ps.override(rules):
            result = call(cupy, *arrays)
        assert np.array_equal(to_host(result), to_host(call(cupy, *arrays))), name
    assert not any(seen.plan for seen in observed)


@on_devices
def test_numpy_is_never_touched(place):
    a, b = operands()
    with ps.accelerate(), ps.override("bf16", gpu="geforce"):
        assert error(a @ b, wide(a) @ b) < 1e-6


def gets(shapes, dtype=np.float32, batched=False, baseline=Baseline.FAST):
    """What a product of these shapes would run in, with no arrays; None if CuPy would run it."""
    import cupy

    dtype, like = np.dtype(dtype), cupy.asarray(np.ones(1, dtype))
    options, native = resolve(snapshot(), Keywords(baseline=baseline)), native_for(dtype, dtype, batched)
    route = lookup.route_by_shapes(cupy_library(), (like, like), shapes, options)
    is_taken = (
        outlook_for(route, native, threshold_for(options, dtype, dtype, native, 0, False), batched) >= Outlook.LIKELY
    )
    return route.decision.precision if is_taken else None


LARGE, ODD = [(8192, 8192)] * 2, [(4097, 4097)] * 2


@pytest.mark.parametrize(
    ("card", "of_float32", "of_float16"), [("H100", "bf16_f32", None), ("RTX 4090", "f16_f16", "f16_f16")]
)
def test_with_fast_it_takes_what_gains(emulate, card, of_float32, of_float16):
    emulate()
    with ps.override(gpu=card):
        assert (gets(LARGE), gets(LARGE, "e")) == (of_float32, of_float16)
        assert gets(ODD, "e") and gets([(32, 2048, 128), (32, 128, 2048)], "e", batched=True)
        assert gets([(100_000, 4, 4)] * 2, batched=True) == "f32_f32"
        assert not gets([(256, 256)] * 2) and not gets([(1, 8192), (8192, 8192)])
    with ps.override(gpu="GTX 1660"):
        assert not gets(LARGE)


@pytest.mark.parametrize(
    ("card", "expected"),
    [("H100", ["split_f32", None, None, "split_f32"]), ("RTX 4090", [None, None, "split_f64", None])],
)
def test_by_default_it_takes_what_gains_without_loss(emulate, card, expected):
    emulate()
    by_default = functools.partial(gets, baseline=Baseline.ACCURATE)
    with ps.override(gpu=card):
        assert [by_default([(2048, 2048)] * 2, dtype) for dtype in "fedF"] == expected
        assert gets(LARGE, "d") == expected[2] and by_default(ODD, "e") == "f16_f32"
        assert not by_default([(256, 256)] * 2) and not by_default([(1, 8192), (8192, 8192)], "d")
        with ps.override("f32"):
            assert not any(by_default(LARGE, dtype) for dtype in "fdFD")


def test_beside_cupys_tf32(emulate, monkeypatch):
    emulate()
    thin = [(128, 4096), (4096, 14336)]
    assert gets(thin) == "tf32_f32"
    monkeypatch.setenv("CUPY_TF32", "1")
    assert not gets(thin) and gets(ODD) == "bf16_f32"
    with ps.override(require="f32"):
        assert gets(thin) == "f32_f32"


@on_devices
def test_a_number_lowers_float64_and_a_site_can_be_named(place):
    a, b = place.put(normal(64, 64, dtype="d"), normal(64, 64, dtype="d", seed=1))

    def solve():
        return a @ b

    with ps.accelerate(), ps.override("solve:*=1e-2,*:0=f32", gpu="RTX 4090"), ps.record() as recording:
        a @ b, solve()
    assert {row["site"].split(":")[0].rpartition(".")[2]: row["source"] for row in recording.rows} == {
        "solve": "context",
        "test_a_number_lowers_float64_and_a_site_can_be_named": "class",
    }
    assert recording.unmatched == ["*:0"]


@on_devices
def test_random_equations(place):
    import cupy

    draw = random.Random(2)
    for _ in range(150 if place.is_gpu else 40):
        equation, arrays = random_equation(draw)
        arrays = [place.put(x) for x in arrays]
        with ps.accelerate(), ps.override("f64"):
            result = cupy.einsum(equation, *arrays)
        own = cupy.einsum(equation, *arrays)
        assert result.dtype == own.dtype and np.array_equal(to_host(result), to_host(own)), equation
        assert result.flags.c_contiguous or not own.flags.c_contiguous or not place.is_gpu, equation


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    return (type(result), result.dtype, to_host(result).tolist()) if hasattr(result, "dtype") else result


class Reflecting:
    __array_ufunc__ = None

    def __rmatmul__(self, other):
        return "reflected"


def sparse(a):
    from cupyx.scipy.sparse import csr_matrix

    return csr_matrix(a)


LEFT_ALONE = {
    "shapes": lambda xp, a: a @ a[1:],
    "batches": lambda xp, a: xp.stack([a] * 2) @ xp.stack([a] * 3),
    "scalar": lambda xp, a: a[0, 0] @ a,
    "number": lambda xp, a: a @ 2,
    "number on the left": lambda xp, a: 2 @ a,
    "list": lambda xp, a: a.dot([1, 2, 3, 4]),
    "NumPy's array": lambda xp, a: a @ np.ones(4, "f"),
    "NumPy's array on the left": lambda xp, a: np.ones(4, "f") @ a,
    "reflected": lambda xp, a: a @ Reflecting(),
    "sparse": lambda xp, a: (sparse(a) @ a, a @ sparse(a))[1],
    "subclass": lambda xp, a: type(a.view(type=type("Sub", (xp.ndarray,), {})) @ a).__name__,
    "an integer with a float": lambda xp, a: a.astype("i") @ a,
    "empty": lambda xp, a: a[:, :0] @ a[:0],
    "empty inner": lambda xp, a: xp.inner(a[:, :0], a[:, :0]),
    "dot of a scalar": lambda xp, a: a.dot(a[0, 0]),
    "dot with no argument": lambda xp, a: a.dot(),
    "dot into another type": lambda xp, a: a.dot(a, xp.empty((4, 4))),
    "dot into a transpose": lambda xp, a: a.dot(a, xp.empty_like(a).T),
    "dot into another shape": lambda xp, a: a.dot(a, xp.empty(16, "f")),
    "out of another type": lambda xp, a: xp.matmul(a, a, out=xp.empty((4, 4), "i")),
    "out of another shape": lambda xp, a: xp.matmul(a, a, out=xp.empty((4, 5), "f")),
    "out in a tuple": lambda xp, a: xp.matmul(a, a, out=(xp.empty_like(a),)),
    "out by position": lambda xp, a: xp.matmul(a, a, xp.empty_like(a)),
    "axes": lambda xp, a: xp.matmul(a, a, axes=[(1, 0), (0, 1), (0, 1)]),
    "a batch of bfloat16": lambda xp, a: a.astype(BF16)[None] @ a.astype(BF16),
    "tensordot's sizes": lambda xp, a: xp.tensordot(a, a[:1], (0, 0)),
    "tensordot's axes": lambda xp, a: xp.tensordot(a, a, 3),
    "tensordot's triple": lambda xp, a: xp.tensordot(a, a, (0, 0, 0)),
    "tensordot's array": lambda xp, a: xp.tensordot(a, a, np.array([0, 0])),
    "einsum's letters": lambda xp, a: xp.einsum("i1,1k", a, a),
    "einsum's ellipsis": lambda xp, a: xp.einsum("...j,jk->k", a, a),
    "einsum's diagonal": lambda xp, a: xp.einsum("jj,jk", a[:1], a),
    "einsum's count": lambda xp, a: xp.einsum("ij,jk,kl", a, a),
    "einsum's out": lambda xp, a: xp.einsum("ij,jk", a, a, out=a),
    "einsum's path": lambda xp, a: xp.einsum("ij,jk", a, a, optimize="best"),
    "einsum's view": lambda xp, a: xp.einsum("ij->ji", a).data.ptr == a.data.ptr,
}


@on_gpu
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_results_and_errors_are_cupys_own(place, name):
    import cupy

    a = place.put(normal(4, 4))
    own = outcome(lambda: LEFT_ALONE[name](cupy, a))
    with ps.accelerate(), ps.override("bf16"):
        assert outcome(lambda: LEFT_ALONE[name](cupy, a)) == own
        with ps.record():
            assert outcome(lambda: LEFT_ALONE[name](cupy, a)) == own


@on_gpu
def test_what_is_built_on_them(place):
    import cupy

    values = normal(2048, 4096)
    x, exact = place.put(values), np.cov(wide(values))
    with ps.accelerate(fast=True), ps.record() as recording:
        lowered, by_default, by_numpy = cupy.cov(x, dtype="f"), cupy.cov(x), np.matmul(x, x.T)
    assert error(by_default, exact) < 1e-12 and 1e-5 < error(lowered, exact) < 5e-3
    assert 1e-5 < error(by_numpy, wide(values) @ values.T) < 5e-3
    assert {row["site"].partition(":")[0] for row in recording.rows} == {f"{__name__}.test_what_is_built_on_them"}


@on_devices
def test_it_holds_for_its_thread_and_leaves_cupy_as_it_was(place, monkeypatch):
    import cupy

    user = types.ModuleType("user")
    user.matmul = cupy.matmul
    monkeypatch.setitem(sys.modules, "user", user)
    before, (a, b), found = (dict(vars(cupy)), dict(vars(cupy.ndarray))), place.put(*operands()), []
    with ps.accelerate(), ps.override("bf16"):
        thread = threading.Thread(target=ps.override("bf16")(lambda: found.append(a @ b)))
        thread.start()
        thread.join()
        kept, aliased = cupy.tensordot, user.matmul(a, b)
        assert pickle.loads(pickle.dumps(kept)) is kept and kept.__name__ == "tensordot"
    exact = wide(a) @ wide(b)
    with ps.override("bf16"):
        assert error(found[0], exact) < 1e-6 < error(aliased, exact) and error(kept(a[0], b[0], 1), exact[0]) < 1e-6
    assert all(vars(x).keys() == old.keys() for x, old in zip((cupy, cupy.ndarray), before, strict=True))
    assert all(vars(cupy)[name] is value for name, value in before[0].items()) and user.matmul is cupy.matmul


@on_devices
def test_having_left_a_product_does_not_hide_a_later_rule(place, monkeypatch):
    import cupy

    a, b = place.put(*operands())

    def errors():
        return [error(call(cupy, a, b), call(np, wide(a), wide(b))) for call in CALLS.values()]

    def named():
        return a @ b

    with ps.accelerate():
        assert max(errors() + errors()) < 1e-6
        monkeypatch.setenv("PRECISION_SELECT", "bf16")
        assert min(errors()) > 1e-4
        monkeypatch.setenv("PRECISION_SELECT", "named:*=bf16")
        assert max(errors() + errors()) < 1e-6 < error(named(), wide(a) @ wide(b))


def test_small_and_float64_products_are_left_without_a_decision(emulate):
    place = emulate()
    with ps.accelerate():
        place.put(normal(4, 4, dtype="d")) @ place.put(normal(4, 4, dtype="d"))
        assert devices.inventory.cache_info().currsize == 0
        for rows in range(1, 20):
            place.put(normal(rows, 4)) @ place.put(normal(4, 4))
    assert lookup.route_for.cache_info().currsize == 0


def test_the_real_cupy_is_hooked_when_it_is_imported():
    pytest.importorskip("cupy")
    code = """
import sys, precision_select as ps
with ps.accelerate():
    assert "cupy" not in sys.modules
    import cupy
    print("__matmul__" in vars(cupy.ndarray), cupy.matmul is not cupy.linalg._product.matmul)
print("__matmul__" in vars(cupy.ndarray), cupy.matmul is cupy.linalg._product.matmul)
"""
    assert run_python(code).split() == ["True", "True", "False", "True"]


@on_devices
def test_another_librarys_wrapper_still_runs(place, monkeypatch):
    cupy, calls = sys.modules.get("cupy") or pytest.importorskip("cupy"), []
    own, a = cupy.matmul, place.put(normal(64, 64))
    monkeypatch.setattr(cupy, "matmul", functools.wraps(own)(lambda a, b: calls.append(1) or own(a, b)))
    with ps.accelerate(), ps.override("bf16"):
        cupy.matmul(a, a)
    assert calls == [1]


@on_devices
def test_opt_einsum_finds_the_functions_that_are_in_place(place, observed):
    a, get_func = place.put(normal(64, 64)), opt_einsum.backends.get_func
    own = get_func("tensordot", "cupy")
    with ps.accelerate(), ps.override("bf16"):
        get_func("tensordot", "cupy")(a, a, 1)
    assert get_func("tensordot", "cupy") is own and [seen.decision.precision for seen in observed] == ["bf16_f32"]


def test_a_cupy_without_linalg_matmul(emulate):
    emulate()
    cupy = sys.modules["cupy"]
    del cupy.linalg.matmul
    own = cupy.matmul
    with ps.accelerate():
        assert cupy.matmul is not own
    assert cupy.matmul is own and not vars(cupy.linalg)


@pytest.mark.parametrize("name", ["@", "tensordot"])
def test_a_call_that_lacks_memory_is_cupys_own_for_a_while(emulate, monkeypatch, name):
    place, attempts = emulate(), []
    a, b = normal(2, 24, 32), normal(2, 32, 40)
    call, exact = functools.partial(CALLS[name], sys.modules["cupy"], *place.put(a, b)), CALLS[name](np, wide(a), b)

    def no_memory(*_):
        attempts.append(1)
        raise MemoryError

    with ps.accelerate(), monkeypatch.context() as patches:
        patches.setattr(type(cupy_library()), "scratch", no_memory)
        for stricter in ("f64", "1e-7"):
            with ps.override(stricter), pytest.raises(MemoryError):
                call()
        with ps.override("bf16"), ps.record() as recording:
            assert max(error(call(), exact) for _ in range(3)) < 1e-6 and len(attempts) == 3
            (row,) = recording.rows
            patches.undo()
            assert max(error(call(), exact) for _ in range(64)) > 1e-4
    assert (row["precision"], row["calls"]) == ("f32_f32", 3) and "no memory" in row["passed_on"]


@pytest.mark.gpu
def test_a_pool_that_just_fits_cupys_own_product():
    import cupy

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(3 * 4 * 8192**2 + 2**20)
    with cupy.cuda.using_allocator(pool.malloc):
        a, b = (cupy.full((8192, 8192), value, "f") for value in (1 + 2.0**-12, 2.0**-13))
        with ps.accelerate(), ps.override("bf16"), ps.record() as recording:
            assert float((a @ b)[5, 7]) == pytest.approx(1 + 2.0**-12, abs=2e-4)  # BF16 would give 1
    assert "no memory" in recording.rows[0]["passed_on"]
