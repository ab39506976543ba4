"""A launch of a kernel that is written in Triton, as plain data."""

from collections.abc import Mapping
from typing import NamedTuple

from ..dtypes import BF16, F16, F32, I8, I32
from .views import Address, View

_POINTER_TYPES = {F16: "*fp16", BF16: "*bf16", F32: "*fp32", I8: "*i8", I32: "*i32"}


class TritonKernel(NamedTuple):
    """The compiler checks the parameters' names and order against the function's."""

    module: str
    entry: str
    parameters: tuple[tuple[str, str], ...]  # each name, and its type in Triton's words
    constants: tuple[tuple[str, int | str], ...]
    warps: int
    stages: int
    swizzles: bool  # it reads its tiles of 16-bit values both for tensor cores and otherwise; see the compiler


class TritonLaunch(NamedTuple):
    kernel: TritonKernel
    programs: int
    starts: tuple[Address, ...]
    factors: tuple[bool, ...]  # for alpha and beta, whether it is the call's or 1. Empty if the kernel has neither.
    numbers: tuple[int, ...]


def triton_launch(
    module: str,
    entry: str,
    *,
    programs: int,
    warps: int,
    stages: int,
    swizzles: bool = False,
    pointers: Mapping[str, View],
    factors: tuple[bool, ...] = (),
    sizes: Mapping[str, int],
    strides: Mapping[str, int],
    constants: Mapping[str, int | str],
) -> TritonLaunch:
    """The kernel takes its arguments in this order. Sizes have 32 bits, and strides 64."""
    parameters = (
        *((name, _POINTER_TYPES[view.dtype]) for name, view in pointers.items()),
        *((name, "fp64") for name in ("alpha", "beta")[: len(factors)]),
        *((name, "i32") for name in sizes),
        *((name, "i64") for name in strides),
    )
    kernel = TritonKernel(module, entry, parameters, tuple(constants.items()), warps, stages, swizzles)
    starts = tuple(view.address for view in pointers.values())
    return TritonLaunch(kernel, programs, starts, factors, (*sizes.values(), *strides.values()))
