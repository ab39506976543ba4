"""Races, the parts that they are run on, and the file that keeps them."""

import itertools
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from precision_select.accelerating.measuring import _text_of
from precision_select.arrays.base import Layout
from precision_select.arrays.cupy_arrays import cupy_library
from precision_select.arrays.stand_ins import part_of, span, stand_ins
from precision_select.dtypes import C64, F32
from precision_select.hardware import calibration
from precision_select.hardware.calibration import Calibration, CardKey, read_record
from precision_select.policies.choosing import Timing, rounded
from precision_select.policies.timings import Contestant, race
from precision_select.specs import dense_strides

from ..support import ROOT, normal, on_devices, to_host

KEY = CardKey("Card", 1, 1)


def raced(**times):
    """The result, and all the microseconds that it took. A contestant's work is its name."""
    spent = []

    def clock(work):
        spent.append(next(times[work]) if work else 10)
        return spent[-1]

    times = {name: itertools.cycle(x if isinstance(x, list) else [x]) for name, x in times.items()}
    return *race({name: Contestant(name) for name in times}, None, clock), sum(spent)


@pytest.mark.parametrize("first", [40, 3000, 8000, 30_000, 70_000, 2e6])
@pytest.mark.parametrize("share", [0.3, 1, 1.4])
def test_a_race_costs_at_most_a_fifth_of_a_second_or_five_calls(first, share):
    times, is_steady, spent = raced(theirs=first, ours=share * first)
    assert is_steady and times == pytest.approx({"theirs": first, "ours": share * first})
    assert spent <= max(2e5, 5 * first) and Timing(times).winner == ("ours" if share < 0.9 else None)


def test_one_disturbed_round_does_not_count_and_many_do():
    times, is_steady, _ = raced(theirs=[1000, 1000, 9000, *[1000] * 30], ours=950)
    assert is_steady and times["theirs"] == 1000
    assert not raced(theirs=[1000, 3000], ours=950)[1] and raced(theirs=[3000, 5000], ours=950)[1]


def test_a_way_without_hope_is_never_run():
    contestants = {"theirs": Contestant("theirs"), "ours": Contestant("ours", least_us=101)}
    assert race(contestants, None, {"theirs": 100, None: 10}.__getitem__) == ({"theirs": 100}, True)


def dense(*shape, dtype=F32):
    return Layout(shape, dense_strides(shape, 1), dtype)


def test_a_part_keeps_what_makes_the_work_slow_or_fast():
    tall, odd = dense(1_000_003, 64, dtype=C64), Layout((5001, 1_000_003), (2, 12_002), F32, 1)
    a, b, c = part = part_of([tall._replace(shape=tall.shape[::-1], strides=(1, 64)), tall, odd], 1, 2**29)
    assert 2**28 < sum(span(x) * x.dtype.itemsize for x in part) <= 2**29
    assert a.shape == b.shape[::-1] and b.shape[1] == 64 and b.shape[0] == c.shape[1] and b.shape[0] % 8 == 3
    assert (a.strides, b.strides, c.strides[0], c.strides[1] % 8, c.offset) == ((1, 64), (64, 1), 2, 12_002 % 8, 1)
    assert c.strides[1] > 2 * c.shape[0]
    assert part_of([dense(100, 100)], 1, 2**29) == [dense(100, 100)]
    (square,) = part_of([dense(32768, 32768)], 1 / 8, math.inf)
    assert 13_000 < square.shape[0] <= 16384
    assert part_of([dense(*[2] * 30)], 0.01, 100) == [dense(*[2] * 30)]


@on_devices
def test_stand_ins_have_the_layouts_and_normal_values_of_their_own(place):
    x, library = place.put(normal(300, 500)), cupy_library()
    arrays = x, x.T, x[::-1, 1::2], x[:, :499]
    layouts, starts = zip(*map(library.layout, arrays), strict=True)
    own = stand_ins(library, layouts, starts, 0)
    assert [library.layout(y)[0][:3] for y in own] == [layout[:3] for layout in layouts]
    assert own[0].data.ptr == own[1].data.ptr != x.data.ptr
    for values in map(to_host, own):
        assert abs(values.mean()) < 0.02 and abs(values.std() - 1) < 0.02
    assert np.linalg.matrix_rank(to_host(own[0])) == 300


