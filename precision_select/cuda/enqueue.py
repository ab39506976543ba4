"""Putting a launch on a stream, with all that a plan fixes packed in advance."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .launches import Launch

# Takes the slots' addresses, the stream, alpha and beta.
Enqueue: TypeAlias = Callable[[Sequence[int], int, complex, complex], None]

_MAX_PARAMETER_BYTES = 4096


class _ParameterBlock(threading.local):
    """One for each thread, as the launch releases the GIL while it reads the block."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
        self.parts = memoryview(buffer), ctypes.addressof(self._pointers)


_block = _ParameterBlock()


@functools.cache
def _layouts(views: int, numbers: int) -> tuple[struct.Struct, struct.Struct]:
    """Of the fixed numbers, and of `Arguments` with those as one string of bytes."""
    return struct.Struct(f"{numbers}q"), struct.Struct(f"{views}Q4d{8 * numbers}s")


def bind_launch(launch: Launch, function: int, launch_kernel: Callable[..., None]) -> Enqueue:
    """`function` is the kernel's CUfunction, and `launch_kernel` is cuLaunchKernel."""
    _, grid, block, shared_bytes, starts, shape, strides, settings = launch
    of_numbers, of_arguments = _layouts(len(starts), len(shape) + len(strides) + len(settings))
    fixed = of_numbers.pack(*shape, *strides, *settings)
    # Every object that a route keeps brings Python's next full collection nearer. Tuples of integers don't count.
    places = tuple([(int(slot), offset) for slot, offset in starts])
    return functools.partial(
        _enqueue, (launch_kernel, function, *grid, *block, shared_bytes, places, of_arguments, fixed)
    )


def _enqueue(bound: tuple[Any, ...], slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
    launch_kernel, function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, starts, layout, fixed = bound
    buffer, parameters = _block.parts
    addresses = [slots[slot] + offset for slot, offset in starts]
    layout.pack_into(buffer, 0, *addresses, alpha.real, alpha.imag, beta.real, beta.imag, fixed)
    launch_kernel(function, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, parameters, 0)
