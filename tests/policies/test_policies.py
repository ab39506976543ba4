import dataclasses
import logging
import pickle

import pytest

import precision_select as ps
from precision_select.hardware.catalogue import CATALOGUE

from ..emulator import modules
from ..support import normal

LARGE, SKINNY, TINY = (8192, 8192, 8192), (16, 14336, 4096), (64, 64, 64)
PROMPT, TOKEN = (2048, 14336, 4096), (1, 14336, 4096)


def select(shape=LARGE, a="f32", b=None, gpu="RTX 4090", **keywords):
    m, n, k = shape
    return ps.select(ps.Spec((m, k), a), ps.Spec((k, n), b or a), gpu=gpu, **keywords)


def outcome(*arguments, **keywords):
    decision = select(*arguments, **keywords)
    return f"{decision.precision} {decision.source}"


CASES = [
    (LARGE, "f32", "f32", None),
    (LARGE, "f16", "bf16", None),
    (LARGE, "bf16", "f32", None),
    (PROMPT, "bf16", "q4_k", None),
    (LARGE, "f32", "f32", "lm_head"),
    (SKINNY, "f32", "f32", None),
]
GEFORCE = "f16_f16 f16_f16 bf16_f32 f16_f16 bf16_f32 tf32_f32"
OTHERS = "bf16_f32 f16_f32 bf16_f32 bf16_f32 bf16_f32 tf32_f32"
OLDER = "f16_f32 f16_f32 f16_f32 f16_f32 f16_f32 f32_f32"
DECISIONS = {
    "GTX 1660": "f32_f32 f32_f32 f32_f32 f32_f32 f32_f32 f32_f32",
    "RTX 2080 Ti": "f16_f32 f16_f32 f16_f32 f16_f16 f16_f32 f32_f32",
    **dict.fromkeys(["RTX 3060", "RTX 3090", "RTX 4070 Ti", "RTX 4090", "RTX 5080", "RTX 5090"], GEFORCE),
    **dict.fromkeys(["V100", "T4", "TITAN RTX"], OLDER),
    **dict.fromkeys(["L4", "A10G", "H200", "H20", "B200", "B300"], OTHERS),
    **dict.fromkeys(["A100", "RTX A6000", "L40S", "H100", "RTX PRO 6000", "DGX Spark"], OTHERS),
}


@pytest.mark.parametrize("model", CATALOGUE)
def test_every_card_in_the_catalogue(model):
    assert " ".join(select(shape, a, b, model, op=op).precision for shape, a, b, op in CASES) == DECISIONS[model]
    assert select(LARGE, gpu=model).source == select(PROMPT, "f32", "q4_k", model).source == "class"
    assert select(TINY, gpu=model).precision == select(TOKEN, "f32", "q4_k", model).precision == "f32_f32"
    own = [outcome(LARGE, a, b, model) for a, b in (("f64", "f16"), ("c64", "f32"), ("c64", "f64"), ("c128", "q4_0"))]
    assert own == ["f64_f64 class", "f32_f32 class", "f64_f64 class", "f64_f64 class"]


