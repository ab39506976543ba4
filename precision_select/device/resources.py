"""All that this process holds for a device."""

import contextlib
import functools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..arrays.base import Library
from ..dtypes import DType
from ..errors import UnavailableError
from ..hardware.cublas_faults import stray_accesses_on
from ..hardware.devices import inventory
from ..hardware.gpu import most_shared_bytes
from .blas.interface import BlasApi, BlasSession
from .compiler import compile_kernel, load_compiler
from .launches import Kernel
from .triton_compiler import cubin_of
from .triton_launches import TritonKernel
from .waiting import side_by_side

_PINNED_BYTES = 512
_ALREADY = contextlib.nullcontext()


class Function(NamedTuple):
    """A kernel that is loaded."""

    handle: int  # its CUfunction
    shared_bytes: int = 0  # what Triton has laid out. Our other kernels are told by their launches.
    owner: Any = None


class _Thread(threading.local):
    # A new thread has no CUDA context until it names a device, and a bare launch would not make one.
    has_context = False
    pinned_buffer: tuple[int, Any] | None = None


class DeviceResources:
    """Kernels and cuBLAS sessions. None is ever unloaded: a captured graph may use it long after its plan is gone."""

    def __init__(self, index: int) -> None:
        import cupy

        card = self._card = inventory().devices[index]
        self.index, self.gpu, self.capability = index, card.gpu, card.gpu.compute_capability
        self.multiprocessors = card.multiprocessors or 1
        self.cuda = cupy.cuda
        self._get_device = cupy.cuda.runtime.getDevice
        self._thread, self._lock = _Thread(), threading.Lock()
        self._functions: dict[Kernel | TritonKernel, Function] = {}
        self._sessions: dict[BlasApi, BlasSession] = {}

    def is_current(self) -> bool:
        """Whether this thread's launches go to this device. If not, run them within `current()`."""
        if self._get_device() != self.index:
            return False
        if not self._thread.has_context:
            self.cuda.runtime.setDevice(self.index)
            self._thread.has_context = True
        return True

    def current(self) -> Any:
        return self.cuda.Device(self.index)

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return _ALREADY if self.is_current() else self.current()

    def is_capturing(self, library: Library) -> bool:
        stream = library.stream(self.index)
        return bool(stream) and self.cuda.runtime.streamIsCapturing(stream)

    def pinned_buffer(self) -> tuple[int, Any]:
        """This thread's pinned memory, which kernels can write: its address, and the buffer."""
        if self._thread.pinned_buffer is None:
            memory = self.cuda.alloc_pinned_memory(_PINNED_BYTES)
            self._thread.pinned_buffer = memory.ptr, memoryview(memory)
        return self._thread.pinned_buffer

    def compiling(self, kernels: Iterable[Kernel | TritonKernel]) -> contextlib.AbstractContextManager[None]:
        """Those that are not loaded yet are compiled side by side during the block, whose end waits for them."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        if not missing:
            return _ALREADY
        load_compiler()
        return side_by_side([functools.partial(self._load_in_thread, kernel) for kernel in missing])

    def _load_in_thread(self, kernel: Kernel | TritonKernel) -> None:
        self.cuda.runtime.setDevice(self.index)
        with contextlib.suppress(Exception):  # `function` then raises it again, in the thread that wants the kernel
            self.function(kernel)

    def function(self, kernel: Kernel | TritonKernel) -> Function:
        return self._functions.get(kernel) or self._functions.setdefault(kernel, self._loaded(kernel))

    def _loaded(self, kernel: Kernel | TritonKernel) -> Function:
        if isinstance(kernel, Kernel):
            compiled = compile_kernel(kernel).kernel
            return Function(compiled.ptr, owner=compiled)
        cubin, driver = cubin_of(kernel, self.capability), self.cuda.driver
        if cubin.shared_bytes > most_shared_bytes(self.capability):
            raise UnavailableError(f"cannot load {kernel.entry}, as this Triton gives it too much shared memory")
        try:
            return Function(
                driver.moduleGetFunction(driver.moduleLoadData(cubin.code), kernel.entry), cubin.shared_bytes
            )
        except driver.CUDADriverError as error:  # Triton's assembler can be newer than the driver
            raise UnavailableError(f"cannot load a kernel that Triton has compiled: {error}") from error

    def allow_shared_bytes(self, function: int, size: int) -> None:
        driver = self.cuda.driver
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._lock:
            if driver.funcGetAttribute(attribute, function) < size:
                driver.funcSetAttribute(function, attribute, size)

    def cublas_fault(self, input_dtype: DType) -> str | None:
        """Why cuBLAS must not get inputs of this type here, if it must not."""
        return stray_accesses_on(self.index, input_dtype)

    def session(self, api: BlasApi) -> BlasSession:
        with self._lock:
            if api not in self._sessions:
                self._sessions[api] = api.open(self._card)
            return self._sessions[api]


resources_of = functools.cache(DeviceResources)
