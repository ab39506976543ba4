"""`ps.tune`, mostly on the host, where it imitates a card."""

import collections
import dataclasses
import functools
import itertools
import math
import runpy
import sys
import types

import numpy as np
import pytest

import precision_select as ps
from precision_select.diagnostics.tuning import results as outcomes
from precision_select.diagnostics.tuning.candidates import OWN, policy_text
from precision_select.policies.op_names import Site
from precision_select.policies.overrides import parse_override
from precision_select.precisions import Precision

from ...support import ROOT, error, normal, on_gpu, wide

A, B = normal(64, 256), normal(256, 64, seed=1)


def two_sites(a=A, b=B):
    tolerant = ps.matmul(a, b)
    cancelling = ps.linear(a + 10, a + 10) - 100 * a.shape[1]
    return tolerant, cancelling[:, 1:] - cancelling[:, :-1]


def precisions_under(policy, work, gpu=None):
    with ps.accelerate(), ps.override(policy, gpu), ps.record() as recording:
        work()
    return [row["precision"] for row in sorted(recording.rows, key=lambda row: row["op"] or row["site"])]


def test_each_site_goes_as_low_as_the_result_allows(slow_card, tmp_path, monkeypatch):
    tuning = ps.tune(two_sites, tolerance=2e-3, gpu=slow_card)
    assert precisions_under(tuning.policy, two_sites) == ["f16_f16", "f16_f32"]
    with ps.override(tuning.policy):
        assert all(1e-5 < error(*pair) < 2e-3 for pair in zip(two_sites(), two_sites(wide(A), wide(B)), strict=True))
    text = str(tuning)
    assert "estimate" in text and "RTX 4091" in text and "times as fast" in text and "The whole" not in text
    assert text.count(f"  {__name__}.two_sites:") == 2 and text.endswith(tuning.policy)

    (path := tmp_path / "policy.txt").write_bytes(b"\xef\xbb\xbf" + tuning.policy.encode() + b"\r\n")
    assert precisions_under(f"@{path}", two_sites) == ["f16_f16", "f16_f32"]
    monkeypatch.setenv("PRECISION_SELECT", tuning.policy)
    assert precisions_under(None, two_sites, slow_card) == ["f16_f16", "f16_f32"]


def test_float64_sites_get_numbers(slow_card):
    work = functools.partial(two_sites, wide(A), wide(B))
    tuning = ps.tune(work, tolerance=1e-4, gpu=slow_card)
    values = [rule.value for rule in parse_override(tuning.policy, "context", "").rules if rule.pattern]
    assert len(values) == 2 and all(type(value) is float for value in values)
    lowered = ps.override(tuning.policy, slow_card)(work)()
    assert all(1e-12 < error(*pair) < 1e-4 for pair in zip(lowered, work(), strict=True))


def test_a_long_ladder_is_halved(slow_card):
    runs, a = itertools.count(1), wide(A)

    def work():
        next(runs)
        return ps.matmul(a / 3, a.T / 7)

    tuning = ps.tune(work, tolerance=1e-12, gpu=slow_card)
    assert precisions_under(tuning.policy, work, slow_card) == ["split_f64"] and next(runs) <= 11


def test_accept_judges_copies_and_a_failure_is_a_miss(slow_card):
    out, seen = np.empty((64, 64), np.float32), []

    def work():
        ps.matmul(A, B, out=out)
        if error(out, wide(A) @ B) > 4e-4:
            raise np.linalg.LinAlgError
        return {"y": out}

    def accept(result, reference):
        seen.append(error(result["y"], wide(reference["y"])))
        return True

    tuning = ps.tune(work, accept=accept, gpu=slow_card)
    assert precisions_under(tuning.policy, work) == ["f16_f32"] and seen[0] == 0 and 1e-4 < seen[-1] < 1e-3


