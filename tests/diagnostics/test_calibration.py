import dataclasses
import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest

import precision_select as ps
from precision_select import caches
from precision_select.cli import main
from precision_select.diagnostics.report import report
from precision_select.hardware import calibration
from precision_select.hardware.rates import Rates

from ..support import ROOT, error, normal, wide

GEFORCE = ("NVIDIA GeForce RTX 4090", 5, (8, 9), "0000:01:00.0")
L40 = ("NVIDIA L40", 14, (8, 9), "0000:01:00.0")
WITH_PENALTY, WITHOUT = Rates(330, 165, 165, 83, 83, 1.3, 1000), Rates(330, 330, 330, 165, 83, 1.3, 1000)
SQUARE = ps.Spec((8192, 8192), "f32")


def outcome(**keywords):
    decision = ps.select(SQUARE, SQUARE, **keywords)
    return f"{decision.precision} {decision.source}"


def store(rates, key=None):
    """As another process would: this one learns of it only from the file."""
    key, folder = key or calibration.card_key(0), os.environ["PRECISION_SELECT_CACHE"]
    calibration.calibration_of(key, folder).start_afresh(rates, {})
    calibration.calibration_of.cache_clear()
    caches.clear()
    return calibration.cache_folder(folder) / key.file_name


@pytest.mark.parametrize(
    ("card", "rates", "before", "after"),
    [
        (GEFORCE, WITHOUT, "f16_f16 class", "bf16_f32 calibration"),
        (GEFORCE, WITH_PENALTY, "f16_f16 class", "f16_f16 class"),
        (L40, WITH_PENALTY, "bf16_f32 class", "f16_f16 calibration"),
    ],
)
def test_measured_rates_beat_the_brand(emulate, card, rates, before, after):
    place = emulate(card)
    assert outcome() == before and not os.path.exists(os.environ["PRECISION_SELECT_CACHE"])
    store(rates)
    assert outcome() == after and outcome(op="lm_head").startswith("bf16_f32")
    assert outcome(gpu=ps.detect()[0]) == before
    small = place.put(normal(8, 8))
    assert ps.select(small, ps.prepare(small).T).precision == after.split()[0]
    with ps.override("class"):
        assert outcome() == before


@pytest.mark.parametrize("change", [{"model": "NVIDIA L40S"}, {"multiprocessors": 16}, {"cublas_version": 120900}])
def test_a_calibration_serves_only_its_own_card(emulate, change):
    emulate(L40)
    store(WITH_PENALTY, dataclasses.replace(calibration.card_key(0), **change))
    assert outcome() == "bf16_f32 class"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 2', '"version": 3'),
        lambda text: text.replace('"timings": {}', '"timings": {"kind": {"ours": -1}}'),
        lambda text: text.replace('"timings": {}', '"timings": [1]'),
        lambda text: text.replace("1000", "0"),
        lambda text: text.replace("1000", "NaN"),
        lambda text: text.replace("1000", '"fast"'),
        lambda text: text.replace('"f16_f32"', '"f16"'),
        lambda text: text.replace("L40", "L4"),
    ],
)
def test_a_bad_file_costs_one_warning_and_no_product(emulate, damage):
    a = emulate(L40).put(normal(4, 4))
    path = store(WITH_PENALTY)
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match="ignoring the calibration in") as warned:
        assert error(ps.matmul(a, a), wide(a) @ wide(a)) < 1e-6 and outcome() == "bf16_f32 class"
    assert len(warned) == 1


def test_a_newer_file_is_not_overwritten(emulate):
    emulate(L40)
    path = store(WITHOUT)
    path.write_text(newer := '{"version": 3}')
    with pytest.warns(UserWarning) as warned:
        store(WITH_PENALTY)
    assert "a newer precision_select wrote the file" in str(warned[-1].message)
    assert path.read_text() == newer


def test_an_unwritable_folder_costs_a_warning(emulate, monkeypatch, tmp_path):
    emulate(L40)
    (tmp_path / "file").touch()
    monkeypatch.setenv("PRECISION_SELECT_CACHE", folder := str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="lasts only for this process"):
        calibration.calibration_of(calibration.card_key(0), folder).start_afresh(WITH_PENALTY, {})
    assert outcome() == "f16_f16 calibration"


def write_and_read(index):
    warnings.simplefilter("error")
    key = calibration.CardKey("Card", 1 + index % 2, 1)
    return {calibration.read_record(store(WITHOUT, key))["card"]["multiprocessors"] for _ in range(40)}


def test_several_processes_may_write_at_once():
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(write_and_read, range(4))) == [{1}, {2}, {1}, {2}]
    assert len([name for name in os.listdir(os.environ["PRECISION_SELECT_CACHE"]) if not name.endswith(".lock")]) == 2


def test_a_file_of_format_1_opens_and_the_report_shows_it(emulate, monkeypatch, capsys):
    emulate()
    monkeypatch.setenv("PRECISION_SELECT_CACHE", str(ROOT / "tests/data/calibration-1"))
    found = report()
    assert found["gpus"][0]["calibrated"] and found["calibration"]["files"][0]["record"]["version"] == 1
    assert main([]) == 0 and "132 multiprocessors, cuBLAS 130100" in capsys.readouterr().out


@pytest.mark.parametrize(("int8", "expected"), [(0, "split_f64"), (500, "split_f64"), (5, "f64_f64")])
def test_a_measured_int8_rate_decides_and_a_missing_one_is_guessed(emulate, int8, expected):
    emulate(GEFORCE)
    store(dataclasses.replace(WITH_PENALTY, int8=int8, f64_f64=1))
    square = ps.Spec((4096, 4096), "f64")
    assert ps.select(square, square, precision="fastest", tolerance=1e-13).precision == expected


@pytest.mark.parametrize("absent", ["launch_us", "int8", "f8_f32"])
def test_a_file_from_before_a_rate_was_added_opens(emulate, capsys, absent):
    emulate(L40)
    path = store(WITH_PENALTY)
    record = json.loads(path.read_text())
    record["rates"].pop(absent, None)
    path.write_text(json.dumps(record))
    with warnings.catch_warnings(action="error"):
        assert outcome() == "f16_f16 calibration"
    assert main([]) == 0 and "1000 GB/s" in capsys.readouterr().out


def test_calibration_needs_a_gpu(no_gpu):
    with pytest.raises(RuntimeError, match="calibration needs an NVIDIA GPU"):
        ps.calibrate()


@pytest.mark.gpu
def test_calibrating_stores_what_it_prints(capsys):
    assert main(["calibrate", "--json"]) == 0
    record, found = json.loads(capsys.readouterr().out), report()
    assert found["gpus"][0]["calibrated"] and [file["record"] for file in found["calibration"]["files"]] == [record]
    assert record["card"]["model"] == ps.detect()[0].name