@pytest.mark.parametrize(
    ("env", "context", "keywords", "expected"),
    [
        ("", None, {}, "f16_f16 class"),
        ("", None, {"shape": SKINNY}, "tf32_f32 shape"),
        ("", None, {"shape": SKINNY, "a": "f16"}, "f16_f32 shape"),
        ("", None, {"shape": SKINNY, "op": "lm_head"}, "tf32_f32 shape"),
        ("bf16", None, {"shape": TINY}, "bf16_f32 env"),
        ("bf16", "tf32", {}, "tf32_f32 context"),
        ("bf16", "*.up=tf32", {"op": "mlp.down"}, "bf16_f32 env"),
        ("bf16", "auto", {"shape": TINY}, "f32_f32 shape"),
        ("bf16", "class", {"shape": TINY}, "f16_f16 class"),
        ("class", None, {"shape": TOKEN, "b": "q4_0"}, "f16_f16 class"),
        ("bf16", "tf32", {"precision": "f64"}, "f64_f64 call"),
        ("", None, {"precision": "auto"}, "f16_f16 class"),
        ("", None, {"precision": "f16", "shape": TOKEN, "b": "q4_0"}, "f16_f16 call"),
        ("", None, {"precision": "f16", "op": "router"}, "f16_f16 call"),
        ("", None, {"precision": "bf16", "a": "f64"}, "bf16_f32 call"),
        ("", None, {"precision": "tf32", "a": "c64"}, "tf32_f32 call"),
        ("", None, {"require": "f32_accumulate"}, "bf16_f32 requirement"),
        ("", None, {"require": "f32_accumulate", "a": "f16"}, "f16_f32 requirement"),
        ("", None, {"require": "f32_accumulate", "gpu": "h100"}, "bf16_f32 class"),
        ("split", None, {"require": "f32"}, "f32_f32 requirement"),
        ("f64", None, {"require": "f32"}, "f64_f64 env"),
        ("", "f32", {"require": "F64 "}, "f64_f64 requirement"),
        ("f16", None, {"op": "output.weight"}, "bf16_f32 requirement"),
        ("force:f16", None, {"op": "output.weight"}, "f16_f16 env"),
        ("force:f16", None, {"require": "f32_accumulate"}, "bf16_f32 requirement"),
        ("force:f16", None, {"a": "f64"}, "f64_f64 requirement"),
        ("", "force:tf32", {"a": "c64"}, "f32_f32 requirement"),
        ("", None, {"op": "model.layers.3.mlp.gate"}, "f32_f32 requirement"),
        ("", None, {"op": "model.layers.3.mlp.gate_proj"}, "f16_f16 class"),
        ("", None, {"op": "blk.0.ffn_gate_inp.weight"}, "f32_f32 requirement"),
        ("", None, {"op": "blk.0.attn_output.weight"}, "f16_f16 class"),
        ("", None, {"op": "Router"}, "f16_f16 class"),
        ("*attn.*=f32,bf16", None, {"op": "h.0.self_attn.q"}, "f32_f32 env"),
        ("*attn.*=f32,attn.q.weight=tf32", None, {"op": "h.0.attn.q"}, "tf32_f32 env"),
        ("bf16,q=auto", None, {"op": "attn.q"}, "f16_f16 class"),
    ],
)
def test_who_decides(monkeypatch, env, context, keywords, expected):
    monkeypatch.setenv("PRECISION_SELECT", env)
    with ps.override(context):
        assert outcome(**keywords) == expected


def test_overrides_nest():
    with ps.override("tf32,up=f64", gpu="T4"):
        with ps.override("down=f32", gpu="H100"):
            assert [select(op=op, gpu=None).precision for op in ("up", "down", None)] == [
                "f64_f64",
                "f32_f32",
                "tf32_f32",
            ]
        assert select(op="up", gpu=None).gpu.name == "Tesla T4"
    assert outcome() == "f16_f16 class"


@pytest.mark.parametrize(
    "text", ["TF32,up=F32", " tf32 , up = fp32 ", "'tf32,up=f32'", '"tf32;up=f32;"\r', "tf32,up=Force: float32,\r\n"]
)
def test_settings_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv("PRECISION_SELECT", text)
    assert [outcome(), outcome(op="up")] == ["tf32_f32 env", "f32_f32 env"]


@pytest.mark.parametrize("text", ["RTX 4090", "rtx4090", '"NVIDIA GeForce RTX 4090"\r', "GeForce", "rtx-4090 ", "4090"])
def test_cards_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv("PRECISION_SELECT_GPU", text)
    assert select(gpu=None).gpu == CATALOGUE["RTX 4090"]


