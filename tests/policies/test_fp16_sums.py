"""Who gets short FP16 sums, who gets cuBLAS's long ones, and who gets neither."""

import pickle

import pytest

import precision_select as ps
from precision_select.algorithms.f16_sums.method import LongF16Sums, ShortF16Sums
from precision_select.device import triton_compiler

from ..algorithms.f16_sums.forms import TILED, entries
from ..support import error, normal, wide

GEFORCE = "NVIDIA GeForce RTX 4091", 5, (8, 9), "0000:01:00.0"


def sums_for(a="float32", b=None, gpu="RTX 4090", **keywords):
    decision = ps.select(ps.Spec((4096, 4096), a), ps.Spec((4096, 4096), b or a), gpu=gpu, **keywords)
    return {ShortF16Sums: "short", LongF16Sums: "long"}.get(type(decision._method), decision.precision)


@pytest.mark.parametrize("rules", [None, "class"])
@pytest.mark.parametrize("gpu", ["RTX 3090", "RTX 4090", "RTX 5090"])
def test_the_automatic_choice_and_class_mean_short_sums(rules, gpu):
    with ps.override(rules):
        assert {sums_for(dtype, gpu=gpu) for dtype in ("float32", "float16", "bfloat16")} == {"short"}
        assert sums_for("bfloat16", "q4_k", gpu) == "short"
        assert sums_for("bfloat16", gpu=gpu, out_dtype="float32") == "bf16_f32"


def test_naming_the_precision_or_a_back_end_means_long_sums():
    assert sums_for(precision="f16_f16") == "long"
    for keywords in ({"rules": "f16_f16"}, {"backend": "cublas"}):
        with ps.override(keywords.get("rules"), backend=keywords.get("backend")):
            assert sums_for() == "long"


def test_long_sums_are_a_candidate_only_under_a_measured_tolerance():
    assert sums_for(precision="fastest", tolerance=1e-2) == "long"
    assert sums_for(precision="fastest", tolerance=1e-3) == "short"
    assert sums_for(precision="fastest", tolerance=0.5, check=False, gpu="RTX 3090") == "short"


def test_an_rtx_20_card_keeps_long_sums_only_for_quantized_weights():
    assert [sums_for("float16", b, "RTX 2080 Ti") for b in ("float16", "q4_k")] == ["f16_f32", "long"]
    assert sums_for(gpu="RTX 2080 Ti") == "f16_f32"


@pytest.mark.parametrize("gpu", ["H100", "DGX Spark", "RTX PRO 6000"])
def test_other_classes_get_no_fp16_sums(gpu):
    assert [sums_for(dtype, gpu=gpu) for dtype in ("float16", "bfloat16")] == ["f16_f32", "bf16_f32"]


def test_a_decision_keeps_its_sums_and_its_tiling():
    for decision in TILED:
        assert pickle.loads(pickle.dumps(decision))._method == decision._method
        assert sums_for(precision=decision) == "short"


def test_a_prepared_weight_gets_long_sums_only_where_the_user_names_them():
    weight, x = ps.prepare(normal(64, 256), gpu="RTX 4090"), normal(256, 8)
    methods = (
        ps.select(weight, x, **keywords)._method
        for keywords in ({"gpu": "RTX 4090"}, {"gpu": "RTX 2080 Ti"}, {"gpu": "RTX 4090", "precision": "f16_f16"})
    )
    assert list(map(type, methods)) == [ShortF16Sums, ShortF16Sums, LongF16Sums]


def test_without_triton_dense_operands_get_fp32_sums(emulate, slow_card, monkeypatch, observed):
    monkeypatch.setattr(triton_compiler, "triton_version", lambda: None)
    a = emulate(GEFORCE).put(normal(128, 128, dtype="e"))
    assert error(ps.matmul(a, a), wide(a) @ wide(a)) < 3e-4
    assert observed[0].decision.precision == "f16_f32" and "needs Triton" in observed[0].decision.reason


@pytest.mark.parametrize("fastest", [None, 0, 2])
def test_the_measurement_chooses_the_tiling_or_refuses_the_kernel(emulate, slow_card, card, observed, fastest):
    a, b = emulate(GEFORCE).put(normal(128, 256, dtype="e"), normal(256, 128, dtype="e"))
    card.times = {x._method.name: 9.5e4 for x in TILED} | (
        {} if fastest is None else {TILED[fastest]._method.name: 7e4}
    )
    assert error(ps.matmul(a, b), wide(a) @ wide(b)) < 5e-4
    (seen,) = observed
    assert card.raced == [["f16_f32", *(x._method.name for x in TILED)]]
    if fastest is None:
        assert (seen.decision.precision, seen.decision.source, entries(seen)) == ("f16_f32", "calibration", ["cuBLAS"])
    else:
        assert seen.decision._method == TILED[fastest]._method and entries(seen) == ["sum_in_fp16"]