def test_the_costliest_go_first_and_the_last_run_confirms(slow_card):
    policies = []

    def work():
        policies.append([ps.select(A, B, op=op).precision for op in ("small", "large")])
        return ps.matmul(A[:32], B, op="small"), ps.matmul(A, B, op="large")

    assert ps.tune(work, tolerance=1e-2, gpu=slow_card).policy == "accurate,large=f16_f16,small=f16_f16"
    assert policies[:4] == [["f32_f32"] * 2] * 2 + [["f32_f32", "f16_f16"], ["f16_f16"] * 2]
    assert policies[-1] == ["f16_f16"] * 2 and len(policies) > 5 and all("f8_f32" in one for one in policies[4:-1])
    policies.clear()
    tuning = ps.tune(work, tolerance=1e-9, max_runs=4, gpu=slow_card)
    assert len(policies) == 4 and policies[-1] == ["f32_f32"] * 2 and "stopped at max_runs=4" in str(tuning)


def test_more_sites_than_runs(slow_card):
    runs = itertools.count(1)

    def work():
        next(runs)
        results = [ps.matmul(A[:16], B[:, :16], op=f"layers.{index}") for index in range(60)]
        return results[17]

    tuning = ps.tune(work, tolerance=1e-5, gpu=slow_card)
    found = collections.Counter(precisions_under(tuning.policy, work))
    assert next(runs) <= 42 and found["f16_f16"] + found["f8_f32"] >= 55 and "layers.17=" not in tuning.policy


def test_a_policy_that_passed_by_luck_is_not_kept(slow_card):
    verdicts = iter([True, True, False, False, True])  # the reference, FP16, FP8, FP16 again, the reference
    tuning = ps.tune(lambda: ps.matmul(A, B), accept=lambda *_: next(verdicts), gpu=slow_card)
    assert tuning.policy == "accurate" and "passed once but not" in str(tuning)


def test_floors_calls_and_16_bit_operands_keep_their_say(slow_card):
    def work():
        with ps.override("tf32"):
            inner = ps.matmul(A, B, op="inner")
        named = ps.matmul(A, B, op="named", precision="split")
        return (
            inner,
            named,
            ps.matmul(A, B, op="router"),
            ps.matmul(A, B, op="lm_head"),
            ps.matmul(HALF, HALF.T, op="half"),
        )

    assert ps.tune(work, tolerance=1e-7, gpu=slow_card).policy == "accurate"
    entries = set(ps.tune(work, tolerance=0.1, gpu=slow_card).policy.split(","))
    assert entries == {"accurate", "half=f8_f32", "lm_head=bf16_f32"}


HALF = A.astype(np.float16)


def test_it_says_when_work_does_not_repeat_itself_or_has_nothing_to_tune():
    seeds = itertools.count()
    with pytest.raises(ValueError, match=r"does not repeat its own result .* differed by 1\.\d, over tolerance=0.001"):
        ps.tune(lambda: ps.matmul(normal(64, 256, seed=next(seeds)), B))
    with pytest.raises(ValueError, match="accept refused it"):
        ps.tune(two_sites, accept=lambda *_: False)
    assert "NumPy's own never do" in str(ps.tune(lambda: A @ B))
    assert "pass gpu=" in str(tuning := ps.tune(two_sites)) and tuning.policy == "accurate"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"work": A}, "work must be a function"),
        ({"work": lambda: None}, "result of work must be arrays or numbers"),
        ({"accept": 0.999}, "accept must be a function"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"max_runs": 2}, "max_runs must be at least 3"),
        ({"max_runs": 4.5}, "max_runs must be a whole number"),
        ({"gpu": "RTX 9"}, "gpu must be a class"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ps.PrecisionSelectError, match=message):
        ps.tune(**{"work": two_sites, **arguments})


