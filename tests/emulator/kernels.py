"""Our kernels, compiled for the host."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from precision_select.execution.compiler import read_file

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
# A misaligned vector access stops the process, as it would fault on a GPU.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def has_compiler():
    probe = ["g++", "-fsyntax-only", "-x", "c++", "-"]
    return shutil.which("g++") and not subprocess.run(probe, input=b"_Float16 x;", capture_output=True).returncode


def build(source, mode=ctypes.RTLD_LOCAL):
    library = CACHE / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-", "-o", partial], input=source.encode(), check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def scheduler():
    library = ctypes.PyDLL(build((HERE / "scheduler.cpp").read_text(), ctypes.RTLD_GLOBAL)._name)
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return library


@functools.cache
def compile_kernel(source, entry):
    scheduler()
    source = source.replace(read_file("primitives.cuh"), (HERE / "primitives.h").read_text())
    source += f'\nextern "C" void start(const void* args) {{ {entry}(*static_cast<const Args*>(args)); }}\n'
    return ctypes.cast(build(source).start, ctypes.c_void_p).value


def launch(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, parameters, extra):
    assert 0 < blocks < 2**31 and 0 < threads <= 1024
    scheduler().run_grid(function, ctypes.c_void_p.from_address(parameters).value, blocks, threads)
