"""The cost model: roughly how long a product takes in a precision, conversions and launches counted."""

import math

from ..dtypes import F32, complex_of
from ..hardware.rates import Rates
from ..precisions import TRAITS, Guard, Precision, guard_for
from .problem import Problem

_KERNEL_LATENCY_US = 2.5
_GEMM_LAUNCHES = 2.0  # a cuBLAS call costs the host as much as this many kernel launches
_MISALIGNED_SLOWDOWN = 3.0


def predicted_us(problem: Problem, precision: Precision, piece: int | None, rates: Rates) -> float:
    """The longer of the host's time and the GPU's, as the two overlap."""
    if rates.tflops(precision) == 0:
        return math.inf
    per_byte = 1e-3 / rates.bandwidth_gb_s
    m, n, k = problem.m, problem.n, problem.k
    sizes = (problem.a.matrices * m * k, problem.b.matrices * k * n)
    if precision is Precision.F32_F32 and problem.is_decoding:
        return max(rates.launch_us, sizes[1] * problem.b.bytes_per_value * per_byte)

    traits = TRAITS[precision]
    read_as = complex_of(traits.input_dtype) if problem.is_complex else traits.input_dtype
    parts = 3 if precision is Precision.SPLIT_F32 else 1
    width = read_as.itemsize * parts
    passes = []
    scaled = False
    for operand, size in zip((problem.a, problem.b), sizes, strict=True):
        guarded = guard_for(precision, operand.dtype) is not Guard.NONE
        scaled |= guarded
        if guarded or not operand.is_a(read_as):
            passes.append(size * (operand.bytes_per_value + width))

    results = problem.batch * m * n
    pieces = max(1, math.ceil(k / piece)) if piece else 1
    written = traits.accumulate_dtype.itemsize
    gemm_bytes = sum(sizes) * width + results * written * (2 * pieces - 1)
    if precision is Precision.F16_F16:
        gemm_bytes = sum(sizes) * width + results * written * pieces
        passes.append(results * (written * pieces + problem.out_dtype.itemsize + 8 * ((pieces - 1) // 3)))
    elif scaled or problem.out_dtype not in (read_as, F32) or (traits.tensor_cores and n % 4):
        passes.append(results * (written + problem.out_dtype.itemsize))

    flops = 2.0 * results * k * parts * (4 if problem.is_complex else 1)
    if precision is Precision.TF32_F32 and k % 4:
        flops *= _MISALIGNED_SLOWDOWN
    gemm = max(flops * 1e-6 / rates.tflops(precision), gemm_bytes * per_byte)
    device = gemm + sum(passes) * per_byte + _KERNEL_LATENCY_US * (len(passes) + pieces)
    return max(device, rates.launch_us * (len(passes) + _GEMM_LAUNCHES * pieces))
