"""Leaks, exhausted memory and stray accesses."""

import gc
import os
import shutil
import subprocess
import sys

import pytest

import precision_select as ps
from precision_select import caches
from precision_select.device.resources import resources_of

from ..emulator import blas
from ..odd_shapes import ATTENTION, ENTRIES
from ..support import EMULATED, ROOT, error, limit, normal, on, on_gpu, run_python, wide

MANY_SHAPES = """
import os, cupy, psutil, precision_select as ps
ps.caches.GENERATION_BYTES //= 8  # so that the first round fills both generations
a, b, usage = cupy.ones((256, 256), "f"), cupy.ones((256, 256), "f"), []
shapes = [(m, n, 8 * (1 + (m + n) % 8)) for m in range(1, 101) for n in range(1, 101)]
for _ in range(2):
    for m, n, k in shapes:
        for _ in range(5):
            ps.matmul(a[:m, :k], b[:k, :n], precision=("bf16", "f16", "f32")[m % 3])
    usage.append((psutil.Process().memory_info().rss, cupy.get_default_memory_pool().total_bytes()))
# The first round fills the caches: ours, cuBLAS's and the pool.
print(*(late - early for early, late in zip(*usage)))
"""


@pytest.mark.gpu
def test_many_calls_over_many_shapes_leave_memory_flat():
    host_growth, gpu_growth = map(int, run_python(MANY_SHAPES).split())
    assert host_growth < 4 * 2**20 and gpu_growth == 0


@on(EMULATED)
def test_a_dropped_plan_frees_its_descriptors(place):
    gc.collect()
    before = len(blas.lt.descriptors)
    ps.matmul(*place.put(normal(4, 8), normal(8, 4)))
    assert len(blas.lt.descriptors) > before
    caches.clear()
    resources_of.cache_clear()
    gc.collect()
    assert len(blas.lt.descriptors) == before


@on_gpu
def test_the_call_after_running_out_of_memory_works(place):
    import cupy

    a, b = normal(512, 512), normal(512, 512, seed=1)
    placed, ones = place.put(a, b), cupy.ones((1, 1), "f")
    too_large_a_result = cupy.broadcast_to(ones, (2**20, 1)), cupy.broadcast_to(ones, (1, 2**20))
    too_large_a_copy = cupy.broadcast_to(ones, (2**12, 2**14)), cupy.broadcast_to(ones, (2**14, 1))
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(2**26)
    with cupy.cuda.using_allocator(pool.malloc):
        for operands in (too_large_a_result, too_large_a_copy):
            with pytest.raises(MemoryError):
                ps.matmul(*operands, precision="bf16")
            assert error(ps.matmul(*placed, precision="bf16"), wide(a) @ wide(b)) < limit("bf16_f32")


@pytest.mark.gpu
def test_memcheck_finds_nothing():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    ours = [f"--kernel-name=kns={name}" for name in (*sorted(ENTRIES), *ATTENTION, "sum_in_fp16")]
    command = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", *ours]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    done = subprocess.run(
        [*command, sys.executable, "-m", "tests.odd_shapes"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert "all results right" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
