"""Compiling a Triton kernel to a cubin, which needs no GPU, PyTorch or C compiler.

Importing Triton takes longer than a first call may, so a cubin that is in our cache is loaded without it.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import tempfile
import threading
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UnavailableError
from ..files import write_atomically
from ..hardware.calibration import cache_folder
from ..versions import parse_version
from .triton_launches import TritonKernel

# The oldest Triton: for any card, for the first Blackwell cards, for later ones, and for compiling in several threads.
_OLDEST, _FOR_BLACKWELL, _FOR_LATER_CARDS, _FOR_THREADS = (3, 2), (3, 3), (3, 5), (3, 5)
_BLACKWELL = (10, 0), (12, 0)
_VARIABLES = ("DISABLE_MMA_V3", "TRITON_PTXAS_PATH")  # those of Triton's that change the instructions
_SIZE_BYTES = 4
# Triton swizzles a tile in shared memory only if nothing but tensor cores reads it, and has no option for that. Without
# it, their reads meet in one bank and take several times as long. So we give such tiles the layout that the others get,
# in Triton's intermediate code, and compile on from there. A layout changes no result.
_UNSWIZZLED, _SWIZZLED = "vec = 1, perPhase = 1, maxPhase = 1,", "vec = 8, perPhase = 1, maxPhase = 8,"
_importing, _one_at_a_time = threading.Lock(), threading.Lock()


class Cubin(NamedTuple):
    code: bytes
    shared_bytes: int


@functools.cache
def triton_version() -> str | None:
    """None if it is not installed. Several distributions hold the package, so the package's own text is read."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        if (spec := importlib.util.find_spec("triton")) and spec.origin:
            found = re.search(rb"__version__ = ['\"](\d+\.\d+.*?)['\"]", Path(spec.origin).read_bytes())
            return found[1].decode() if found else None
    return None


def _release() -> tuple[int, ...]:
    return parse_version(triton_version() or "")


def triton_lack(capability: tuple[int, int]) -> str | None:
    """Why Triton cannot compile for such a card here, if it cannot."""
    oldest = (
        _OLDEST if capability < min(_BLACKWELL) else _FOR_BLACKWELL if capability in _BLACKWELL else _FOR_LATER_CARDS
    )
    if _release() >= oldest:
        return None
    found = f"{triton_version()} is installed" if triton_version() else "it is not installed"
    return f"our kernel needs Triton {oldest[0]}.{oldest[1]} or later, and {found}"


def cubin_of(kernel: TritonKernel, capability: tuple[int, int]) -> Cubin:
    """It raises `UnavailableError` if Triton cannot make it."""
    if lack := triton_lack(capability):
        raise UnavailableError(f"cannot compile: {lack}")
    recipe = kernel, capability, triton_version(), _sources(), [os.environ.get(x) for x in _VARIABLES]
    folder = cache_folder(os.environ.get("PRECISION_SELECT_CACHE")) / "kernels"
    path = folder / f"{kernel.entry}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError, zlib.error):  # the checksum shows a damaged file
        stored = zlib.decompress(path.read_bytes())
        return Cubin(stored[_SIZE_BYTES:], int.from_bytes(stored[:_SIZE_BYTES]))
    try:
        with contextlib.nullcontext() if _release() >= _FOR_THREADS else _one_at_a_time:
            made = compile_with_triton(kernel, capability)
    except Exception as error:  # each version of Triton has errors of its own
        cause = " ".join(str(error).split())[-200:]
        raise UnavailableError(f"cannot compile with Triton {triton_version()}: {cause}") from error
    cubin = Cubin(made.asm["cubin"], made.metadata.shared)
    with contextlib.suppress(OSError):  # the next process then compiles it again
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, zlib.compress(cubin.shared_bytes.to_bytes(_SIZE_BYTES) + cubin.code))
    return cubin


@functools.cache
def _sources() -> str:
    """A digest of all our Triton kernels, as they call each other's functions."""
    paths = sorted(Path(__file__).parents[1].glob("algorithms/*/kernels/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compile_with_triton(kernel: TritonKernel, capability: tuple[int, int]) -> Any:
    """Triton's `CompiledKernel`."""
    with _importing:
        function = getattr(importlib.import_module(kernel.module), kernel.entry)
        from triton import compile
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

    signature, constants = dict(kernel.parameters), dict(kernel.constants)
    if [*signature, *constants] != function.arg_names:
        raise TypeError(f"a launch gives {[*signature, *constants]}, but {kernel.entry} takes {function.arg_names}")
    source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants)
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    made = compile(source, target, options)
    if kernel.swizzles and _UNSWIZZLED in made.asm["ttgir"]:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"{kernel.entry}.ttgir")).write_text(
                made.asm["ttgir"].replace(_UNSWIZZLED, _SWIZZLED), encoding="utf-8"
            )
            made = compile(str(path), target, options)
    if any(getattr(made.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
        raise NotImplementedError(f"{kernel.entry} wants scratch memory of Triton's, which our launches do not give")
    return made
