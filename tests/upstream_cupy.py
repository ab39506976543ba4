"""A pytest plugin that runs CuPy's own tests within a block, in which we take every call that we can.

Its tests are in its source distribution. From that folder, with this project and its `tests` on PYTHONPATH, and a GPU:

    pytest -p upstream_cupy tests/cupy_tests/linalg_tests tests/cupy_tests/math_tests/test_matmul.py \\
        tests/cupyx_tests/scipy_tests/linalg_tests tests/cupyx_tests/test_lapack.py
"""

import collections
import math

import pytest

import precision_select as ps
from precision_select.accelerating import factorizing, gains
from precision_select.accelerating.cupy import native, products
from precision_select.policies.accurate import AccurateRule
from precision_select.solvers import base, lu, svd, svd_methods

counts = collections.Counter()


@pytest.fixture(autouse=True)
def within_a_block(monkeypatch, record_property):
    monkeypatch.setattr(AccurateRule, "_by_estimates", lambda rule, rows: (rule._others or [rule._native])[0])
    monkeypatch.setattr(gains, "_by_estimates", lambda *_: gains.Outlook.LIKELY)
    monkeypatch.setattr(products, "threshold_for", lambda *_: native.Threshold(0, needs_gain=False))
    monkeypatch.setattr(products, "is_small_on_any_card", lambda *_: False)
    monkeypatch.setattr(base.Times, "gain", property(lambda times: 2 if times.ours < math.inf else 0))
    monkeypatch.setattr(factorizing, "BackOff", lambda cause: None)
    monkeypatch.setattr(lu, "_PANEL", 2)
    monkeypatch.setattr(svd, "LEAST_SVD_VALUES", 0)
    for module in (svd, svd_methods):
        monkeypatch.setattr(module, "LEAST_POLAR_SIDE", 2)
    # A recording keeps small calls from being passed on unseen, and this card has a means of ours for every type.
    with ps.accelerate(), ps.override(gpu="RTX 4090"), ps.record() as recording:
        yield
    for row in recording.rows:
        kind = "factorizations" if "rebuilt" in str(row["reason"]) else "products"
        record_property("calls passed on" if row["passed_on"] else f"{kind} taken", row["calls"])


def pytest_runtest_logreport(report):
    for name, calls in report.user_properties if report.when == "teardown" else ():
        counts[name] += calls


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(", ".join(f"{calls} {name}" for name, calls in sorted(counts.items())))
