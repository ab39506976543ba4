"""What many tests share: places to run, errors against FP64, and data."""

import dataclasses
import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import precision_select as ps
from precision_select.algorithms.product import Target
from precision_select.algorithms.registry import stored_method
from precision_select.device.plans import Gemm
from precision_select.dtypes import unit_roundoff
from precision_select.formats import FORMATS
from precision_select.hardware.catalogue import CATALOGUE
from precision_select.policies.decisions import decision_for
from precision_select.weights.encoding import Encoding

ROOT = Path(__file__).parents[1]
# An op that has no floor and is not centred, for tests that need the error of rounding data with a mean.
UNCENTRED = "attention"
HOST, EMULATED, EMULATED_CLASSIC = "host", "emulated-cublaslt", "emulated-cublas"
GPU, GPU_CLASSIC = (pytest.param(f"gpu-{backend}", marks=pytest.mark.gpu) for backend in ("cublaslt", "cublas"))


def on(*places):
    """Run a test once in each of these places, given to it as `place`."""
    return pytest.mark.parametrize("place", places, indirect=True)


def slow(*cases):
    """Cases of a sweep that only --slow runs."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


everywhere = on(HOST, EMULATED, EMULATED_CLASSIC, GPU, GPU_CLASSIC)
on_devices = on(EMULATED, GPU)
on_host_and_devices = on(HOST, EMULATED, GPU)
on_gpu = on(GPU)


@dataclass
class Place:
    name: str

    @property
    def is_host(self):
        return self.name == HOST

    @property
    def is_gpu(self):
        return self.name.startswith("gpu")

    def put(self, *arrays):
        """Copies here with the same strides, alignment and overlaps."""
        copies = {}

        def copy(array):
            if array is None:
                return None
            owner = array
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            flat = owner.ravel(order="K").view(np.uint8)
            offset = array.ctypes.data - owner.ctypes.data if array.size else 0
            if self.is_host:
                memory = copies.setdefault(id(owner), flat.copy())
                return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
            import cupy

            if array.size == 0:
                return cupy.ndarray(array.shape, array.dtype)
            if id(owner) not in copies:
                copies[id(owner)] = cupy.asarray(flat)
            return cupy.ndarray(array.shape, array.dtype, copies[id(owner)].data + offset, array.strides)

        placed = [copy(array) for array in arrays]
        return placed if len(placed) > 1 else placed[0]


def gemms_of(observed):
    """The cuBLAS calls in the plans of these observations, of which there must be some."""
    plans = [observation.plan for observation in observed if observation.plan]
    assert plans
    return [gemm for plan in plans for gemm in plan.steps if isinstance(gemm, Gemm)]


def to_host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def wide(array):
    array = to_host(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def normal(*shape, dtype=np.float32, seed=0):
    random = np.random.default_rng([seed, *shape])
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def error(result, exact, axis=None):
    """The relative error in norm; with axis=-1, that of the worst row. NaN compares false with any limit."""
    assert result.shape == exact.shape
    return np.max(np.linalg.norm(wide(result) - exact, axis=axis) / np.linalg.norm(exact, axis=axis))


def contract_error(result, a, b, addend=0):
    """The error of a @ b + addend, in the measure that a tolerance is held to."""
    a, b = wide(a), wide(b)
    exact, uncancelled = a @ b + addend, np.sqrt(np.sum((abs(a) ** 2).sum(-2) * (abs(b) ** 2).sum(-1)))
    return np.linalg.norm(wide(result) - exact) / max(np.linalg.norm(exact), uncancelled)


def element_error(result, a, b):
    """The largest error of an element, as a share of its own terms, in the measure that `accurate` is held to."""
    a, b = to_host(a), to_host(b)
    is_double = a.real.dtype == np.float64
    kind = np.result_type(a, b, np.longdouble if is_double else np.float64)
    least, allowed = (0, 0) if is_double else (1e-33, 1e-37)
    sizes = [np.where(x, np.maximum(abs(wide(x)), least), 0) for x in (a, b)]
    missed = np.maximum(abs(to_host(result) - a.astype(kind) @ b.astype(kind)) - allowed, 0)
    with np.errstate(all="ignore"):
        return float(np.where(missed, missed / (sizes[0] @ sizes[1]), 0).max())


def hard_operands(name, m, n, k, dtype=np.float32):
    """Data whose small elements matter, or whose errors do not average out."""
    random = np.random.default_rng(0)

    def make(lines):
        values, points = random.standard_normal((lines, k)), random.random((lines, 1, 2))
        if name == "kernel":
            return np.exp(-100 * np.square(points - np.random.default_rng(1).random((k, 2))).sum(-1))
        return {
            "normal": values,
            "mean": 10 + values,
            "constant": np.full_like(values, 1.2345678),
            "softmax": np.exp(8 * values) / np.exp(8 * values).sum(1, keepdims=True),
            "heavy tails": np.exp(3 * values),
            "triangular": np.triu(values, k // 2 - lines // 2),
            "sparse": values * (random.random((lines, k)) < 0.02),
            "30 decades": values * 10 ** random.uniform(-15, 15, (lines, k)),
        }[name]

    def operand(lines):
        values = make(lines)
        return (values * np.exp(7j * random.random(values.shape)) if np.dtype(dtype).kind == "c" else values).astype(
            dtype
        )

    return operand(m), operand(n).T


HARD_DATA = ["normal", "mean", "constant", "kernel", "softmax", "heavy tails", "triangular", "sparse", "30 decades"]


def selections(k):
    order, eye = np.random.default_rng(0).permutation(k), np.eye(k)
    return {"permutation": eye[order], "signs": -eye, "differences": np.diff(eye, axis=0), "sums": eye + eye[order]}


def by_method(precision, number, certified=False):
    """A value for `precision=`. The number is the piece of K, or the count of moduli."""
    return decision_for(stored_method(ps.Precision(precision), number, certified))


def name_of(precision):
    """For a test's id."""
    return precision if isinstance(precision, str) else "-".join(map(str, dataclasses.astuple(precision._method)))