@pytest.mark.parametrize(
    ("name", "text", "accepted"),
    [
        ("PRECISION_SELECT", "fast", "bf16_f32 .*auto, class or force"),
        ("PRECISION_SELECT", "half", "f16_f16 or f16_f32"),
        ("PRECISION_SELECT", "up=", "bf16_f32"),
        ("PRECISION_SELECT", "=f32", "PATTERN=VALUE"),
        ("PRECISION_SELECT", "bf16 up=f32", "PATTERN=VALUE"),
        ("PRECISION_SELECT", "bf16,f32", "one bare value"),
        ("PRECISION_SELECT", "force:auto", "bf16_f32"),
        ("PRECISION_SELECT_GPU", "RTX 9999", "geforce.*DGX Spark"),
        ("PRECISION_SELECT_LOG", "loud", "1 or 0"),
    ],
)
def test_bad_settings(monkeypatch, name, text, accepted):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name} must be .*{accepted}"):
        select()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"precision": "f16", "require": "f32_accumulate"},
            "requires f32_accumulate, precision must be f8_f32, bf16_f32",
        ),
        ({"precision": "split", "require": "f32"}, "must be f32_f32, split_f64 or f64_f64; got 'split_f32'"),
        ({"precision": "bf16", "tolerance": 1e-3}, "must reach tolerance=0.001; got bf16_f32"),
        ({"precision": "bf16", "gpu": "T4"}, "needs compute capability 8.0, and Tesla T4 has 7.5"),
        ({"precision": "float16"}, "f16_f16 or f16_f32"),
        ({"b": "q4_k", "shape": (1, 1, 100)}, "block size, 256; got 100"),
    ],
)
def test_contradictions(keywords, message):
    with pytest.raises(ValueError, match=message):
        select(**keywords)


@pytest.mark.parametrize(
    ("asked", "gpu", "expected"),
    [("bf16", "T4", "f16_f32"), ("tf32", "T4", "split_f32"), ("tf32", "GTX 1660", "f32_f32")],
)
def test_an_override_that_the_card_lacks_warns_once(monkeypatch, asked, gpu, expected):
    monkeypatch.setenv("PRECISION_SELECT", asked)
    with pytest.warns(UserWarning, match=f"using {expected} instead") as warned:
        assert outcome(gpu=gpu) == outcome(TINY, gpu=gpu) == f"{expected} env"
    assert len(warned) == 1


def test_the_real_card_limits_a_pretended_one(emulate):
    a = emulate(("Tesla T4", 14, (7, 5), "0000:01:00.0")).put(normal(4, 4, dtype="bfloat16"))
    with pytest.warns(UserWarning, match="Tesla T4 has 7.5"):
        assert ps.select(a, a, gpu="H100").precision == "f16_f32"
    with pytest.raises(ValueError, match=r"Tesla T4 has 7\.5"):
        ps.matmul(a, a, gpu="H100", precision="bf16")
    assert select(gpu=None).gpu.name == "Tesla T4" and outcome(gpu="H100") == "bf16_f32 class"


def test_specs_follow_the_current_device(emulate):
    emulate(modules.H100, ("NVIDIA GeForce RTX 4090", 5, (8, 9), "0000:01:00.0"))
    import cupy

    assert select(gpu=None).precision == "bf16_f32"
    with cupy.cuda.Device(1):
        assert (select(gpu=None).precision, select(gpu=None).gpu) == ("f16_f16", CATALOGUE["RTX 4090"])
    assert select(gpu=None).gpu == CATALOGUE["H100"]


def test_specs_mean_the_host_where_there_is_no_gpu(no_gpu, monkeypatch):
    monkeypatch.setenv("PRECISION_SELECT", "bf16")
    assert (select(gpu=None).gpu, select(gpu=None).precision) == (None, "f32_f32")


def test_the_host_is_not_credited_with_a_fused_kernel(no_gpu):
    quantized, dense = select(TOKEN, b="q4_0", gpu=None), select(TOKEN, gpu=None)
    assert quantized.expected_error == dense.expected_error and "fused" not in quantized.reason


