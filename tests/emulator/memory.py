"""Device memory and arrays over it. Fresh memory reads as NaN, and writes outside it are noticed."""

import ctypes
import functools
import types
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

MARGIN = 512
live = weakref.WeakSet()


class Memory:
    def __init__(self, size):
        self.size = size
        self.raw = np.full(size + 3 * MARGIN, 0xFF, np.uint8)
        self.start = MARGIN + -self.raw.ctypes.data % MARGIN
        self.ptr = self.raw.ctypes.data + self.start
        live.add(self)


def check_margins():
    for memory in list(live):
        outside = (memory.raw[: memory.start], memory.raw[memory.start + memory.size :])
        assert all((margin == 0xFF).all() for margin in outside), "a write outside an allocation"


def view(address, dtype, shape, strides):
    """The elements at an address, which must all lie in one allocation."""
    size = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    assert any(m.ptr <= address and address + size <= m.ptr + m.size for m in list(live)), "outside any allocation"
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address), 0, strides)


class Pointer:
    device_id = 0

    def __init__(self, memory, offset=0):
        self.memory, self.offset, self.ptr = memory, offset, memory.ptr + offset

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


class Device:
    current = 0

    def __init__(self, index=0):
        self.id = index or 0

    def __enter__(self):
        self.before, Device.current = Device.current, self.id
        return self

    def __exit__(self, *exception):
        Device.current = self.before


def on_values(function):
    """NumPy's function, for device arrays."""

    def unwrapped(x):
        return x.values if isinstance(x, Array) else x

    def wrapped(*args, out=None, **kwargs):
        named = {name: unwrapped(value) for name, value in kwargs.items()}
        result = function(*map(unwrapped, args), **named, **({} if out is None else {"out": out.values}))
        return asarray(result) if out is None else out

    # Its globals tell CuPy's own function from another library's wrapper.
    own = types.FunctionType(
        wrapped.__code__,
        {"__name__": "cupy.emulated", "asarray": lambda x: asarray(x)},
        None,
        None,
        wrapped.__closure__,
    )
    own.__kwdefaults__ = wrapped.__kwdefaults__
    return functools.wraps(function)(own)


class Array:
    """As in CuPy, the products are those of a base class."""

    __matmul__ = on_values(np.matmul)
    __mul__, __sub__, __truediv__, __pow__ = map(on_values, (np.multiply, np.subtract, np.divide, np.power))
    __eq__, __ne__, __lt__, __and__ = map(on_values, (np.equal, np.not_equal, np.less, np.bitwise_and))
    __or__, __abs__, sum, max, all = map(on_values, (np.bitwise_or, np.abs, np.sum, np.max, np.all))

    __invert__ = on_values(np.invert)

    dot = on_values(lambda a, b, out=None: np.dot(a, b, out))


class ndarray(Array):
    __module__ = "cupy"
    device = Device()

    def __init__(self, shape, dtype, memptr=None, strides=None):
        self.data = memptr or Pointer(Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize))
        memory = self.data.memory
        self.values = np.ndarray(shape, dtype, memory.raw, memory.start + self.data.offset, strides)

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "ndim", "size", "nbytes", "flags", "T"):
            return self._wrap(getattr(self.values, name))
        if name in ("reshape", "swapaxes", "transpose", "diagonal", "copy", "astype"):
            return lambda *args, **kwargs: self._wrap(getattr(self.values, name)(*args, **kwargs))
        raise AttributeError(name)

    def __getitem__(self, index):
        return self._wrap(self.values[index.values if isinstance(index, ndarray) else index])

    def __setitem__(self, index, other):
        self.values[getattr(index, "values", index)] = getattr(other, "values", other)

    def __bool__(self):
        return bool(self.values)

    def __float__(self):
        return float(self.values)

    def __len__(self):
        return len(self.values)

    def __int__(self):
        return int(self.values)

    def get(self):
        return self.values.copy()

    def _wrap(self, values):
        if not isinstance(values, np.ndarray):
            return values
        memory = self.data.memory
        if not (values.size and memory.ptr <= byte_bounds(values)[0] < memory.ptr + memory.size):
            return asarray(values)
        return ndarray(values.shape, values.dtype, Pointer(memory, values.ctypes.data - memory.ptr), values.strides)


def asarray(values, blocking=False):
    if isinstance(values, ndarray):
        return values
    values = np.asarray(values)
    array = ndarray(values.shape, values.dtype)
    array.values[...] = values
    return array


def alloc(size):
    return Pointer(Memory(size))


class Pinned(bytearray):
    @property
    def ptr(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self))
