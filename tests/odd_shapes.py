"""The workload for compute-sanitizer: every kernel on odd shapes and views."""

import re

import numpy as np

import precision_select as ps
from precision_select.algorithms.attention.planner import Behaviour, attention_plan
from precision_select.algorithms.plain import planner as gemm_plans
from precision_select.arrays import cupy_library
from precision_select.device.bound_plans import BoundPlan
from precision_select.device.resources import resources_of
from precision_select.device.views import dense_view
from precision_select.dtypes import BF16, F16, F32, I8, I32
from precision_select.formats import FORMATS
from precision_select.solvers.launches import copying, elimination, run_kernel, substitution

from .algorithms.f16_sums.forms import SHORT
from .algorithms.plain.test_layouts import check_case
from .algorithms.split.forms import USUAL, WAITING
from .runtime.einsum.test_einsum import FOLDED, check_folded
from .support import ROOT, Place, by_method, error, expanded_weight, limit, mixed_units, normal, random_weight, wide

SOURCES = [path.read_text() for path in (ROOT / "precision_select").rglob("*.cu")]
ENTRIES = {name for source in SOURCES for name in re.findall(r"(\w+)\(const Args args\)", source)}
ATTENTION = (
    "measure_channels",
    "choose_scales",
    "split_rows",
    "attend",
    "sum_deltas",
    "differentiate_queries",
    "differentiate_keys",
)


def main():
    run_all()
    assert {kernel.entry for kernel in resources_of(0)._functions} == {
        *ENTRIES,
        "certify",
        "multiply",
        "sum_in_fp16",
        *ATTENTION,
    }
    print("all results right")


def run_all():
    import cupy

    cupy.cuda.set_allocator(None)  # inside the pool's large blocks, a stray access would go unnoticed
    place = Place("gpu")
    for seed in range(30):
        gemm_plans.PADDING_WORK = 1 if seed % 2 else 2**27
        check_case(place, seed, [1, 3, 13, 33, 70, 259])
    a, b = normal(1025, 3, 5), normal(1025, 5, 7)
    for precision in ("f32_f32", "tf32_f32"):
        a[-1, -1] = [3.4028e38, 0, 0, 0, 0]
        b[-1, 0] = 0.5
        assert error(ps.matmul(*place.put(a, b), precision=precision), wide(a) @ wide(b)) < limit(precision)
    for name, entry in FORMATS.items():
        weight, values = random_weight(place, name, 7, 3 * entry.block_values)
        cases = (3, "f32_f32"), (9, "f16_f16"), (11, "bf16_f32")
        for tokens, precision in (*cases, (37, "f16_f32")) if name in ("q6_k", "mxfp4") else cases:
            x = normal(tokens, weight.shape[1])
            assert error(ps.linear(place.put(x), weight, precision=precision), wide(x) @ values.T) < limit(precision)
        assert error(weight[place.put(np.array([6, 0]))], values[[6, 0]]) == 0
    weight, values = expanded_weight(place, "iq2_xs", 7, 256)
    assert error(ps.linear(place.put(x := normal(3, 256)), weight), wide(x) @ values.T) < limit("f32_f32")
    a, b = normal(3, 4099), normal(4099, 67)
    a[1, 0], b[0] = 3.4028e38, 2**-126
    assert error(ps.matmul(*place.put(a, b), precision="tf32"), wide(a) @ wide(b)) < limit("tf32_f32")
    for m, n, k, order in ((13, 33, 259, "C"), (3, 5, 16411, "C"), (3, 5, 16411, "F")):
        a, b = mixed_units(m, n, k)
        a[0, 0] = np.nan
        for w in (place.put(np.asarray(b, order=order)), ps.prepare(place.put(b.T), precision="tf32").T):
            with ps.override("f16_f32"):
                result = ps.matmul(place.put(a), w, tolerance=5e-3)
            assert error(result[1:], wide(a[1:]) @ wide(b)) < 5e-3
    for equation in FOLDED:
        for precision in ("bf16_f32", "f16_f16"):
            check_folded(place, equation, 5, precision, tolerance=1e-2)
    for m, n, k, dtype in ((13, 33, 259, "d"), (131, 3, 16411, "D")):
        a, b = mixed_units(m, n, k, dtype=dtype)
        a[0, 0] = np.inf
        assert error(ps.matmul(*place.put(a, b), precision="split_f64")[1:], a[1:] @ b) < 1e-14
    a, b = 10 + normal(131, 67), normal(67, 48)
    assert error(ps.matmul(*place.put(a, b), precision="fp8"), wide(a) @ wide(b)) < limit("f8_f32")
    run_accurate_products(place)
    run_attention(place)
    for order, dtype in (("C", BF16), ("F", F16), ("F", F32)):
        a, b = (np.asarray(normal(*shape, dtype=dtype), order=order) for shape in ((131, 67), (67, 37)))
        assert error(ps.matmul(*place.put(a, b), precision=SHORT), wide(a) @ wide(b)) < 5e-3
    for dtype in "fd":
        values, a, x = np.eye(45, dtype=dtype) * 2, *place.put(np.zeros((45, 45), dtype, "F"), np.ones((45, 37), dtype))
        run_kernel(copying, cupy_library(), place.put(values), a, True)
        run_kernel(substitution, cupy_library(), a.T, x, False)
        assert (x.get() == 0.5).all()
    square, pivots = place.put(np.eye(77, dtype="f") / 2, np.zeros((77, 1), "f"))
    run_kernel(elimination, cupy_library(), square, pivots)
    assert (pivots.get() == 0.5).all()


def run_attention(place):
    """The second key head is doubted. With keys of zeros, each query's result is the mean of the values."""
    query, value = normal(1, 4, 131, 37), normal(1, 2, 67, 37) * np.float32([1, 1e20])[:, None, None]
    arrays = {"query": query, "key": 0 * value, "value": value, "out": 0 * query, "mask": np.ones((1, 4, 131, 67), I8)}
    arrays |= {"statistics": np.zeros((1, 4, 3, 131), F32), "doubts": np.zeros((1, 2, 1, 1), I32)}
    gradients = {"gradient": np.ones_like(query), "of_query": 0 * query, "of_key": 0 * value, "of_value": 0 * value}
    placed, device = {name: place.put(x) for name, x in (arrays | gradients).items()}, resources_of(0)
    for names in (arrays, placed):
        views = {name: dense_view(name, placed[name].dtype, placed[name].shape) for name in names}
        plan = attention_plan(views, Behaviour(is_causal=False, is_like_unfused=True), device.capability)
        BoundPlan(plan, device).run(cupy_library(), {name: x.data.ptr for name, x in placed.items()})
    assert error(placed["out"][:, ::2, -1], wide(value).mean(2), axis=-1) < 1e-6
    assert error(placed["of_value"], np.full(value.shape, 2 * 131 / 67)) < 1e-6


def run_accurate_products(place):
    certified = by_method("split_f64", 15, certified=True)
    for method, dtype in (*((method, "f") for method in (USUAL, WAITING)), (certified, "d")):
        for order, k in (("C", 67), ("F", 1101)):
            a, b = (np.asarray(10 + normal(*shape, dtype=dtype), order=order) for shape in ((131, k), (k, 37)))
            a[0] = np.arange(k) == 3  # its tiles are doubted
            x, y = place.put(a, b)
            assert error(ps.matmul(x, y, precision=method, out_dtype=dtype), wide(a) @ wide(b)) < 1e-5
            assert error(ps.matmul(x, x.T, precision=method, out_dtype=dtype), wide(a) @ wide(a).T) < 1e-5


if __name__ == "__main__":
    main()
