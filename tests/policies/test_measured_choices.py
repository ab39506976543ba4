"""The model proposes, and the card decides."""

import dataclasses
import itertools
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.device.resources import DeviceResources
from precision_select.hardware.calibration import calibration_of, card_key
from precision_select.hardware.catalogue import typical_rates
from precision_select.policies import timings
from precision_select.policies.timings import Timings

from ..algorithms.f16_sums.forms import TILED
from ..support import error, normal, to_host, wide

pytestmark = pytest.mark.usefixtures("slow_h100", "slow_card")
SLOW_H100, SLOW_GEFORCE = (
    ("NVIDIA H101", 14, (9, 0), "0000:01:00.0"),
    ("NVIDIA GeForce RTX 4091", 5, (8, 9), "0000:01:00.0"),
)
SHORT_SUMS, DOUBTED, LIBRARY = "split_f32/short, else thirds", "split_f32/short, all thirds", "the library"


@pytest.fixture
def operands(emulate, monkeypatch):
    monkeypatch.setattr("precision_select.accelerating.measuring.PART_US", 1e9)  # a part would be another kind
    return emulate(SLOW_H100).put(normal(128, 128), normal(128, 128, seed=1))


def stored():
    (path,) = Path(os.environ["PRECISION_SELECT_CACHE"]).glob("*.json")
    return json.loads(path.read_text())["timings"]


def caught(a, b, **keywords):
    """The result, and the recording's row."""
    with ps.accelerate(**keywords), ps.record() as recording:
        result = a @ b
    (row,) = recording.rows
    assert row["calls"] == 1 and error(result, wide(a) @ wide(b)) < (5e-3 if keywords else 2e-6)
    return to_host(result), row


@pytest.mark.parametrize(("ours", "is_taken"), [(4e4, True), (9e4, True), (9.2e4, False), (2.3e5, False)])
def test_the_first_call_gets_the_winner_of_the_whole_call(card, operands, observed, ours, is_taken):
    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": ours}
    before = [to_host(x) for x in operands]
    result, row = caught(*operands)
    assert [ways[0] for ways in card.raced] == ["f32_f32", "f32_f32", LIBRARY] and len(observed) == 1
    assert (row["precision"], row["passed_on"] is None) == ("split_f32" if is_taken else "f32_f32", is_taken)
    assert row["measured_gain"] == round(1e5 / ours, 2)
    assert f"ours was measured on this card at {1e5 / ours:.2f} times the speed of the library" in row["reason"]
    assert (observed[0].plan is not None) == is_taken and "measured on this card" in observed[0].decision.reason
    assert all(np.array_equal(x, to_host(y)) for x, y in zip(before, operands, strict=True))

    card.next_process()
    card.times = {}
    again, repeated = caught(*operands)
    assert not card.raced and np.array_equal(again, result) and repeated["reason"] == row["reason"]