def test_a_million_new_shapes_are_few_kinds():
    draw = random.Random(0)
    shapes = [(draw.randrange(1, 20_000), draw.randrange(1, 20_000)) for _ in range(1_000_000)]
    assert len({tuple(map(rounded, shape)) for shape in shapes}) < 900
    assert len({_text_of(dense(*shape), False) for shape in shapes[:20_000]}) < 900
    assert all(0.84 < rounded(size) / size < 1.2 for size in range(8, 5000))


def test_the_file_stays_under_a_mebibyte_and_keeps_the_latest(tmp_path):
    kept = Calibration(KEY, str(tmp_path))
    for index in range(25):
        kept.keep(f"{index} {'x' * 60_000}", {"theirs": 1})
    assert 2**19 < kept.path.stat().st_size < 2**20 and [*read_record(kept.path)["timings"]][-1].startswith("24 ")


def keep_many(folder, index, count=15):
    warnings.simplefilter("error")
    kept = Calibration(KEY, folder)
    kept.keep("shared", {"theirs": 1 + index})
    for number in range(count):
        kept.keep(f"{index} {number}", {"theirs": 1})
    return kept.timings["shared"]["theirs"]


def test_eight_processes_lose_nothing_and_agree(tmp_path):
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        shared = set(pool.map(keep_many, [str(tmp_path)] * 8, range(8)))
    found = Calibration(KEY, str(tmp_path)).timings
    assert len(found) == 1 + 8 * 15 and shared == {found["shared"]["theirs"]}


def die_while_writing(folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    Calibration(KEY, folder).keep("lost", {"theirs": 1})


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_process_that_is_killed_while_it_writes_harms_nobody(tmp_path):
    keep_many(str(tmp_path), 0, 1)
    (process := multiprocessing.get_context("spawn").Process(target=die_while_writing, args=[str(tmp_path)])).start()
    process.join()
    start = time.monotonic()
    keep_many(str(tmp_path), 1, 1)
    assert process.exitcode == -signal.SIGKILL and time.monotonic() - start < calibration._LOCK_SECONDS
    assert set(Calibration(KEY, str(tmp_path)).timings) == {"shared", "0 0", "1 0"}
    assert sorted(path.suffix for path in tmp_path.iterdir() if path.suffix != ".lock") == [".json"]


def test_a_corrupt_file_is_replaced_and_a_newer_one_is_not(tmp_path):
    (path := tmp_path / KEY.file_name).write_text('{"version": 2, "card"')
    with pytest.warns(UserWarning, match="ignoring the calibration"):
        kept = Calibration(KEY, str(tmp_path))
    kept.keep("one", {"theirs": 1})
    assert read_record(path)["timings"] == {"one": {"theirs": 1}}
    path.write_text('{"version": 3}')
    with pytest.raises(OSError, match="newer"):
        kept.keep("two", {"theirs": 2})
    assert path.read_text() == '{"version": 3}' and list(kept.timings) == ["one", "two"]


def test_without_locks_a_timing_lasts_for_the_process(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    kept = Calibration(KEY, str(tmp_path))
    with pytest.raises(OSError, match="no locks"):
        kept.keep("one", {"theirs": 1})
    assert kept.timings == {"one": {"theirs": 1}} and not kept.path.exists()


def test_a_file_of_format_1_keeps_all_that_it_had_and_calibrating_starts_afresh(tmp_path):
    (sample,) = (ROOT / "tests/data/calibration-1").iterdir()
    old = json.loads(sample.read_text())
    shutil.copyfile(sample, tmp_path / sample.name)
    kept = Calibration(CardKey(**old["card"]), str(tmp_path))
    kept.keep("one", {"theirs": 1})
    assert read_record(kept.path) == {**old, "version": 2, "timings": {"one": {"theirs": 1}}}
    kept.start_afresh(kept.rates, {})
    assert kept.timings == read_record(kept.path)["timings"] == {}
