"""From values as a watcher takes them to a verdict."""

import itertools
import math
import sys
import time
import tracemalloc

import numpy as np
import pytest

from precision_select.cli.trial.answers import judged, repeats
from precision_select.cli.trial.inside import watcher as watching
from precision_select.cli.trial.pools import read_run
from precision_select.cli.trial.records import Changed, Fingerprint, Sample, sampled_places

from ...support import normal


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """A run whose processes each take a list of values, at one call."""
    monkeypatch.setattr(watching.atexit, "register", lambda function: None)
    monkeypatch.setattr(watching.os, "register_at_fork", lambda **handlers: None, raising=False)
    monkeypatch.setattr(watching.multiprocessing.util, "Finalize", lambda *arguments, **keywords: None)
    numbers = itertools.count()

    def run(*processes):
        (folder := tmp_path / str(next(numbers))).mkdir()
        for values in processes:
            watcher = watching.Watcher(folder, is_main=False, is_imitated=False)
            watcher.write(Changed(time.time()))
            for value in values:
                watcher.take(sys._getframe(), value, watching.sample_on_host, np.size(value) <= watching.SMALL)
            watcher.write_last_takes()
        run.bytes = sum(path.stat().st_size for path in folder.iterdir())
        return read_run(folder)

    return run


@pytest.fixture
def judge(watched):
    def run(way, plain, control=None, workers=False):
        runs = [watched(*(x if workers else [x])) for x in (way, plain, plain if control is None else control)]
        return judged(*runs, 1e-3)

    return run


@pytest.mark.parametrize(
    ("way", "plain", "control", "within"),
    [
        ([11.546], [3.263], None, False),
        ([1e-13], [7e-21], None, False),
        ([1e300, 1e-3], [1.0005e300, -1e-3], None, True),
        ([2e-320], [1e-320], None, False),
        ([5.0, 1e-4], [5.0, -1e-4], None, True),  # in norm
        ([1 + 1j], [1 - 1j], None, False),
        ([0.0], [0.0], None, True),
        ([1e-30], [0.0], None, False),
        ([math.nan], [1.0], None, False),
        ([1.0], [math.inf], None, False),
        ([math.nan, -math.inf, 1.0], [math.nan, -math.inf, 1.0], None, True),
        ([math.nan], [math.nan], None, None),
        ([2**40 + 1], [2**40], None, True),
        ([np.array([True, False])], [np.array([True, True])], None, False),
        ([1.0, 0.1, 0.01, 1e-3, 1e-7], [1.0, 0.1, 0.01, 2e-6], None, True),  # one more cycle
        ([1.0, 0.1, 0.5], [1.0, 0.1], None, False),
        ([np.arange(41.0)], [np.arange(40.0)], None, True),
        ([np.ones((4, 5))], [np.ones((4, 6))], None, False),
        ([np.ones(0), 1.0], [np.ones(0), 1.0], None, True),
        # Noise cannot vouch, and fails a way only beyond thirty times the control's move.
        ([3e-7], [1e-7], [2e-7], None),
        ([2e-6], [1e-7], [2e-7], None),
        ([4e-6], [1e-7], [2e-7], False),
        ([1e-7], [0.0], [1e-7], None),
        ([1e-3], [0.0], [1e-7], False),
        ([math.nan], [1.0], [2.0], False),
        ([math.nan], [1.0], [math.nan], None),
    ],
)
def test_verdicts(judge, way, plain, control, within):
    assert judge(way, plain, control).within is within


def test_noise_leaves_a_way_in_doubt_that_other_values_would_pass(watched):
    def run(residual):
        found, other = watched([residual]), watched([1.0])
        found.pools.update({taker._replace(place="elsewhere"): pool for taker, pool in other.pools.items()})
        return found

    plain, control, *ways = map(run, (1e-7, 2e-7, 3e-7, 5e-7, 4e-6))
    assert [judged(way, plain, control, 1e-3).within for way in ways] == [True, None, False]
    assert judged(ways[0], plain, None, 1e-3).within is False  # without a control, by the tolerance alone
    del ways[0].pools[next(iter(plain.pools))]
    assert "never came to test_answers.py" in judged(ways[0], plain, control, 1e-3).doubt


def test_the_worst_element_is_shown_beside_plains(judge):
    plain = normal(100, 50).astype(float)
    way = plain.copy()
    way[70, 3] += 1
    move = judge([way], [plain]).worst.move
    assert (move.value, move.plain) == (way[70, 3], plain[70, 3])
    assert move.relative == pytest.approx(1 / np.linalg.norm(plain))


@pytest.mark.parametrize("spoiled", [np.s_[:, 17], np.s_[2047], np.s_[:64, :64]])
def test_a_sample_finds_a_column_a_row_and_a_tile(judge, spoiled):
    plain = normal(2048, 1024)
    way = plain.copy()
    way[spoiled] *= 2
    exact = np.linalg.norm(way - plain) / np.linalg.norm(plain)
    assert judge([way], [np.asfortranarray(plain)]).worst.move.relative == pytest.approx(exact, rel=0.4)


def test_a_large_array_counts_for_more_than_a_small_one(judge):
    large, small = normal(2000, 1000), normal(10, 100)
    assert (
        judge([large, small * 1.02], [large, small]).within and not judge([large * 1.002, small], [large, small]).within
    )


@pytest.mark.parametrize("size", [1, 2, 12, 1000, 4096])
def test_a_small_array_is_sampled_whole(size):
    assert sorted(sampled_places(size, 4096)) == list(range(size))


def test_the_last_of_many_values_counts(judge):
    assert judge([1e-3] * 30_000 + [2.0], [1e-3] * 30_001 + [1.0]).worst.move[1:3] == (2, 1)


def test_many_and_large_values_take_little_memory(watched):
    large = np.broadcast_to(np.float32(1), (2**15, 2**15))
    tracemalloc.start()
    try:
        watched(itertools.chain(itertools.repeat(large, 200), map(float, range(50_000))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23 and watched.bytes < 2**21


@pytest.mark.parametrize("shape", [(), (30,)])
def test_workers_may_share_their_tasks_in_any_way(judge, shape):
    a, b, c, d = np.random.default_rng(0).normal(size=(4, *shape))
    assert judge([[d], [c * 1.0001, a, b]], [[a, c], [b, d]], workers=True).within
    assert judge([[d], [c * 1.1, a, b]], [[a, c], [b, d]], workers=True).within is False


def test_each_rank_may_take_one_more_cycle(judge):
    assert judge([[1, 0.1, 0.01, 1e-5], [2, 0.2, 0.02, 0]], [[1, 0.1, 1e-4], [2, 0.2, 0]], workers=True).within


def test_whether_a_program_repeats(tmp_path):
    def run(*of_workers):
        found = read_run(tmp_path)
        for value in of_workers:
            found.fingerprints.setdefault(False, []).append(Fingerprint([Sample((1,), np.array([value]))]).samples)
        return found

    assert repeats([run(1.0, 2.0), run(3.0, 1.0000001)]) and repeats([run(), run()]) is None
    assert repeats([run(1.0), run(1.001)]) is repeats([run(1.0), run()]) is False
