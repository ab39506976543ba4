"""The models of precisions that run as floating-point GEMMs. Their traits hold all that differs among them."""

import math
from collections.abc import Iterable

from ...dtypes import F32, complex_of, unit_roundoff
from ...hardware.rates import Rates
from ...precisions import F32_DRIFT, TRAITS, Guard, Method, Precision, is_tiny_batch
from ..problem import FreePasses, Operand, Problem
from .base import (
    CALL_LAUNCHES,
    CENTRING_KERNELS,
    GEMM_LAUNCHES,
    KERNEL_LATENCY_US,
    TYPICAL_SHARE,
    Curve,
    PrecisionModel,
)

# Short sums are ruled by their few largest roundings, not by the drift.
_SHORTEST_SUM = 16
_PIECE_LENGTHS = sorted({64 * factor << shift for factor in range(1, 8) for shift in range(14)}, reverse=True)
# Tensor cores add this many products at once. In FP32 they truncate, which on normal data costs this much a term.
_TENSOR_STEP, _TRUNCATION = 16, 1.2e-9

_SCALAR_RAMP_US = 6
_UNALIGNED_TF32_SLOWDOWN = 4.5
_FUSED_TENSOR_SLOWDOWN = 2
_SMALLEST_TILE = 16
_BALANCING_KERNELS = 3  # on ordinary data they move next to nothing


class GemmModel(PrecisionModel):
    def working_error(self, piece: int | None) -> float:
        traits, (run, pieces) = self.traits, self._runs(piece)
        inputs = sum(self._input_errors) + traits.omitted_error
        between_pieces = F32_DRIFT if traits.has_narrow_sums else traits.drift
        return inputs + (traits.drift * (run + _SHORTEST_SUM) + between_pieces * (pieces - 1))

    def typical_error(self, piece: int | None) -> float:
        traits, (run, pieces) = self.traits, self._runs(piece)
        step = _TENSOR_STEP if traits.tensor_cores else 1
        sums = unit_roundoff(traits.accumulate_dtype) * math.sqrt(1 + run / step / 2)
        between = unit_roundoff(F32 if traits.has_narrow_sums else traits.accumulate_dtype) * math.sqrt(pieces / 2)
        inputs = *self._input_errors, traits.omitted_error
        roundings = TYPICAL_SHARE * math.hypot(*inputs, sums, between, unit_roundoff(self.problem.out_dtype))
        return math.hypot(roundings, _TRUNCATION * run if traits.tensor_cores else 0)

    def _bound(self, piece: int | None) -> float:
        """Each element is off by at most a factor times |a| @ |b|, whose norm is at most sqrt(K) * s."""
        problem, traits, (run, pieces) = self.problem, self.traits, self._runs(piece)
        # Tensor cores may truncate, both inputs and sums. The extra terms cover alpha, c, the bias and partial sums.
        slack = 4 if traits.tensor_cores else 1
        summing = unit_roundoff(traits.accumulate_dtype) * (run + pieces + traits.fused_accumulators + 4)
        factor = slack * (sum(self._input_errors) + summing)
        if factor > 0.01:  # the terms of second order would matter
            return math.inf
        terms = problem.k * (2 if problem.is_complex else 1)
        return 1.05 * factor * math.sqrt(terms) + unit_roundoff(problem.out_dtype)

    def pieces(self, first: int | None, needs_fp32_inputs: bool) -> Iterable[int | None]:
        default = self.default_piece
        yield first or default
        if first and default and default < first:
            yield default
        if self._accumulators == 1:
            longest = min(self.problem.k, default or math.inf, first or math.inf)
            yield from (length for length in _PIECE_LENGTHS if length < longest)

    def remark(self, method: Method) -> str | None:
        piece = method.piece
        if self.problem.is_fused_in(self.precision) and piece is None:
            return "a fused kernel reads the quantized blocks and accumulates in FP32"
        return None if piece == self.default_piece else f"K is summed in pieces of {piece}"

    def _curve(self, method: Method, per_term: float, rates: Rates) -> Curve:
        problem = self.problem
        is_tiny = problem.is_float32 and is_tiny_batch(problem.batch, problem.m, problem.n, problem.k)
        if (is_tiny and self.traits.has_tiny_kernel) or problem.is_fused_in(self.precision):
            return _on_our_kernels(problem, self.precision, per_term, rates)
        return _on_cublas(problem, self.precision, method.piece, per_term, rates)

    def _runs(self, piece: int | None) -> tuple[int, int]:
        """The terms in one accumulator, and the number of pieces."""
        k = self.problem.k
        run = min(k, piece or k) * (2 if self.problem.is_complex else 1) // self._accumulators
        return run, math.ceil(k / piece) if piece and k else 1

    @property
    def _accumulators(self) -> int:
        return self.traits.fused_accumulators if self.problem.is_fused_in(self.precision) else 1

    @property
    def _input_errors(self) -> list[float]:
        def of(operand: Operand) -> float:
            stored = F32 if operand.dtype is None else operand.dtype  # dequantized values are FP32
            return rounding if unit_roundoff(stored) < rounding else 0.0

        rounding = 2.0**-self.traits.input_bits
        return [of(self.problem.a), of(self.problem.b)]


class GuardedModel(GemmModel):
    def _bound(self, piece: int | None) -> float:
        """There is none, since a value that is small beside the others in its line can be lost altogether."""
        return math.inf


def _on_our_kernels(problem: Problem, precision: Precision, per_term: float, rates: Rates) -> Curve:
    a, b, n, k = problem.a, problem.b, problem.n, problem.k
    # On tensor cores, x is converted first.
    kernels, slowdown = (2, _FUSED_TENSOR_SLOWDOWN) if TRAITS[precision].tensor_cores else (1, 1)

    def curve(m: int) -> float:
        read = a.matrices * m * k * a.bytes_per_value + b.matrices * k * n * b.bytes_per_value
        device = slowdown * read * 1e-3 / rates.bandwidth_gb_s + problem.batch * m * n * k * per_term
        return max(device, rates.launch_us * (CALL_LAUNCHES + kernels))

    return curve


def _on_cublas(problem: Problem, precision: Precision, piece: int | None, per_term: float, rates: Rates) -> Curve:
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
        if guarded or not (operand.is_a(read_as) or (each and problem.free_passes)):
            moved = operand.bytes_per_value + staged
            passes.append((each * moved, once * moved))
    if scaled == 2 and not problem.is_quantized:
        further_kernels += _BALANCING_KERNELS
    if traits.has_narrow_sums and problem.free_passes == FreePasses.CAST_AND_FINISH:
        passes.append((of_result * written * (pieces - 1), 0))
    elif traits.has_narrow_sums:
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
        # A rounded maximum: where the two are near each other, either may turn out the longer.
        return (device**6 + host**6) ** (1 / 6)

    return curve
