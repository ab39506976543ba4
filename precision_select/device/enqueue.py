"""Putting a launch on a stream, with all that a plan fixes packed in advance."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from .launches import Launch
from .triton_launches import TritonLaunch
from .views import Address, Addresses

# Takes the slots' addresses, the stream, alpha and beta.
Enqueue: TypeAlias = Callable[[Addresses, int, complex, complex], None]

_MAX_PARAMETER_BYTES = 4096
# A Triton kernel has many parameters, and each gets eight bytes. After ours, Triton may add pointers to scratch memory.
_MOST_PARAMETERS, _NULL_POINTERS = 64, (0, 0, 0)


class _ParameterBlock(threading.local):
    """One for each thread, as the launch releases the GIL while it reads the block."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        places = (ctypes.addressof(buffer) + 8 * index for index in range(_MOST_PARAMETERS))
        self._pointers = (ctypes.c_void_p * _MOST_PARAMETERS)(*places)
        self.parts = memoryview(buffer), ctypes.addressof(self._pointers)


_block = _ParameterBlock()


@functools.cache
def _layouts(views: int, numbers: int) -> tuple[struct.Struct, struct.Struct]:
    """The layout of a launch's fixed numbers, and that of `Arguments` with those numbers as one string of bytes."""
    return struct.Struct(f"{numbers}q"), struct.Struct(f"{views}Q4d{8 * numbers}s")


def plain(address: Address) -> tuple[str, int]:
    """As a plain tuple, which the garbage collector stops tracking.

    Every tracked object that a plan keeps brings Python's next full collection nearer, which would slow new shapes.
    """
    return sys.intern(str(address.slot)), address.offset


def bind_launch(launch: Launch, function: int, launch_kernel: Callable[..., None]) -> Enqueue:
    """`function` is the kernel's CUfunction, and `launch_kernel` is cuLaunchKernel."""
    numbers = *launch.shape, *launch.strides, *launch.settings
    of_numbers, of_arguments = _layouts(len(launch.starts), len(numbers))
    fixed = of_numbers.pack(*numbers)
    places = tuple([plain(start) for start in launch.starts])
    return functools.partial(
        _enqueue,
        (launch_kernel, function, *launch.grid, *launch.block, launch.shared_bytes, places, of_arguments, fixed),
    )


def _enqueue(bound: tuple[Any, ...], addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
    launch_kernel, function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, starts, layout, fixed = bound
    buffer, parameters = _block.parts
    pointers = [addresses[slot] + offset for slot, offset in starts]
    layout.pack_into(buffer, 0, *pointers, alpha.real, alpha.imag, beta.real, beta.imag, fixed)
    launch_kernel(function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, parameters, 0)


@functools.cache
def _triton_layout(pointers: int, factors: int, numbers: int) -> struct.Struct:
    return struct.Struct(f"{pointers}Q{factors}d{8 * numbers}s")


def bind_triton_launch(
    launch: TritonLaunch, function: int, shared_bytes: int, launch_kernel: Callable[..., None]
) -> Enqueue:
    numbers, threads = (*launch.numbers, *_NULL_POINTERS), 32 * launch.kernel.warps
    layout = _triton_layout(len(launch.starts), len(launch.factors), len(numbers))
    places, fixed = tuple([plain(start) for start in launch.starts]), _layouts(0, len(numbers))[0].pack(*numbers)
    return functools.partial(
        _enqueue_triton,
        (launch_kernel, function, launch.programs, threads, shared_bytes, places, launch.factors, layout, fixed),
    )


def _enqueue_triton(bound: tuple[Any, ...], addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
    launch_kernel, function, programs, threads, shared_bytes, starts, factors, layout, fixed = bound
    buffer, parameters = _block.parts
    values: list[float] = [addresses[slot] + offset for slot, offset in starts]
    if factors:
        values += alpha.real if factors[0] else 1, beta.real if factors[1] else 1
    layout.pack_into(buffer, 0, *values, fixed)
    launch_kernel(function, programs, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0)
