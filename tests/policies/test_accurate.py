"""Which means `accurate` takes, by card, type, shape and floor."""

import pickle

import numpy as np
import pytest

import precision_select as ps

from ..support import element_error, hard_operands, normal


def select(dtype="f32", side=8192, gpu="H100", precision="accurate", **keywords):
    x = ps.Spec((side, side), dtype)
    return ps.select(x, x, precision=precision, gpu=gpu, **keywords)


@pytest.mark.parametrize(
    ("gpu", "dtype", "side", "means"),
    [
        *((gpu, dtype, 8192, "split_f32") for gpu in ("H100", "A100", "B200") for dtype in ("f32", "c64")),
        ("H100", "f32", 256, "f32_f32"),
        *((gpu, "f32", 4096, "f32_f32") for gpu in ("RTX 2080 Ti", "GTX 1660", "V100")),
        ("RTX 5090", "f32", 4096, "split_f32"),
        *((gpu, dtype, 4096, "split_f64") for gpu in ("RTX 4090", "DGX Spark", "T4") for dtype in ("f64", "c128")),
        ("RTX 4090", "f64", 512, "f64_f64"),  # it would have to wait for a product of under a millisecond
        *((gpu, "f64", 8192, "f64_f64") for gpu in ("H100", "A100", "V100")),
        ("RTX 4090", "f16", 8192, "f16_f32"),
        ("RTX 4090", "bf16", 8192, "bf16_f32"),
        ("T4", "bf16", 8192, "f32_f32"),
    ],
)
def test_the_means(gpu, dtype, side, means):
    decision = select(dtype, side, gpu)
    assert (decision.precision, decision.source, decision._method.certified) == (means, "call", "split" in means)


def test_quantized_values_stay_exact():
    assert (
        ps.select(
            ps.Spec((8192, 8192), "f32"), ps.Spec((8192, 8192), "q4_k"), precision="accurate", gpu="H100"
        ).precision
        == "f32_f32"
    )


def test_a_floor_of_ieee_arithmetic_gets_the_librarys():
    assert select(require="f32_accumulate").precision == "split_f32"
    assert select(require="f32").precision == select(op="router").precision == "f32_f32"
    assert select(require="f64").precision == "f64_f64"
    assert {select("f64", gpu="RTX 4090", require=floor).precision for floor in ("f32", "f64")} == {"f64_f64"}


@pytest.mark.parametrize("text", ["accurate", " Accurate\r", "bf16,solver.*=ACCURATE"])
def test_an_override_may_ask_for_it(text):
    with ps.override(text):
        assert (decision := select(precision=None, op="solver.step")).precision == "split_f32"
        assert decision.source == "context" and "asks for accurate" in decision.reason
        assert select(precision="f16").precision == "f16_f16"
    with ps.override("bf16"):
        assert select().precision == "split_f32"


def test_a_tolerance_can_only_raise_it():
    assert select(tolerance=0.1).precision == "split_f32"
    assert select(tolerance=1e-7, out_dtype="d").precision == "f64_f64"
    assert select(precision=None, tolerance=1e-4).precision == "split_f32"


def test_split_tf32_names_the_same_means():
    for gpu, in_fp16 in (("H100", False), ("RTX 5090", True)):
        chosen, named = select(gpu=gpu), select(gpu=gpu, precision="split_tf32")
        assert (chosen.precision, named.precision) == ("split_f32", "split_tf32")
        assert chosen.expected_error == named.expected_error and named._method.sums_cross_in_fp16 == in_fp16
        for decision in (chosen, named):
            again = select(gpu=gpu, precision=pickle.loads(pickle.dumps(decision)))
            assert (again.precision, again._method) == (decision.precision, decision._method)
    assert "short sums" not in select(precision="split_f32").reason


def test_a_bare_tolerance_may_choose_short_sums():
    decision = select(side=4096, precision=None, tolerance=3e-6)
    assert "short sums" in decision.reason and decision.expected_error == pytest.approx(2e-6, rel=0.03)


def test_only_a_long_product_waits_to_leave_doubted_data_to_the_library():
    assert [select(side=side, gpu="RTX 5090")._method.waits for side in (2800, 8192)] == [False, True]
    assert not select(gpu="H100")._method.waits


def test_a_decision_keeps_its_certificate():
    decision = pickle.loads(pickle.dumps(select("f64", gpu="RTX 4090")))
    a, b = hard_operands("kernel", 20, 24, 100, np.float64)
    assert "certificate" in ps.select(a, b, precision=decision).reason
    assert element_error(ps.matmul(a, b, precision=decision), a, b) < 3e-14
    weight = ps.prepare(b.T, precision=decision, gpu="RTX 4090")
    assert element_error(ps.linear(a, weight), a, b) < 3e-14


def test_a_weight_that_was_prepared_for_less_is_an_error():
    x = normal(20, 32)
    with pytest.raises(ValueError, match="prepared for bf16_f32, but the call asks for accurate"):
        ps.linear(x, ps.prepare(x, precision="bf16"), precision="accurate")
    assert (
        element_error(ps.linear(x, ps.prepare(x, precision="accurate", gpu="H100"), precision="accurate"), x, x.T)
        < 2e-6
    )