def test_each_layout_is_a_kind_of_its_own_and_near_sizes_are_one(card, operands):
    (a, b), card.times = operands, {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": 4e4}
    assert caught(a, b)[1]["passed_on"] is None
    card.times["ours"] = 2e5
    assert caught(a.T, b)[1]["passed_on"] and len(card.raced) == 4
    assert caught(a[:120], b)[1]["passed_on"] is None is caught(a, b)[1]["passed_on"] and len(card.raced) == 4
    assert sum("float32 128x128 by 10, float32 128x128)" in kind.replace("'", "") for kind in stored()) == 1


@pytest.mark.parametrize(("doubted", "way"), [(6e4, "thirds"), (2e5, "library")])
def test_the_way_for_doubted_data_is_timed_apart(card, operands, observed, doubted, way):
    card.times = {SHORT_SUMS: 3e4, DOUBTED: doubted}
    ps.matmul(*operands, precision="accurate")
    assert card.raced == [["f32_f32", SHORT_SUMS], ["f32_f32", DOUBTED]]
    assert observed[-1].decision._method.name.endswith(f"else {way}")


def test_a_method_that_loses_is_not_timed_as_a_whole(card, operands):
    _, row = caught(*operands)
    assert len(card.raced) == 1 and "1.00 times the speed of f32_f32" in row["passed_on"] and row["measured_gain"] == 1


def test_rates_that_wrongly_promise_nothing_hide_no_gain(card, operands):
    rates = typical_rates(ps.detect()[0])
    flat = dataclasses.replace(rates, **dict.fromkeys(("tf32_f32", "bf16_f32", "f16_f32", "f16_f16"), rates.f32_f32))
    calibration_of(card_key(0), os.environ["PRECISION_SELECT_CACHE"]).start_afresh(flat, {})
    assert ps.select(*operands, precision="accurate").precision == "f32_f32"
    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": 4e4}
    assert caught(*operands)[1]["precision"] == "split_f32" == ps.select(*operands, precision="accurate").precision


@pytest.mark.parametrize(("f16", "expected"), [(6e4, ("f16_f16", "class")), (9.5e4, ("bf16_f32", "calibration"))])
def test_fp16_sums_must_win_in_our_own_calls(card, emulate, observed, f16, expected):
    x, w = emulate(SLOW_GEFORCE).put(normal(256, 256), normal(256, 256, seed=1))
    card.times = {TILED[1]._method.name: f16}
    ps.linear(x, w, check=False), ps.select(x, w), ps.prepare(w)
    assert not card.raced and {(x.decision.precision, x.decision.source) for x in observed} == {("f16_f16", "class")}
    assert error(ps.linear(x, w), wide(x) @ wide(w).T) < 5e-3 and card.raced == [
        ["bf16_f32", *(x._method.name for x in TILED)]
    ]
    assert (observed[-1].decision.precision, observed[-1].decision.source) == expected
    assert f"measured on this card at {1e5 / f16:.2f} times" in observed[-1].decision.reason

    card.next_process()
    ps.linear(x, w, check=False), ps.prepare(w)
    assert not card.raced and [(x.decision.precision, x.decision.source) for x in observed[-2:]] == [expected] * 2
    assert ps.select(x, w, precision="f16_f16").source == "call"


def test_fp16_sums_are_not_proposed_on_other_cards(card, operands):
    assert error(ps.matmul(*operands), wide(operands[0]) @ wide(operands[1])) < 5e-3 and not card.raced


@pytest.mark.parametrize("how", ["gpu", "class", "deterministic"])
def test_where_the_catalogue_decides_nothing_is_timed_or_read(card, emulate, monkeypatch, observed, how):
    x, w = emulate(SLOW_GEFORCE).put(normal(256, 256), normal(256, 256, seed=1))
    ps.linear(x, w)
    assert observed[-1].decision.source == "calibration"
    if how == "deterministic":
        monkeypatch.setitem(
            sys.modules, "torch", types.SimpleNamespace(are_deterministic_algorithms_enabled=lambda: True)
        )
    with ps.override("class" if how == "class" else None, gpu=ps.detect()[0] if how == "gpu" else None):
        ps.linear(x, w), ps.linear(x[:128], w)
    assert [x.decision.precision for x in observed[-2:]] == ["f16_f16"] * 2 and len(card.raced) == 1


def test_small_work_is_never_timed(card, emulate):
    a, b = emulate().put(normal(64, 64), normal(64, 64, seed=1))
    caught(a, b), caught(a, b, fast=True), ps.matmul(a, b, precision="accurate")
    assert not card.raced and not os.path.exists(os.environ["PRECISION_SELECT_CACHE"])


def test_a_kind_without_a_timing_stays_the_librarys_during_a_capture(card, operands, monkeypatch):
    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": 4e4}
    with monkeypatch.context() as capturing:
        capturing.setattr(DeviceResources, "is_capturing", lambda *_: True)
        assert "no timing yet" in caught(*operands)[1]["passed_on"] and not card.raced
    assert caught(*operands)[1]["passed_on"] is None


@pytest.mark.parametrize("cause", ["busy", "scattered", "memory"])
def test_timings_that_cannot_be_trusted_last_only_for_the_process(card, operands, cause):
    def no_memory():
        raise MemoryError

    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4}
    ps.matmul(*operands, precision="accurate")
    card.times["ours"] = {"busy": 2e5, "scattered": itertools.cycle([1.5e3, 5e2]).__next__, "memory": no_memory}[cause]
    card.times[LIBRARY], card.delay = 1e3, 2000 if cause == "busy" else 10
    rows = [caught(*operands)[1] for _ in range(2)]
    assert len(card.raced) == 3 and len(stored()) == 2 and rows[0]["reason"] == rows[1]["reason"]
    assert (rows[0]["passed_on"] is None) == (cause == "scattered")
    card.next_process()
    caught(*operands)
    assert len(card.raced) == 1


def test_a_process_times_a_bounded_number_of_kinds(card, operands, monkeypatch):
    monkeypatch.setattr(Timings, "count", timings._MOST_KINDS)
    _, row = caught(*operands)
    assert not card.raced and row["measured_gain"] is None and "estimated" in row["reason"]


def test_an_unwritable_folder_leaves_a_quiet_working_program(card, operands, monkeypatch, tmp_path, recwarn):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PRECISION_SELECT_CACHE", str(tmp_path / "file" / "cache"))
    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": 4e4}
    assert [caught(*operands)[1]["passed_on"] for _ in range(2)] == [None] * 2 and len(card.raced) == 3 and not recwarn


def test_the_report_lists_what_was_measured_and_a_terminal_is_told(card, operands, capsys, monkeypatch):
    card.times = {SHORT_SUMS: 3e4, DOUBTED: 6e4, "ours": 4e4}
    timings.tell_a_terminal_once.cache_clear()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    caught(*operands)
    assert capsys.readouterr().err.count("timing products on this GPU") == 1
    assert main([]) == 0
    text = capsys.readouterr().out
    assert "have been timed: 3" in text and "2.50x" in text and "cupy.matmul(float32 128x128, float32 128x128)" in text
