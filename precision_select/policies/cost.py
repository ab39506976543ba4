"""The cost model: roughly how long a product takes in a precision, conversions and launches counted.

Its form and constants come from timing every precision over the benchmark's sweep on an H100.
"""

import math

from ..dtypes import F32, complex_of
from ..hardware.rates import Rates
from ..precisions import TRAITS, Guard, Precision, guard_for, is_tiny_batch, parts_of
from .problem import Problem

# The host's costs, in kernel launches.
_CALL_LAUNCHES = 2.3
_GEMM_LAUNCHES = 1.7
# The GPU's.
_KERNEL_LATENCY_US = 2.5
_SCALAR_RAMP_US = 6
_UNALIGNED_TF32_SLOWDOWN = 4.5
_FUSED_BF16_SLOWDOWN = 2
_SMALLEST_TILE = 16


def predicted_us(problem: Problem, precision: Precision, piece: int | None, rates: Rates) -> float:
    """The longer of the host's time and the GPU's, as the two overlap."""
    if rates.tflops(precision) == 0:
        return math.inf
    per_byte = 1e-3 / rates.bandwidth_gb_s
    m, n, k = problem.m, problem.n, problem.k
    sizes = (problem.a.matrices * m * k, problem.b.matrices * k * n)
    results = problem.batch * m * n
    per_flop = (4 if problem.is_complex else 1) * 1e-6 / rates.tflops(precision)
    is_tiny = precision is Precision.F32_F32 and problem.is_float32 and is_tiny_batch(problem.batch, m, n, k)
    if is_tiny or problem.is_fused_in(precision):
        read = sizes[0] * problem.a.bytes_per_value + sizes[1] * problem.b.bytes_per_value
        kernels = 2 if TRAITS[precision].tensor_cores else 1  # on tensor cores, x is converted first
        device = (_FUSED_BF16_SLOWDOWN if kernels == 2 else 1) * read * per_byte + 2 * results * k * per_flop
        return max(device, rates.launch_us * (_CALL_LAUNCHES + kernels))

    traits = TRAITS[precision]
    read_as = complex_of(traits.input_dtype) if problem.is_complex else traits.input_dtype
    parts = parts_of(precision)
    width = read_as.itemsize * parts
    passes = []  # the bytes that each of our kernels moves
    scaled = False
    for operand, size in zip((problem.a, problem.b), sizes, strict=True):
        guarded = guard_for(precision, operand.dtype) is not Guard.NONE
        scaled |= guarded
        if guarded or not operand.is_a(read_as):
            passes.append(size * (operand.bytes_per_value + width))

    pieces = max(1, math.ceil(k / piece)) if piece else 1
    written = traits.accumulate_dtype.itemsize
    if precision is Precision.F16_F16:
        rounds = math.ceil(pieces / 3)
        passes += [results * (written * pieces + 8 * rounds - 4) / rounds] * rounds
    elif scaled or problem.out_dtype not in (read_as, F32) or (traits.tensor_cores and n % 4 and k % 4 == 0 and n > 4):
        passes.append(results * (written + problem.out_dtype.itemsize))

    is_vector = 1 in (m, n)
    tile_area = m * n if is_vector else max(m, _SMALLEST_TILE) * max(n, _SMALLEST_TILE)
    arithmetic = 2 * problem.batch * tile_area * k * parts * per_flop
    memory = (sum(sizes) * width + results * written) * per_byte
    if precision is Precision.TF32_F32:
        passes.append(32 * problem.batch * m)  # the search for overflows
        arithmetic *= _UNALIGNED_TF32_SLOWDOWN if k % 4 else 1
    # Only tensor-core kernels hide their loads behind their arithmetic.
    gemm = max(arithmetic, memory) if traits.tensor_cores else arithmetic + memory + _SCALAR_RAMP_US * pieces
    if precision is not Precision.F16_F16:
        gemm += (pieces - 1) * results * written * per_byte
    device = gemm + sum(passes) * per_byte + _KERNEL_LATENCY_US * (len(passes) + pieces)
    host = rates.launch_us * (_CALL_LAUNCHES + len(passes) + _GEMM_LAUNCHES * pieces)
    # A rounded maximum: where the two are near each other, either may turn out the longer.
    return max(device, host) * (1 + (min(device, host) / max(device, host)) ** 6) ** (1 / 6)
