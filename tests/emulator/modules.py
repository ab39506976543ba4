"""The fake modules, for `sys.modules`."""

import itertools
import time
from types import SimpleNamespace

import numpy as np

from . import blas, kernels, memory

H100 = ("NVIDIA H100 80GB HBM3", 14, (9, 0), "0000:18:00.0")


class Events:
    """Each is done as soon as it is recorded."""

    def __init__(self):
        self.handles, self.times = itertools.count(1), {}

    def new(self):
        return SimpleNamespace(ptr=next(self.handles))

    def calls(self):
        return {
            "eventRecord": lambda event, stream: self.times.update({event: time.perf_counter()}),
            "eventQuery": lambda event: 0,
            "eventSynchronize": lambda event: None,
            "eventElapsedTime": lambda start, end: 1000 * (self.times[end] - self.times[start]),
        }


def cupy_modules(cards=(H100,)):
    """`cards`: a name, a brand, a capability and a PCI bus id for each, in CUDA's order."""

    def properties(index):
        name, _, (major, minor), _ = cards[index]
        return {"name": name.encode(), "major": major, "minor": minor, "multiProcessorCount": 132}

    events = Events()
    runtime = SimpleNamespace(
        **events.calls(),
        CUDARuntimeError=RuntimeError,
        deviceSynchronize=lambda: None,
        getDevice=lambda: memory.Device.current,
        setDevice=lambda index: setattr(memory.Device, "current", index),
        memsetAsync=lambda address, value, size, stream: None,
        streamSynchronize=lambda stream: None,
        getDeviceCount=lambda: len(cards),
        getDeviceProperties=properties,
        deviceGetPCIBusId=lambda index: cards[index][3],
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        **dict.fromkeys(("cusolver", "cusparse", "curand"), SimpleNamespace()),
        driver=kernels.driver,
        Event=events.new,
        Device=memory.Device,
        alloc=memory.alloc,
        alloc_pinned_memory=memory.Pinned,
        get_current_stream=lambda device=None: SimpleNamespace(ptr=0),
    )

    def raw_kernel(source, entry, options):
        return SimpleNamespace(kernel=SimpleNamespace(ptr=kernels.compile_kernel(source, entry)))

    products = {name: memory.on_values(getattr(np, name)) for name in ("matmul", "tensordot", "inner", "einsum")}
    cupy = SimpleNamespace(cuda=cuda, ndarray=memory.ndarray, asarray=memory.asarray, RawKernel=raw_kernel, **products)
    cupy.get_default_memory_pool = lambda: SimpleNamespace(total_bytes=lambda: 0, free_all_blocks=lambda: None)
    cupy.linalg, cupy.dot = SimpleNamespace(matmul=cupy.matmul), lambda a, b, out=None: a.dot(b, out=out)
    return {
        "cupy": cupy,
        "cupy_backends.cuda.libs": SimpleNamespace(
            cublas=blas.classic, nvrtc=SimpleNamespace(getVersion=kernels.scheduler)
        ),
        "nvmath.bindings": SimpleNamespace(cublasLt=blas.lt),
    }


def nvml_module(cards=(H100,)):
    """As `cupy_modules`, in NVML's order. A card is its own handle."""
    return SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.1",
        nvmlSystemGetCudaDriverVersion=lambda: 13000,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda index: cards[index],
        nvmlDeviceGetHandleByPciBusId=lambda bus_id: next(card for card in cards if card[3] == bus_id),
        nvmlDeviceGetName=lambda card: card[0],
        nvmlDeviceGetBrand=lambda card: card[1],
        nvmlDeviceGetCudaComputeCapability=lambda card: card[2],
        nvmlDeviceGetPciInfo=lambda card: SimpleNamespace(busId=f"0000{card[3].upper()}".encode()),
    )
