"""Putting a launch on a stream, with all that a plan fixes packed in advance."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .launches import Launch

# Takes the slots' addresses, the stream, alpha and beta.
Enqueue: TypeAlias = Callable[[Sequence[int], int, complex, complex], None]

_MAX_PARAMETER_BYTES = 4096


class _ParameterBlock(threading.local):
    """One for each thread, as the launch releases the GIL while it reads the block."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointers)


_block = _ParameterBlock()


@functools.cache
def _layouts(views: int, numbers: int) -> tuple[struct.Struct, struct.Struct]:
    """Of the fixed numbers, and of `Arguments` with those as one string of bytes."""
    return struct.Struct(f"{numbers}q"), struct.Struct(f"{views}Q4d{8 * numbers}s")


def bind_launch(launch: Launch, function: int, launch_kernel: Callable[..., None]) -> Enqueue:
    """`function` is the kernel's CUfunction, and `launch_kernel` is cuLaunchKernel."""
    starts, numbers = launch.starts, (*launch.shape, *launch.strides, *launch.settings)
    of_numbers, of_arguments = _layouts(len(starts), len(numbers))
    fixed, pack = of_numbers.pack(*numbers), of_arguments.pack_into
    start = functools.partial(launch_kernel, function, *launch.grid, *launch.block, launch.shared_bytes)

    def enqueue(slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
        addresses = [slots[slot] + offset for slot, offset in starts]
        pack(_block.buffer, 0, *addresses, alpha.real, alpha.imag, beta.real, beta.imag, fixed)
        start(stream, _block.address, 0)

    return enqueue
