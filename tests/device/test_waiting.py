import io
import sys
import threading

import pytest

import precision_select as ps
from precision_select.device import resources, waiting

from ..support import error, normal, wide


def test_the_kernels_of_a_product_and_its_check_are_compiled_at_the_same_time(emulate, monkeypatch):
    place, compile_kernel, together = emulate(), resources.compile_kernel, threading.Barrier(3)

    def compile_in_company(kernel):
        if kernel.entry in ("measure_lines", "compare_probes"):
            together.wait(60)
        return compile_kernel(kernel)

    monkeypatch.setattr(resources, "compile_kernel", compile_in_company)
    a, b = normal(32, 64), normal(64, 32)
    assert error(ps.matmul(*place.put(a, b), precision="bf16", tolerance=1e-2), wide(a) @ wide(b)) < 1e-2
    assert not together.broken and "compare_probes" in {kernel.entry for kernel in resources.resources_of(0)._functions}


def test_a_failure_to_compile_reaches_the_caller(emulate, monkeypatch):
    place = emulate()
    monkeypatch.setattr(resources, "compile_kernel", lambda kernel: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ps.matmul(*place.put(normal(32, 64), normal(64, 32)), precision="bf16")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_is_told_and_only_once(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    waiting.tell_a_terminal_once.cache_clear()
    for _ in range(2):
        with waiting.side_by_side([lambda: threading.Event().wait(1)]):
            pass
    assert stream.getvalue().count("compiling kernels") == is_terminal


def test_compiling_threads_are_no_daemons_even_if_their_caller_is():
    found = []

    def caller():
        with waiting.side_by_side([lambda: found.append(threading.current_thread().daemon)]):
            pass

    (thread := threading.Thread(target=caller, daemon=True)).start()
    thread.join()
    assert found == [False]
