"""The cost model: roughly how long a product takes in a precision, conversions and launches counted.

Its form and constants come from timing every precision over the benchmark's sweep on an H100.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from ..dtypes import F32, complex_of, is_double
from ..hardware.rates import Rates
from ..moduli import MODULI, piece_length
from ..precisions import TRAITS, Guard, Precision, is_tiny_batch
from .problem import Problem

# Microseconds, for a number of rows. All that does not depend on them is worked out once.
Curve: TypeAlias = Callable[[int], float]

# The host's costs, in kernel launches.
_CALL_LAUNCHES = 2.3
_GEMM_LAUNCHES = 1.7
# The GPU's.
_KERNEL_LATENCY_US = 2.5
_SCALAR_RAMP_US = 6
_UNALIGNED_TF32_SLOWDOWN = 4.5
_FUSED_TENSOR_SLOWDOWN = 2
_SMALLEST_TILE, _SMALLEST_INT8_TILE = 16, 64
_MODULAR_KERNELS, _MODULAR_EFFICIENCY = 11, 0.85
_BALANCING_KERNELS = 3  # on ordinary data they move next to nothing


def cost_curve(problem: Problem, precision: Precision, piece: int | None, rates: Rates) -> Curve:
    """The longer of the host's time and the GPU's, as the two overlap."""
    if rates.tflops(precision) == 0:
        return lambda _: math.inf
    per_term = 2 * (4 if problem.is_complex else 1) * 1e-6 / rates.tflops(precision)
    if TRAITS[precision].is_modular:
        return _on_residues(problem, piece or len(MODULI), per_term, rates)
    is_tiny = problem.is_float32 and is_tiny_batch(problem.batch, problem.m, problem.n, problem.k)
    if (is_tiny and TRAITS[precision].has_tiny_kernel) or problem.is_fused_in(precision):
        return _on_our_kernels(problem, precision, per_term, rates)
    return _on_cublas(problem, precision, piece, per_term, rates)


def _on_our_kernels(problem: Problem, precision: Precision, per_term: float, rates: Rates) -> Curve:
    a, b, n, k = problem.a, problem.b, problem.n, problem.k
    # On tensor cores, x is converted first.
    kernels, slowdown = (2, _FUSED_TENSOR_SLOWDOWN) if TRAITS[precision].tensor_cores else (1, 1)

    def curve(m: int) -> float:
        read = a.matrices * m * k * a.bytes_per_value + b.matrices * k * n * b.bytes_per_value
        device = slowdown * read * 1e-3 / rates.bandwidth_gb_s + problem.batch * m * n * k * per_term
        return max(device, rates.launch_us * (_CALL_LAUNCHES + kernels))

    return curve


def _on_residues(problem: Problem, count: int, per_term: float, rates: Rates) -> Curve:
    batch, n, k, parts = problem.batch, problem.n, problem.k, 2 if problem.is_complex else 1
    per_byte, pieces = 1e-3 / rates.bandwidth_gb_s, max(math.ceil(k * parts / piece_length(n)), 1)
    # An operand is read for its norms and for its residues.
    of_a = batch * k * (2 * problem.a.bytes_per_value + count * parts)
    of_b = batch * k * n * (2 * problem.b.bytes_per_value + count * parts**2)
    sums = batch * n * parts * pieces * count * 4
    result = batch * n * parts * pieces * (8 if is_double(problem.out_dtype) else 20)
    host = rates.launch_us * (_CALL_LAUNCHES + pieces * (_MODULAR_KERNELS + _GEMM_LAUNCHES))

    def curve(m: int) -> float:
        arithmetic = count * batch * k * max(m, _SMALLEST_INT8_TILE) * max(n, _SMALLEST_INT8_TILE) * per_term
        gemms = max(arithmetic, (sums * m + count * batch * k * parts * (m + n * parts)) * per_byte)
        passes = ((of_a + sums + result) * m + of_b) * per_byte / _MODULAR_EFFICIENCY
        return ((gemms + passes + _KERNEL_LATENCY_US * _MODULAR_KERNELS * pieces) ** 6 + host**6) ** (1 / 6)

    return curve


def _on_cublas(problem: Problem, precision: Precision, piece: int | None, per_term: float, rates: Rates) -> Curve:
    traits, batch, n, k = TRAITS[precision], problem.batch, problem.n, problem.k
    reals, is_embedded = 2 if problem.is_complex else 1, problem.is_complex and traits.embeds_complex
    read_as = complex_of(traits.input_dtype) if problem.is_complex and not is_embedded else traits.input_dtype
    width, written = traits.input_dtype.itemsize * traits.parts * reals, traits.accumulate_dtype.itemsize * reals
    b_width = width * (2 if is_embedded else 1)
    pieces = max(1, math.ceil(k / piece)) if piece else 1
    of_a, of_b, of_result = problem.a.matrices * k, problem.b.matrices * k * n, batch * n

    passes: list[tuple[float, float]] = []  # the bytes that each of our kernels moves: for a row, and once
    scaled, further_kernels = 0, 0
    for operand, staged, (each, once) in ((problem.a, width, (of_a, 0)), (problem.b, b_width, (0, of_b))):
        guarded = traits.guard_for(operand.dtype) is not Guard.NONE
        scaled += guarded
        if guarded or not operand.is_a(read_as):
            moved = operand.bytes_per_value + staged
            passes.append((each * moved, once * moved))
    if scaled == 2 and not problem.is_quantized:
        further_kernels += _BALANCING_KERNELS
    if traits.has_narrow_sums:
        further_rounds = math.ceil(pieces / 3) - 1
        passes.append(
            (of_result * (written * pieces + 8 * reals * further_rounds + max(4, problem.out_dtype.itemsize)), 0)
        )
        further_kernels += further_rounds
    elif (
        scaled
        or problem.out_dtype not in (read_as, complex_of(F32) if is_embedded else F32)
        or (traits.tensor_cores and n % 4 and k % 4 == 0 and n > 4)
    ):
        passes.append((of_result * (written + problem.out_dtype.itemsize), 0))
    per_element = batch * k * traits.parts * per_term
    if traits.rounds_in_gemm:
        passes.append((32 * batch, 0))  # the search for overflows
        per_element *= _UNALIGNED_TF32_SLOWDOWN if k % 4 else 1

    per_byte, kernels = 1e-3 / rates.bandwidth_gb_s, len(passes) + further_kernels
    read_again = 0 if traits.has_narrow_sums else (pieces - 1) * of_result * written
    beside_each = (sum(each for each, _ in passes) + read_again) * per_byte
    beside_once = sum(once for _, once in passes) * per_byte + _KERNEL_LATENCY_US * (kernels + pieces)
    memory_each, memory_once = (of_a * width + of_result * written) * per_byte, of_b * b_width * per_byte
    host = rates.launch_us * (_CALL_LAUNCHES + kernels + _GEMM_LAUNCHES * pieces)
    # Only tensor-core kernels hide their loads behind their arithmetic.
    overlaps, ramp, tile_columns = traits.tensor_cores, _SCALAR_RAMP_US * pieces, max(n, _SMALLEST_TILE)
    stacked = max(problem.stacked, 1)

    def curve(m: int) -> float:
        is_vector = stacked * m == 1 or n == 1
        arithmetic = per_element * (m * n if is_vector else max(m, _SMALLEST_TILE / stacked) * tile_columns)
        memory = memory_each * m + memory_once
        device = (max(arithmetic, memory) if overlaps else arithmetic + memory + ramp) + beside_each * m + beside_once
        # A rounded maximum: where the two are near each other, either may turn out the longer.
        return (device**6 + host**6) ** (1 / 6)

    return curve
