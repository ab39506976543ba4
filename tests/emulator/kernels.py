"""Our kernels, compiled for the host."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

from precision_select.device.compiler import read_file
from precision_select.device.triton_launches import TritonKernel

from . import triton_kernels

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
# A misaligned vector access stops the process, as it would fault on a GPU.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
# Or the variants of a kernel would share one copy of each shared array, whatever its size in each.
FLAGS += ["-fno-gnu-unique"]
# Linking the standard libraries would take most of a kernel's time. The scheduler brings them into the process.
KERNEL_LIBRARIES, SCHEDULER_LIBRARIES = ["-nostdlib", "-lgcc"], ["-Wl,--no-as-needed", "-lm"]


@functools.cache
def has_compiler():
    probe = ["g++", "-fsyntax-only", "-x", "c++", "-"]
    return shutil.which("g++") and not subprocess.run(probe, input=b"_Float16 x;", capture_output=True).returncode


def build(source, libraries, mode=ctypes.RTLD_LOCAL):
    library = CACHE / f"{hashlib.sha256(repr((FLAGS, libraries, source)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-", *libraries, "-o", partial], input=source.encode(), check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def scheduler():
    library = ctypes.PyDLL(build((HERE / "scheduler.cpp").read_text(), SCHEDULER_LIBRARIES, ctypes.RTLD_GLOBAL)._name)
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 6]
    return library


@functools.cache
def compile_kernel(source, entry):
    scheduler()
    source = source.replace(read_file("primitives.cuh"), (HERE / "primitives.h").read_text())
    source += f'\nextern "C" void start(const void* args) {{ {entry}(*static_cast<const Args*>(args)); }}\n'
    return ctypes.cast(build(source, KERNEL_LIBRARIES).start, ctypes.c_void_p).value


def launch(function, *extents_and_more):
    *grid, x, y, z, shared, _stream, parameters, _extra = extents_and_more
    assert 0 < grid[0] < 2**31 and min(grid) > 0 and max(grid[1:]) < 2**16 and 0 < x * y * z <= 1024
    assert shared <= shared_limits.get(function, 48 * 1024)
    if isinstance(function, TritonKernel):
        return triton_kernels.launch(function, grid[0], parameters)
    scheduler().run_grid(function, ctypes.c_void_p.from_address(parameters).value, *grid, x, y, z)


shared_limits = {}
driver = SimpleNamespace(
    launchKernel=launch,
    CUDADriverError=RuntimeError,
    moduleLoadData=lambda code: code,
    moduleGetFunction=lambda module, entry: module,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
    funcGetAttribute=lambda attribute, function: shared_limits.get(function, 48 * 1024),
    funcSetAttribute=lambda function, attribute, size: shared_limits.update({function: size}),
)
