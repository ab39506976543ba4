"""Hooks go in and out whole, whatever other threads, forks and Ctrl-C do meanwhile."""

import importlib
import itertools
import os
import sys
import threading
import types

import pytest

import precision_select as ps
from precision_select.accelerating.active_blocks import current_block
from precision_select.accelerating.patches import Patches

from ..support import run_python


def state():
    cupy = sys.modules["cupy"]
    return dict(vars(cupy)), dict(vars(cupy.ndarray)), sys.meta_path[:], current_block()


def interrupt_at(count, functions=None):
    """Ctrl-C at the count-th call of a function of ours, which is where Python looks for signals."""
    calls = itertools.count()

    def trace(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("precision_select")
        if is_ours and frame.f_code.co_name in (functions or frame.f_code.co_name) and next(calls) == count:
            raise KeyboardInterrupt

    sys.settrace(trace)


def test_ctrl_c_during_entry_leaves_nothing_behind(emulate):
    emulate()
    before = state()
    with ps.accelerate():  # so that all is imported
        assert state() != before
    for count in itertools.count():
        block = ps.accelerate()
        try:
            interrupt_at(count)
            block.__enter__()
            break
        except KeyboardInterrupt:
            assert state() == before, count
        finally:
            sys.settrace(None)
    assert count > 20 and state() != before
    with pytest.raises(KeyboardInterrupt):
        interrupt_at(0, ["undo"])
        block.__exit__(None, None, None)
    assert state() == before


def test_a_block_may_end_while_another_thread_imports(monkeypatch, tmp_path):
    (tmp_path / "imported_late.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    searching, ended, found = threading.Event(), threading.Event(), []
    slow = types.SimpleNamespace(
        find_spec=lambda name, *_: (name == "imported_late" and (searching.set(), ended.wait())[0]) or None
    )
    place = sys.meta_path.index(importlib.machinery.PathFinder)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path[:place], slow, *sys.meta_path[place:]])
    thread = threading.Thread(target=lambda: found.append(importlib.import_module("imported_late").value))
    with ps.accelerate():
        thread.start()
        searching.wait()
    ended.set(), thread.join()
    assert found == [7]


FORKS = """
import os, signal, threading, time, precision_select as ps
from precision_select.accelerating import installation
from precision_select.runtime.settings import scopes
for lock in (installation._lock, scopes._stacks_lock):
    holding = threading.Event()
    def hold():
        with lock:
            holding.set(), time.sleep(0.3)
    threading.Thread(target=hold).start(), holding.wait()
    if os.fork() == 0:
        signal.alarm(20)
        with ps.accelerate():
            os._exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_enters_a_block():
    assert run_python(FORKS).split() == ["7", "7"]


def test_undoing_goes_on_after_ctrl_c():
    class Owner(types.SimpleNamespace):
        def __setattr__(self, name, value):
            if (name, value) == ("f", 1) and not interrupted:
                interrupted.append(name)
                raise KeyboardInterrupt
            super().__setattr__(name, value)

    owner, patches, interrupted = Owner(e=1, f=1, g=1), Patches(), []
    for name in "efg":
        patches.put(owner, name, 2)
    with pytest.raises(KeyboardInterrupt):
        patches.undo()
    patches.undo()
    assert vars(owner) == {"e": 1, "f": 1, "g": 1}


def test_a_patch_over_ours_is_kept():
    owner, patches = types.SimpleNamespace(f=1, g=1), Patches()
    patches.put(owner, "f", 2), patches.put(owner, "g", 2)
    owner.g = 3
    patches.undo()
    assert vars(owner) == {"f": 1, "g": 3}
