"""The estimated time of a product that runs as floating-point GEMMs, with the passes around them."""

import math

from ...dtypes import F32, complex_of
from ...hardware.rates import Rates
from ...precisions import TRAITS, Guard, Precision
from ..method import CALL_LAUNCHES, CENTRING_KERNELS, GEMM_LAUNCHES, KERNEL_LATENCY_US, Curve, overlapped
from ..problem import Problem

_SCALAR_RAMP_US = 6
_UNALIGNED_TF32_SLOWDOWN = 4.5
_FUSED_TENSOR_SLOWDOWN = 2
_SMALLEST_TILE = 16
BALANCING_KERNELS = 3  # on ordinary data they move next to nothing


def on_our_kernels(problem: Problem, precision: Precision, per_term: float, rates: Rates) -> Curve:
    a, b, n, k = problem.a, problem.b, problem.n, problem.k
    # On tensor cores, x is converted first.
    kernels, slowdown = (2, _FUSED_TENSOR_SLOWDOWN) if TRAITS[precision].tensor_cores else (1, 1)

    def curve(m: int) -> float:
        read = a.matrices * m * k * a.bytes_per_value + b.matrices * k * n * b.bytes_per_value
        device = slowdown * read * 1e-3 / rates.bandwidth_gb_s + problem.batch * m * n * k * per_term
        return max(device, rates.launch_us * (CALL_LAUNCHES + kernels))

    return curve


def on_cublas(problem: Problem, precision: Precision, piece: int | None, per_term: float, rates: Rates) -> Curve:
    traits, batch, n, k = TRAITS[precision], problem.batch, problem.n, problem.k
    reals, is_embedded = 2 if problem.is_complex else 1, problem.is_complex and traits.embeds_complex
    read_as = complex_of(traits.input_dtype) if problem.is_complex and not is_embedded else traits.input_dtype
    width, written = traits.input_dtype.itemsize * traits.parts * reals, traits.accumulate_dtype.itemsize * reals
    written = min(written, problem.out_dtype.itemsize) if traits.is_coarse else written
    b_width = width * (2 if is_embedded else 1)
    pieces = max(1, math.ceil(k / piece)) if piece else 1
    of_a, of_b, of_result = problem.a.matrices * k, problem.b.matrices * k * n, batch * n

    passes: list[tuple[float, float]] = []  # the bytes that each of our kernels moves: for a row, and once
    scaled, further_kernels = 0, CENTRING_KERNELS * problem.is_centred_in(precision)
    for operand, staged, (each, once) in ((problem.a, width, (of_a, 0)), (problem.b, b_width, (0, of_b))):
        guarded = traits.guard_for(operand.dtype) is not Guard.NONE
        scaled += guarded
        if guarded or not (operand.is_a(read_as) or (each and problem.has_free_cast)):
            moved = operand.bytes_per_value + staged
            passes.append((each * moved, once * moved))
    if scaled == 2 and not problem.is_quantized:
        further_kernels += BALANCING_KERNELS
    if traits.has_narrow_sums:
        further_rounds = math.ceil(pieces / 3) - 1
        passes.append(
            (of_result * (written * pieces + 8 * reals * further_rounds + max(4, problem.out_dtype.itemsize)), 0)
        )
        further_kernels += further_rounds
    elif traits.is_coarse and problem.cublas_scales_lines and problem.stacked == batch:
        further_kernels += 1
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
    beside_once = sum(once for _, once in passes) * per_byte + KERNEL_LATENCY_US * (kernels + pieces)
    memory_each, memory_once = (of_a * width + of_result * written) * per_byte, of_b * b_width * per_byte
    host = rates.launch_us * (CALL_LAUNCHES + kernels + GEMM_LAUNCHES * pieces)
    # Only tensor-core kernels hide their loads behind their arithmetic.
    overlaps, ramp, tile_columns = traits.tensor_cores, _SCALAR_RAMP_US * pieces, max(n, _SMALLEST_TILE)
    stacked = max(problem.stacked, 1)

    def curve(m: int) -> float:
        is_vector = stacked * m == 1 or n == 1
        arithmetic = per_element * (m * n if is_vector else max(m, _SMALLEST_TILE / stacked) * tile_columns)
        memory = memory_each * m + memory_once
        device = (max(arithmetic, memory) if overlaps else arithmetic + memory + ramp) + beside_each * m + beside_once
        return overlapped(device, host)

    return curve