def layouts(array):
    """The same values: in rows, in columns, unaligned, and with a step."""
    unaligned = np.zeros((*array.shape[:-1], array.shape[-1] + 1), array.dtype)[..., 1:]
    stepped = np.zeros((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[..., ::2]
    unaligned[...] = stepped[...] = array
    return {"rows": array.copy(), "columns": array.mT.copy().mT, "unaligned": unaligned, "stepped": stepped}


def smoothed_differences(n=256, width=20):
    """Noise, a matrix that smooths it and one that takes differences, which cancel most of the first product."""
    smoothing = np.exp(-np.square((np.arange(n) - np.arange(n)[:, None]) / width))
    return normal(n // 4, n), smoothing.astype("f"), np.diff(np.eye(n, dtype="f"), 2)


def mixed_units(m, n, k, decades=6, dtype=np.float32, seed=0):
    units = 10 ** np.random.default_rng(seed).permutation(np.linspace(-decades, decades, k))
    return (normal(m, k) * units).astype(dtype), (normal(k, n, seed=1) / units[:, None]).astype(dtype)


# About twice the error on normal data.
TYPICAL_ERROR = {
    "f8_f32": 7e-2,
    "f16_f16": 5e-3,
    "bf16_f32": 5e-3,
    "f16_f32": 6e-4,
    "tf32_f32": 6e-4,
    "split_f32": 1.2e-5,
    "split_tf32": 5e-7,
    "f32_f32": 3e-6,
    "split_f64": 1e-14,
    "f64_f64": 1e-14,
}


def limit(precision, dtype=np.float32):
    return TYPICAL_ERROR[precision] + unit_roundoff(np.dtype(dtype))


def gguf_values(blocks, name):
    import gguf

    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


@functools.cache
def _moderate_blocks(name):
    """Random blocks whose scales happen to be finite and neither huge nor tiny."""
    blocks = np.random.default_rng(0).integers(0, 256, (8192, FORMATS[name].block_bytes), np.uint8)
    largest = np.abs(gguf_values(blocks, name)).max(axis=1)
    centre = np.median(largest[np.isfinite(largest)])
    return blocks[(largest > centre / 16) & (largest < centre * 16)]


def random_blocks(name, *shape, seed=0):
    pool = _moderate_blocks(name)
    picks = np.random.default_rng(seed).integers(len(pool), size=(*shape[:-1], shape[-1] // FORMATS[name].block_values))
    return pool[picks].reshape(*shape[:-1], FORMATS[name].row_bytes(shape[-1]))


def random_weight(place, name, *shape):
    """A quantized weight in this place, and its exact values."""
    blocks = random_blocks(name, *shape)
    return ps.quantized(place.put(blocks), name, shape=shape), wide(gguf_values(blocks, name))


def expanded_weight(place, name, *shape):
    """The same, kept as float32. So is one whose blocks run across rows, and were the smallest formats once."""
    values = gguf_values(random_blocks(name, *shape), name)
    return ps.Weight(place.put(values), shape, Encoding(FORMATS[name])), wide(values)


def run_python(code, *arguments, **environment):
    """The output of a fresh interpreter, which must succeed."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def plan_of(method, product, **of_cublas):
    """Its plan for cuBLAS on an H100."""
    return method.cublas_plan(product, Target(CATALOGUE["H100"], 132, **of_cublas))
