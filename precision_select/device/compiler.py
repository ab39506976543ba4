"""Kernel source text, and its compilation through CuPy, which also caches the result on disk."""

import functools
import re
from pathlib import Path
from typing import Any

from ..formats import WITH_CODEBOOKS, codebook_words
from .launches import Kernel

OPTIONS = ("-std=c++17",)


@functools.cache
def kernel_files() -> dict[str, Path]:
    """By their names, which are unique. Each lies in a folder `kernels`, beside the module that launches it."""
    return {path.name: path for path in Path(__file__).parents[1].glob("**/kernels/*.cu*")}


@functools.cache
def read_file(name: str) -> str:
    return kernel_files()[name].read_text(encoding="utf-8")


def source_of(kernel: Kernel) -> str:
    """One text with the macros and includes in it, so that CuPy's cache notices any change."""
    included = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), read_file(name))

    macros = "".join(f"#define {macro} {value}\n" for macro, value in (*kernel.macros, *_codebook(kernel)))
    return macros + expand(kernel.file) + _field_checks(kernel)


def load_compiler() -> None:
    """CuPy loads NVRTC at its first use, and does not guard that against other threads."""
    from cupy_backends.cuda.libs import nvrtc

    nvrtc.getVersion()


def compile_kernel(kernel: Kernel) -> Any:
    """CuPy's kernel, for the current device."""
    import cupy

    return cupy.RawKernel(source_of(kernel), kernel.entry, OPTIONS)


def _codebook(kernel: Kernel) -> list[tuple[str, str]]:
    """The macro that holds the codebook of the format which the kernel reads, if that has one."""
    values = {value for _, value in kernel.macros}
    formats = (name for name in WITH_CODEBOOKS if f"Blocks<{name}>" in values)
    return [("CODEBOOK_WORDS", ",".join(map(hex, codebook_words(name)))) for name in formats]


def _field_checks(kernel: Kernel) -> str:
    """The kernel does not compile unless its fields have the launch's names, in the launch's order."""
    claims = [
        f"sizeof(Args::start) == {len(kernel.views)} * sizeof(char*)",
        f"sizeof(Settings) == {len(kernel.settings)} * sizeof(i64)",
        *(f"{name} == {place}" for place, name in enumerate(kernel.views)),
        *(f"PLACES.{name} == {place}" for place, name in enumerate(kernel.settings)),
    ]
    places = ", ".join(map(str, range(len(kernel.settings))))
    asserts = "".join(f'static_assert({claim}, "a launch expects {claim}");\n' for claim in claims)
    return f"constexpr Settings PLACES = {{{places}}};\n{asserts}"
