"""Launching our kernels, with all that a plan fixes packed in advance."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .compiler import function_address
from .steps import Launch
from .views import Slot

# Takes the slots' addresses, the stream, alpha and beta.
Call: TypeAlias = Callable[[Sequence[int], int, complex, complex], None]

_MAX_PARAMETER_BYTES = 4096


class _ParameterBlock(threading.local):
    """One for each thread, as the launch releases the GIL while it reads the block."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointers)


_block = _ParameterBlock()


def kernel_call(launch: Launch, device: int) -> Call:
    import cupy

    launch_kernel = cupy.cuda.driver.launchKernel

    function, blocks, threads = function_address(launch.kernel, device), launch.blocks, launch.threads
    starts = [(view.slot, view.offset) if view else (Slot.SCRATCH, 0) for view in launch.views]
    strides = [stride for view in launch.views for stride in (view.strides if view else [0] * len(launch.shape))]
    numbers = (*launch.shape, *strides, *launch.settings)
    fixed = struct.pack(f"{len(numbers)}q", *numbers)
    pack = struct.Struct(f"{len(starts)}Q4d{len(fixed)}s").pack_into

    def call(slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
        addresses = [slots[slot] + offset for slot, offset in starts]
        pack(_block.buffer, 0, *addresses, alpha.real, alpha.imag, beta.real, beta.imag, fixed)
        launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, _block.address, 0)

    return call
