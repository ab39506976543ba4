"""The one path of a caught call, on a library that is made up for the purpose."""

import sys
import types

import numpy as np
import pytest

import precision_select as ps
from precision_select.accelerating.catching import Catcher, Operation
from precision_select.accelerating.patches import Patches
from precision_select.accelerating.verdicts import PassedOn
from precision_select.arrays.base import NUMPY


class Numbers(Catcher):
    @staticmethod
    def key_of(arguments, keywords):
        return arguments[0].shape

    layouts_of = key_of

    def operands(self, arguments, keywords):
        return arguments[:1], None


@pytest.fixture
def library(monkeypatch):
    """Its `invert` is ours from three rows on, and is given back if the matrix starts with 0."""
    module, decided = types.ModuleType("made_up"), []
    module.invert, module.decided = lambda a, order=None: "theirs", decided
    monkeypatch.setitem(sys.modules, module.__name__, module)
    ps.accelerating.patches.owner_of.cache_clear()

    def decide(caller, a):
        decided.append(a.shape)
        return PassedOn("it is small") if len(a) < 3 else lambda a: "ours" if a[0, 0] else PassedOn("it is singular")

    Numbers("made_up", NUMPY, [Operation(["made_up:invert"], lambda a: a, decide)]).install(patches := Patches())
    yield module
    patches.undo()


def test_one_registration_catches_decides_once_and_records(library):
    small, large = np.eye(2), np.eye(3)
    assert library.invert(large) == "theirs"
    with ps.accelerate(), ps.record() as recording:
        results = [library.invert(a) for a in (small, large, 0 * large) * 2]
        assert library.invert(np.eye(4), order="F") == "theirs"
    assert results == ["theirs", "ours", "theirs"] * 2 and library.decided == [(2, 2), (3, 3)]
    assert {row["passed_on"]: row["calls"] for row in recording.rows} == {
        "it is small": 2,
        "it is singular": 2,
        "only the library knows these arguments": 1,
    }
    assert all(row["site"].startswith(__name__) for row in recording.rows)


def test_a_verdict_is_for_its_settings_alone(library):
    with ps.accelerate():
        for rules in (None, "f32", None, "f32"):
            with ps.override(rules):
                library.invert(np.eye(3))
    assert len(library.decided) == 2