def test_a_policy_means_each_name_and_no_other():
    lowered = ["0", "w[1]", "my op, #2='a'", "require", Site("m.<module>:3")]
    others = ["layers.0", "0.gradient", "w1", Site("m.<module>:3.gradient"), Site("m.<module>:30")]
    values = {**dict.fromkeys(others, OWN), **dict.fromkeys(lowered, Precision.BF16_F32), "solver": 1e-7}
    override = parse_override(text := policy_text(values), "context", "")
    assert {op: override.rule_for(op).value for op in values} == values and "w1" not in text and "#" not in text


@dataclasses.dataclass(frozen=True)
class Result:
    energy: float
    vectors: object


@pytest.mark.parametrize(
    ("result", "reference", "expected"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.125),
        (np.array([1.1e200, np.inf, np.nan]), np.array([1e200, np.inf, np.nan]), 0.1),
        (np.array([1, np.nan]), np.array([1.0, 1]), math.inf),
        (np.array([1, -np.inf]), np.array([1, np.inf]), math.inf),
        (np.array([1000, 1]), np.array([1000, 2]), math.inf),
        (np.zeros(2), np.zeros(3), math.inf),
        (np.ones(2), np.zeros(2), math.inf),
        (Result(1j, {"a": (np.zeros(0), "text")}), Result(2j, {"a": (np.zeros(0), "text")}), 0.5),
    ],
)
def test_the_distance_between_results(result, reference, expected):
    assert outcomes.distance(result, outcomes.kept(reference)) == pytest.approx(expected)


def test_a_pytorch_model(slow_card):
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.Linear(64, 256)), torch.from_numpy(A)
    work = ps.accelerate(model)(lambda: model(x))
    tuning = ps.tune(work, tolerance=1e-2, gpu=slow_card)
    assert set(tuning.policy.split(",")) == {"accurate", "0=f16_f16", "1=f16_f16"}


@on_gpu
@pytest.mark.xdist_group("large")
def test_plain_cupy_on_a_gpu(place):
    a, b = place.put(normal(8192, 4096), normal(4096, 8192))

    def work():
        return a @ b

    tuning = ps.tune(work, tolerance=1e-3)
    assert "The whole" in str(tuning) and "estimate" not in str(tuning)
    with ps.accelerate(), ps.override(tuning.policy):
        result = work()
    assert 1e-5 < outcomes.distance(result, work()) < 1e-3


def test_a_notebook_gets_the_progress_bar(monkeypatch, capsys):
    ps.tune(two_sites)
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    ps.tune(two_sites)
    assert "tuning" in capsys.readouterr().err


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples/tuning.py"))
    assert "times as fast" in capsys.readouterr().out


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


@pytest.mark.parametrize(
    "holder",
    [
        lambda x: collections.UserDict(values=x),
        lambda x: types.SimpleNamespace(values=x),
        lambda x: collections.deque([Slotted(x)]),
        lambda x: np.array([None, x], object),
        lambda x: Slotted(x).__init__,
    ],
)
def test_a_reused_buffer_is_judged_wherever_it_is_held(holder):
    buffer = np.ones(4)
    reference = outcomes.kept((1.0, holder(buffer)))
    assert outcomes.distance((1.0, holder(buffer)), reference) == 0
    buffer *= 1.25
    assert outcomes.distance((1.0, holder(buffer)), reference) == 0.25


def test_text_is_judged_too():
    assert outcomes.distance([1.0, "cat"], outcomes.kept([1.0, "cut"])) == np.inf


@pytest.mark.parametrize("hide", [lambda x: (item for item in x), lambda x: lambda: x, memoryview])
def test_what_cannot_be_looked_into_is_refused_under_a_tolerance(hide):
    def work():
        return 1.0, hide(ps.matmul(np.ones((8, 8), "f"), np.ones((8, 8), "f")))

    with pytest.raises(TypeError, match="whose contents a tolerance cannot judge"):
        ps.tune(work, tolerance=1e-3, gpu="H100")
    assert ps.tune(work, accept=lambda result, reference: result[0] == reference[0], gpu="H100").policy