@pytest.mark.parametrize(
    ("precision", "a", "expected"),
    [
        ("f16", "f16", True),
        ("f16_f32", "f16", False),
        ("f16_f32", "f32", True),
        ("bf16", "f32", False),
        ("split", "f32", True),
    ],
)
def test_needs_guard(precision, a, expected):
    assert select(a=a, precision=precision).needs_guard is expected


def test_values_are_frozen_and_picklable():
    decision = select(tolerance=2e-5, gpu="H100")
    assert pickle.loads(pickle.dumps(decision)) == decision
    assert select(precision=decision, gpu="H100").expected_error == decision.expected_error
    with pytest.raises(dataclasses.FrozenInstanceError):
        decision.precision = "f16_f16"
    bf16 = ps.Precision("BF16")
    assert (bf16.input_dtype.name, bf16.accumulate_dtype.name, bf16.cublas_compute_type) == ("bfloat16", "float32", 68)


def test_each_distinct_decision_is_logged_once(monkeypatch, caplog, capsys):
    select(op="up\x1b[2J")
    monkeypatch.setenv("PRECISION_SELECT_LOG", "1")
    with caplog.at_level(logging.DEBUG, "precision_select"):
        for shape in (LARGE, LARGE, (8192, 8192, 16384), TINY):
            select(shape, op="up\x1b[2J")
    printed = capsys.readouterr().err.splitlines()
    assert printed == [f"precision_select: {message}" for message in caplog.messages] and len(printed) == 2
    assert printed[0].startswith(r"precision_select: up\x1b[2J on NVIDIA GeForce RTX 4090: f16_f16 because")


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"tolerance": 1e-2}, "bf16_f32 class"),
        ({"tolerance": 2e-3}, "f16_f32 requirement"),
        ({"tolerance": 1e-4}, "split_f32 requirement"),
        ({"tolerance": 2e-5}, "split_f32 requirement"),
        ({"tolerance": 1e-6}, "f64_f64 requirement"),
        ({"tolerance": 1e-4, "gpu": "RTX 4090"}, "split_f32 requirement"),
        ({"tolerance": 0.5, "gpu": "RTX 4090"}, "f16_f16 class"),
        ({"tolerance": 1e-4, "a": "f16", "out_dtype": "f32"}, "f16_f32 class"),
        ({"tolerance": 0.5, "a": "f64"}, "f64_f64 class"),
        ({"tolerance": 0.5, "op": "router", "gpu": "RTX 4090"}, "f32_f32 requirement"),
        ({"tolerance": 1e-2, "b": "q4_0", "shape": TOKEN}, "f32_f32 shape"),
        ({"tolerance": 1e-5, "b": "q4_0", "shape": TOKEN}, "f32_f32 shape"),
    ],
)
def test_tolerance_takes_the_fastest_precision_within_it(keywords, expected):
    keywords = {"shape": (4096, 4096, 4096), "gpu": "H100", **keywords}
    assert outcome(**keywords) == expected
    assert select(**keywords).expected_error <= keywords["tolerance"]


def test_tolerance_is_a_floor_under_overrides():
    with ps.override("force:f32"):
        assert outcome(tolerance=1e-2, gpu="H100") == "f32_f32 context"
    with ps.override("force:bf16"):
        assert outcome(tolerance=2e-3, gpu="H100") == "f16_f32 requirement"


def test_a_tolerance_that_nothing_reaches_names_the_best_on_offer():
    with pytest.raises(ValueError, match=r"at least 0\.000491, which f64_f64 reaches with a float16 result"):
        select(a="f16", tolerance=1e-4)
    assert select(a="f16", tolerance=0.000491).expected_error <= 0.000491


def test_f16_f16_is_given_its_worst_case():
    assert select(precision="f16").expected_error == pytest.approx(4096 / 16 * 2**-11, rel=0.02)
